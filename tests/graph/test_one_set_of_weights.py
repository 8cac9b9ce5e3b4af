"""A graph runs, shows and exports one set of weights, and drops no option of `finalize`."""

from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
from safetensors.numpy import save_file

import stagec
from stagec import Quantization, Tensor, TensorType, WeightError
from stagec import functional as F
from stagec.graph import FailedPreconditionError, trace

X = np.eye(32, dtype=np.float32)


def graph_of(weights):
    return trace(
        lambda x: x @ F.constant_external("w", TensorType("float32", [32, 32])), X, weights=weights
    )


def result(graph):
    graph.finalize()
    return graph.run([X])[0].to_numpy()[0, 0]


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("view", [np.asarray, read_only, Tensor, Tensor.from_dlpack])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_mapped_file_is_rewritten(tmp_path, view, mode):
    np.save(file := tmp_path / "w.npy", np.ones_like(X))
    graph = graph_of({"w": view(np.load(file, mmap_mode=mode))})
    twin = graph.copy()
    assert result(graph) == 1
    np.load(file, mmap_mode="r+")[...] = 7
    graph.export_onnx(tmp_path / "m.onnx")
    assert result(stagec.onnx.load(tmp_path / "m.onnx")) == result(twin) == 1
    assert np.all(np.asarray(graph.constants()["w"]) == 1)


def test_a_checkpoint_is_rewritten(tmp_path):
    save_file({"w": np.ones_like(X)}, file := tmp_path / "w.safetensors")
    graph = graph_of(stagec.load_weights(file))
    shown = graph.constants()["w"]
    assert result(graph) == 1
    file.write_bytes(b"")
    assert np.all(np.asarray(shown) == 1)
    with pytest.raises(WeightError, match="has changed"):
        graph.export_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_a_mapping_that_is_no_dict_changes(tmp_path, kind):
    weights = kind({"w": np.ones_like(X)})
    graph = graph_of(weights)
    assert result(graph) == 1
    weights["w"][0, 0] = 7
    for use in (graph.copy().finalize, lambda: graph.export_onnx(tmp_path / "m.onnx")):
        with pytest.raises(WeightError, match=r"'w' has changed.*bind the weights again"):
            use()
    graph.bind_weights(weights)
    assert result(graph) == 7


def test_a_weight_that_only_an_edit_declares(tmp_path):
    late = np.ones((), np.float32)
    graph = graph_of({"w": X, "late": late})
    (y,) = graph.output_values()
    graph.replace(
        [y],
        lambda x: x + F.constant_external("late", TensorType("float32", [])),
        y.producer.inputs[:1],
    )
    assert result(graph) == 2
    late[...] = 7
    graph.export_onnx(tmp_path / "m.onnx")
    assert result(stagec.onnx.load(tmp_path / "m.onnx")) == 2


@pytest.mark.parametrize("first", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize("second", [{"quantize": "int4"}, {"tf32": True}])
def test_a_second_finalize_with_other_options_is_refused(first, second):
    graph = graph_of({"w": X})
    graph.finalize(**first)
    with pytest.raises(FailedPreconditionError, match=r"already finalized.*graph\.copy"):
        graph.finalize(**second)
    graph.copy().finalize(**second)


def test_a_second_finalize_that_asks_for_nothing_new_changes_nothing():
    graph = graph_of({"w": X})
    graph.finalize(quantize="int8")
    compiled = graph.compiled
    graph.finalize()
    graph.finalize(quantize=Quantization("int8"))
    assert graph.compiled is compiled
    with pytest.raises(ValueError, match="no format"):
        graph.finalize(quantize="int7")
