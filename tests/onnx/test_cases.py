"""A rank, an axis or a broadcast that depends on the run: each case is compiled once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import stagec.onnx
from stagec import ShapeError
from stagec.cli import main
from stagec.graph import ModelGraph
from stagec.onnx import InferenceSession
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, by_onnx_runtime, ints, parsed

_ADD = "g (float[n, m] a, float[n, m] b) => (float[] y) { y = Add(a, b) }"
_SUM = "g (float[n, m] x, int64[1] axis) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axis) }"


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that have been finalized."""
    graphs, finalize = [], ModelGraph.finalize
    monkeypatch.setattr(ModelGraph, "finalize", lambda x, **k: graphs.append(x) or finalize(x, **k))
    return graphs


def test_a_dim_of_one_broadcasts(compiled):
    shapes = [((2, 3), (1, 3)), ((5, 7), (1, 7)), ((1, 1), (1, 1)), ((4, 2), (4, 2))]
    graph = assert_agrees(parsed(_ADD), *([sample(*a), sample(*b)] for a, b in shapes))
    with pytest.raises(ShapeError):
        graph.run([sample(2, 3), sample(4, 3)])
    assert len(compiled) == 2


def test_threads_compile_a_case_once(compiled):
    session = InferenceSession(parsed(_ADD))

    def add(turn):
        a, b = sample(2 + turn, 3), sample(1 if turn % 2 else 2 + turn, 3)
        assert_close(session.run(None, {"a": a, "b": b})[0], a + b)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(24)))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(b)  y = Expand(a, s)",
        'y = Einsum<equation = "...i,...i->...">(a, b)',
    ],
)
@pytest.mark.sweep
def test_either_operand_may_stretch(nodes):
    model = parsed(f"g (float[n, 2] a, float[m, 2] b) => (float[] y) {{ {nodes} }}")
    assert_agrees(model, *([sample(n, 2), sample(m, 2)] for n, m in [(1, 3), (3, 1), (2, 2)]))


def test_a_size_from_data_broadcasts(compiled):
    text = """g (float[4] x, int64[1] i, int64[1] j) => (float[] y) <int64[1] first = {0}> {
        a = Slice(x, first, i)  b = Slice(x, first, j)  y = Sub(a, b) }"""
    ends = [(2, 2), (1, 3), (4, 1), (1, 0), (3, 3)]
    graph = assert_agrees(parsed(text), *([sample(4), ints(i), ints(j)] for i, j in ends))
    with pytest.raises(ShapeError, match="do not broadcast"):
        graph.run([sample(4), ints(2), ints(3)])
    assert len(compiled) == 2


@pytest.mark.sweep
def test_a_squeeze_of_dynamic_axes(compiled):
    model = parsed("g (float[n, 1] x) => (float[] y) { y = Squeeze(x) }")
    assert_agrees(model, *([sample(n, 1)] for n in (3, 1, 0, 1)))
    assert len(compiled) == 2


@pytest.mark.sweep
def test_an_input_without_a_rank(compiled):
    model = parsed("g (float[] x) => (float[] y) { y = Transpose(x) }")
    assert_agrees(model, [sample(2, 3)], [sample(4)], [sample(5, 1)])
    assert len(compiled) == 3


@pytest.mark.sweep
def test_an_axis_that_is_computed_from_data():
    text = """g (float[n, m] x) => (float[] y) {
        top = ArgMax<axis = 1, keepdims = 0>(x)  axis = ReduceMin(top)  y = my.Total(x, axis) }"""
    function = """<domain: "my", opset_import: ["": 18]>
        Total (x, axis) => (y) { y = ReduceSum<keepdims = 0>(x, axis) }"""
    rows = np.float32([[1, 2], [3, 4], [5, 7]])
    assert_agrees(parsed(text, functions=function), [rows], [-rows], [rows[1:]])


def _branches(first, second, condition=""):
    return parsed(
        f"""g (float[n, m] x, float[k, m] past, bool flag) => (float[] y)
        <int64[1] one = {{1}}, int64[1] first = {{0}}, int64[2] odd = {{5, 7}}> {{
        {condition or "c = Identity(flag)"}
        y = If(c) <then_branch = a () => (float[] t) {{ {first} }},
                   else_branch = b () => (float[] e) {{ {second} }}> }}"""
    )


def _call(n, k, flag):
    return [sample(n, 3), sample(k, 3), np.array(flag)]


def test_branches_of_two_shapes_are_one_program(compiled):
    model = _branches("t = Concat<axis = 0>(past, x)", "e = Neg(x)")
    assert_agrees(model, _call(2, 0, False), _call(1, 2, True))
    assert len(compiled) == 1


@pytest.mark.sweep
def test_branches_of_two_ranks():
    is_one = "n = Shape<end = 1>(x)  c = Equal(n, one)"
    calls = _call(1, 1, True), _call(2, 1, False), _call(1, 1, True)
    for condition in (is_one, ""):
        assert_agrees(_branches("t = Squeeze(x, first)", "e = Neg(x)", condition), *calls)


def test_an_invalid_branch_fails_only_the_runs_that_take_it():
    graph = stagec.onnx.load(_branches("e = Neg(x)  t = Reshape(one, odd)", "e = Neg(x)"))
    graph.finalize()
    assert_close(graph.run(_call(2, 1, False))[0], -sample(2, 3))
    with pytest.raises(ShapeError, match="Reshape node 't'"):
        graph.run(_call(2, 1, True))


def test_an_edited_graph_keeps_to_its_case():
    graph = stagec.onnx.load(parsed(_ADD))
    graph.rename_output("y", "z")
    graph.finalize()
    with pytest.raises(ShapeError, match="argument b"):
        graph.run([sample(2, 3), sample(1, 3)])


@pytest.mark.parametrize(
    ("text", "feeds"),
    [(_ADD, {"a": sample(2, 3), "b": sample(1, 3)}), (_SUM, {"x": sample(2, 3), "axis": ints(1)})],
)
def test_the_command_line_runs_any_case(text, feeds, tmp_path):
    model, inputs, output = (tmp_path / name for name in ("m.onnx", "in.npz", "out.npy"))
    onnx.save(parsed(text), model)
    np.savez(inputs, **feeds)
    assert main(["run", str(model), str(inputs), "-o", str(output)]) == 0
    assert_close(np.load(output), by_onnx_runtime(parsed(text), feeds)[0])


def test_an_artifact_needs_a_usual_case(tmp_path, capsys):
    onnx.save(parsed(_SUM), path := tmp_path / "m.onnx")
    assert main(["compile", str(path)]) != 0
    assert "only a run tells the axes of the ReduceSum node 'y'" in capsys.readouterr().err


@pytest.mark.sweep
def test_a_window_of_dynamic_size(compiled):
    model = parsed("g (float[1, 2, n] x, float[3, 2, k] w) => (float[] y) { y = Conv(x, w) }")
    assert_agrees(model, *([sample(1, 2, n), sample(3, 2, k)] for n, k in [(9, 3), (9, 2), (5, 3)]))
    assert len(compiled) == 3


@pytest.mark.sweep
def test_a_dynamic_size_in_a_shape_may_be_zero_or_minus_one():
    text = """g (float[n, m] x, float[k] z) => (float[] y) <int64[1] two = {2}> {
        k = Shape(z)  first = Sub(k, two)  m = Shape<start = 1>(x)
        shape = Concat<axis = 0>(first, m)  y = Reshape(x, shape) }"""
    sizes = [(3, 4, 5), (3, 4, 2), (3, 4, 1)]
    assert_agrees(parsed(text), *([sample(n, m), sample(k)] for n, m, k in sizes))
