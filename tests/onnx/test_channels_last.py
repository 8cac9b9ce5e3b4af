"""The quantized ops that ONNX Runtime's optimizer fuses, or gives images with channels last."""

import numpy as np
import pytest

from tests.onnx.nodes import compare, model_with, node
from tests.onnx.quantized_models import RANDOM

pytestmark = pytest.mark.sweep
NUMBERS = {"s": np.array(0.013, np.float32), "z": np.array(120, np.uint8)}


def codes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("NhwcMaxPool", "x", {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        ("QLinearGlobalAveragePool", "x,s,z,s,z", {"channels_last": 1}),
        ("QLinearConv", "x,s,z,w,s,z,s,z", {"channels_last": 1, "strides": [2, 1]}),
    ],
)
def test_images_may_have_their_channels_last(op, inputs, attributes):
    x, w = {"x": codes(2, 5, 7, 3)}, codes(4, 3, 2, 2) // 16 + 112
    compare(model_with([node(f"com.microsoft.{op}", inputs, **attributes)], x, w=w, **NUMBERS), x)


def test_quantized_embeddings():
    inputs = "ids,kinds,words,places,segments,gamma,beta,mask" + ",s" * 5 + ",z" * 5
    only = node("com.microsoft.QEmbedLayerNormalization", inputs, "y,counts", epsilon=1e-5)
    tables = {name: codes(9, 8) for name in ("words", "places", "segments")}
    ids = {name: RANDOM.integers(0, 9, (2, 4), np.int32) for name in ("ids", "kinds")}
    ids["mask"] = np.int32([[1, 1, 1, 0], [1, 0, 0, 0]])
    weights = {"gamma": codes(8), "beta": codes(8), **tables, **NUMBERS}
    compare(model_with([only], ids, only.output, **weights), ids)
