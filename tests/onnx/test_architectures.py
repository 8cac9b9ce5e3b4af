"""A part of the table in docs/onnx-models.md: the architectures with the hardest shapes."""

import pytest

from tools.onnx_architectures import MATCHES, outcome

pytestmark = pytest.mark.download


@pytest.mark.parametrize(
    "name", ["deberta-v2", "dinov2", "dpt", "encodec", "longformer", "rwkv", "swin", "t5", "wavlm"]
)
def test_a_file_of_the_torchscript_exporter_matches(name):
    assert outcome(name, "torchscript") == MATCHES


def test_a_file_of_the_dynamo_exporter_matches():
    assert outcome("segformer", "dynamo") == MATCHES
