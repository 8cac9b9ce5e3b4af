"""`export_onnx`: names, weights, files and refusals."""

import threading
import tracemalloc
from collections.abc import Mapping

import numpy as np
import onnx
import pytest

from stagec import BufferType, Dim, StagecError, TensorType, compilation
from stagec import functional as F
from stagec.errors import UnsupportedError, WeightError
from stagec.graph import InvalidArgumentError, Transform, trace
from stagec.onnx import to_model
from stagec.onnx.exporter import DEFAULT_OPSET, writing
from tests.helpers import assert_close, sample
from tests.onnx.exporting import check_graph, op_types, run_onnx

X = sample(3, 200)
WEIGHTS = {"w": sample(100, 200).T, "b": sample(100).astype(">f4")}


def f32(*shape):
    return TensorType("float32", shape)


def layer(x):
    return F.relu(x @ F.constant_external("w", f32(200, 100)) + F.constant_external("b", f32(100)))


@pytest.fixture
def graph():
    return trace(layer, f32("batch", 200), weights=WEIGHTS)


def check_file(path):
    (y,) = run_onnx(str(path), [X])
    np.testing.assert_allclose(y, np.maximum(X @ WEIGHTS["w"] + WEIGHTS["b"], 0), atol=1e-4)


def interface(values):
    tensors = {value.name: value.type.tensor_type for value in values}
    return {name: [d.dim_param or d.dim_value for d in t.shape.dim] for name, t in tensors.items()}


def test_a_file_holds_the_model_that_is_built_in_memory(graph, tmp_path):
    graph.export_onnx(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    assert model == to_model(graph)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert (model.producer_name, model.opset_import[0].version) == ("stagec", DEFAULT_OPSET)
    assert [tensor.name for tensor in model.graph.initializer] == ["w", "b"]
    check_file(tmp_path / "model.onnx")


def test_a_finalized_graph_is_exported(graph, tmp_path):
    graph.finalize()
    graph.export_onnx(str(tmp_path / "model.onnx"), producer_name="me", contrib_ops=False)
    assert onnx.load(tmp_path / "model.onnx").producer_name == "me"
    check_file(tmp_path / "model.onnx")


@pytest.mark.parametrize("is_asked_for", [True, False])
def test_external_data_lies_beside_the_model(graph, tmp_path, monkeypatch, is_asked_for):
    if not is_asked_for:
        monkeypatch.setattr(writing, "LARGEST_MESSAGE", 50_000)
    (tmp_path / "old").mkdir()
    graph.export_onnx(tmp_path / "old" / "m.onnx", save_as_external_data=is_asked_for or None)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert sorted(path.name for path in folder.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert (folder / "m.onnx").stat().st_size < 1000
    check_file(folder / "m.onnx")


class Generated(Mapping):
    """Sixteen weights of 1 MiB, each made anew when it is looked up."""

    def __init__(self):
        self.on_read = lambda name: None

    def __getitem__(self, name):
        self.on_read(name)
        return np.full(2**18, int(name), np.float32)

    def __iter__(self):
        return map(str, range(16))

    def __len__(self):
        return 16


def sum_of(weights):
    def function(x):
        return sum((F.constant_external(name, f32(2**18)) for name in weights), x)

    return trace(function, f32(), weights=weights)


@pytest.mark.parametrize("is_external", [False, True])
def test_one_weight_is_in_memory_at_a_time(tmp_path, is_external):
    graph = sum_of(Generated())
    tracemalloc.start()
    try:
        graph.export_onnx(tmp_path / "m.onnx", save_as_external_data=is_external)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * 2**20
    assert np.all(run_onnx(str(tmp_path / "m.onnx"), [np.float32(1)])[0] == 121)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_failure_midway_leaves_the_old_files(tmp_path, is_external):
    weights = Generated()
    graph = sum_of(weights)
    graph.export_onnx(tmp_path / "m.onnx", save_as_external_data=is_external)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(name):
        if name == "9" and len(list(tmp_path.iterdir())) > len(before):
            raise WeightError("the file has changed")

    weights.on_read = fail
    with pytest.raises(WeightError, match="has changed"):
        graph.export_onnx(tmp_path / "m.onnx", save_as_external_data=is_external, opset_version=13)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_dims_keep_their_names():
    def function(x, y):
        return {"joined": F.concat([x, y], axis=1), "count": F.arange(x.shape[0] * 2)}

    graph = trace(function, f32("batch", "a b"), f32("batch", 3))
    model = check_graph(graph, [sample(2, 4), sample(2, 3)])
    assert interface(model.graph.input) == {"x": ["batch", "a b"], "y": ["batch", 3]}
    assert interface(model.graph.output) == {"joined": ["batch", "'a b' + 3"], "count": ["2*batch"]}


def test_a_dim_is_solved_from_a_derived_size():
    n, m = Dim("n"), Dim("m", min=1)
    graph = trace(lambda x: (F.arange(n), F.asarray([(n - 9) // m, n % m])), f32(m * n + 1, m))
    model = to_model(graph)
    assert [y.tolist() for y in run_onnx(model, [sample(13, 3)])] == [[0, 1, 2, 3], [-2, 1]]


def test_names_of_the_interface_win_over_all_others():
    def function(x, unused):
        weight = F.constant_external("relu/Relu", f32(2))
        y = (
            F.relu(x) * F.constant_external("x", f32(2))
            + weight
            + F.constant_external("x_1", f32())
        )
        return {"Constant": y, "again": y, "x": x, "copy": x, "w": weight, "one": F.ones(2)}

    weights = {"relu/Relu": sample(2), "x": sample(2, seed=1), "x_1": sample()}
    graph = trace(function, f32(2), f32(), weights=weights)
    graph.rename_input("unused", "Identity")
    model = check_graph(graph, [sample(2, seed=2), sample()])
    assert list(interface(model.graph.input)) == ["x", "Identity"]
    assert list(interface(model.graph.output)) == graph.output_names()
    assert {"relu/Relu", "x_1", "x_2"} <= {tensor.name for tensor in model.graph.initializer}


def test_optimize_simplifies_the_file_and_not_the_graph():
    def function(x):
        F.exp(x)
        return F.relu(x.T.T)

    graph = trace(function, f32(2, 3))
    before = str(graph)
    kept = check_graph(graph, [sample(2, 3)], optimize=False)
    assert op_types(kept) == ["Exp", "Transpose", "Transpose", "Relu"]
    assert op_types(check_graph(graph, [sample(2, 3)])) == ["Relu"]
    assert str(graph) == before


def test_arrays_that_a_function_uses_become_initializers():
    small, large = sample(200), sample(200, 200)
    model = check_graph(trace(lambda x: x @ large * small, X), [X])
    assert sorted(list(tensor.dims) for tensor in model.graph.initializer) == [[200], [200, 200]]


def test_a_buffer_that_is_only_read_is_an_input():
    model = to_model(trace(lambda state: state + 1, BufferType("float32", [3, 200])))
    assert_close(run_onnx(model, [X])[0], X + 1)


def refused(graph, folder, error, message, path="m.onnx", **options):
    before = sorted(folder.iterdir())
    with pytest.raises(error, match=message) as caught:
        graph.export_onnx(folder / path if isinstance(path, str) else path, **options)
    assert isinstance(caught.value, StagecError)
    assert caught.value.location.file == __file__
    assert sorted(folder.iterdir()) == before
    return caught.value


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"path": None}, TypeError, "os.PathLike"),
        ({"path": b"m.onnx"}, TypeError, "os.PathLike"),
        ({"path": "missing/m.onnx"}, ValueError, "cannot be written"),
        ({"path": "folder", "save_as_external_data": True}, ValueError, "Is a directory"),
        ({"opset_version": 10}, InvalidArgumentError, "from 11 to"),
        ({"opset_version": -1}, InvalidArgumentError, "from 11 to"),
        ({"opset_version": 999}, InvalidArgumentError, "not 999"),
        ({"opset_version": "17"}, TypeError, "must be an int"),
        ({"save_as_external_data": "yes"}, TypeError, "must be a bool"),
        ({"producer_name": "\udc80"}, InvalidArgumentError, "UTF-8"),
        ({"producer_name": None}, TypeError, "must be a str"),
    ],
)
def test_bad_arguments_are_refused(graph, tmp_path, options, error, message):
    (tmp_path / "folder").mkdir()
    refused(graph, tmp_path, error, message, **options)


def test_a_model_that_is_too_large_for_one_file_is_refused(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_MESSAGE", 50_000)
    refused(graph, tmp_path, InvalidArgumentError, "at most 2 GiB", save_as_external_data=False)
    with pytest.raises(InvalidArgumentError, match="at most 2 GiB"):
        to_model(graph)


def test_graphs_without_an_onnx_form_are_refused(tmp_path):
    store = compilation.as_subgraph(lambda state, x: F.buffer_store(state, x), name="store")
    stateful = trace(store, BufferType("float32", [2]), f32(2))
    refused(stateful, tmp_path, UnsupportedError, "'BufferStore_0'.*state buffer in place")
    bits = trace(lambda x: x & 5, TensorType("int32", [2]))
    bits.rename_node(bits.nodes()[-1], "masking")
    refused(bits, tmp_path, UnsupportedError, "'masking'.*opset 17.*opset 18", opset_version=17)
    for function in (F.relu, lambda x: x):
        brain = trace(function, TensorType("bfloat16", [2]))
        refused(brain, tmp_path, UnsupportedError, "bfloat16 needs opset 13", opset_version=12)
    refused(trace(layer, X), tmp_path, WeightError, "'w'; call bind_weights")
    refused(trace(lambda x: {"x": x + 1}, X), tmp_path, InvalidArgumentError, "both named 'x'")
    refused(stateful.bodies()[0], tmp_path, InvalidArgumentError, "one of its bodies")


def test_an_export_and_a_change_exclude_each_other(graph, tmp_path):
    codes = []

    def export():
        codes.append(refused(graph, tmp_path, InvalidArgumentError, "optimize").code_name)

    def export_from_both_threads(_):
        thread = threading.Thread(target=export)
        thread.start()
        thread.join()
        export()

    graph.optimize([Transform(export_from_both_threads)])
    assert codes == ["FAILED_PRECONDITION"] * 2
    weights = Generated()
    graph = sum_of(weights)
    weights.on_read = lambda name: graph.optimize()
    refused(graph, tmp_path, InvalidArgumentError, "export_onnx.. is in flight")
