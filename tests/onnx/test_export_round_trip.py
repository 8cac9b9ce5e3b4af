"""Exported models load back with the same values, bodies and names."""

import pytest

import stagec.onnx
from tests.helpers import assert_close
from tests.onnx.exporting import interpreted
from tests.onnx.small_models import gpt2, llama, minilm, nested_control_flow, resnet


def dim_names(graph):
    return [
        [str(size) for size in value.shape] for value in graph.staged()._program.entry.parameters
    ]


@pytest.mark.parametrize("build", [gpt2, llama, minilm, resnet, nested_control_flow])
def test_a_model_loads_back(build, tmp_path):
    graph, arrays = build()
    graph.optimize()
    graph.export_onnx(tmp_path / "model.onnx", opset_version=13, save_as_external_data=True)
    loaded = stagec.onnx.load(tmp_path / "model.onnx")
    assert (loaded.inputs(), loaded.outputs()) == (graph.inputs(), graph.outputs())
    assert dim_names(loaded) == dim_names(graph)
    assert len(loaded.bodies()) == len(graph.bodies())
    for actual, wanted in zip(interpreted(loaded, arrays), interpreted(graph, arrays), strict=True):
        assert_close(actual, wanted)
