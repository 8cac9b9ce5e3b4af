"""Loops whose state grows, that carry sequences, or whose length depends on data."""

import numpy as np
import pytest

import stagec.onnx
from tests.helpers import sample
from tests.onnx.texts import assert_agrees, ints, parsed

_STORED = """<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] ones = {1},
    bool yes = {1}, float half = {0.5}, int64 back = {-1}>"""


def _model(nodes, outputs="float[] y"):
    return parsed(f"g (float[n, 2] x, int64 k) => ({outputs}) {_STORED} {{ {nodes} }}")


def _calls(*counts, rows=3):
    return [[sample(rows, 2), np.array(k)] for k in counts]


def _assert_one_program(model, *calls):
    graph = stagec.onnx.load(model)
    graph._program.other_graphs = None
    assert_agrees(model, *calls, graph=graph)


def test_a_state_that_grows():
    body = "b (int64 i, bool c, float[] s) => (bool d, float[] t) { d = Identity(c)"
    nodes = f"y = Loop(k, yes, x) <body = {body}  u = Neg(s)  t = Concat<axis = 0>(u, x) }}>"
    _assert_one_program(_model(nodes), *_calls(0, 1, 4))


def test_rows_of_a_loop_that_stops_on_data():
    nodes = """last, y, z = Loop("", yes, x) <body = b (int64 i, bool c, float[] s)
        => (bool d, float[] t, float[] r, int64 j) {
        t = Add(s, half)  r = Neg(t)  d = Less(i, k)  j = Identity(i) }>"""
    _assert_one_program(_model(nodes, "float[] y, int64[] z"), *_calls(0, 14, 15, 16, 70))


@pytest.mark.sweep
def test_rows_whose_shape_depends_on_data():
    nodes = """y = Loop(k, yes) <body = b (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c)  end = Unsqueeze(k, first)  part = Slice(x, first, end)
        f = Cast<to = 1>(i)  r = Add(part, f) }>"""
    _assert_one_program(_model(nodes), *_calls(1, 2, 5))


_APPEND = """e = SequenceEmpty()  all = Loop(k, yes, e) <body =
    b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) { d = Identity(c)  %s }>"""
_ROW = "f = Cast<to = 1>(i)  r = Add(x, f)  t = SequenceInsert(s, r)"
_RAGGED = "n = Unsqueeze(i, first)  r = Slice(x, first, n, ones)  t = SequenceInsert(s, r, zero)"


@pytest.mark.parametrize(
    ("turn", "use"),
    [
        (_ROW, "y = ConcatFromSequence<axis = 1, new_axis = 1>(all)"),
        pytest.param(_RAGGED, "y = ConcatFromSequence<axis = 1>(all)", marks=pytest.mark.sweep),
        pytest.param(_ROW, "y = ConcatFromSequence<axis = -1>(all)", marks=pytest.mark.sweep),
        pytest.param(
            _RAGGED,
            "fewer = SequenceErase(all, zero)  y = SequenceAt(fewer, zero)",
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            f"""is_late = Greater(i, zero)  t = If(is_late) <
            then_branch = p () => (seq(float[]) u) {{ {_ROW.replace("t =", "u =")} }},
            else_branch = q () => (seq(float[]) v) {{ v = Identity(s) }}>""",
            "y = ConcatFromSequence<axis = -1, new_axis = 1>(all)",
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_a_sequence_that_grows(turn, use):
    _assert_one_program(_model(f"{_APPEND % turn}  {use}"), *_calls(2, 5))


@pytest.mark.sweep
def test_a_sequence_of_dynamic_length_is_mapped_and_indexed():
    nodes = """rows = SplitToSequence<keepdims = 0>(x)
        mapped = SequenceMap(rows) <body = b (float[] r) => (float[] m) { m = Neg(r) }>
        y = SequenceAt(mapped, k)"""
    _assert_one_program(_model(nodes), *_calls(0, -1), *_calls(4, rows=5))


@pytest.mark.sweep
def test_a_first_turn_that_changes_a_rank():
    nodes = """y, z = Loop(k, yes, half) <body = b (int64 i, bool c, float[] s)
        => (bool d, float[] t, int64 j) { d = Identity(c)  t = Add(s, x)  j = Identity(i) }>"""
    assert_agrees(_model(nodes, "float[] y, int64[] z"), *_calls(3, 1, 0))


@pytest.mark.sweep
def test_an_axis_that_differs_from_turn_to_turn():
    text = """g (float[n, m] x, int64[k] axes) => (float[] y) <bool yes = {1}> {
        k = Size(axes)  y = Loop(k, yes, x) <body = b (int64 i, bool c, float[] s)
        => (bool d, float[] t) { d = Identity(c)  a = Gather(axes, i)  t = CumSum(s, a) }> }"""
    calls = ([sample(2, 3), axes] for axes in (ints(1, 1), ints(1, 1, 1), ints(0, 1), ints()))
    assert_agrees(parsed(text), *calls)


def test_nested_loops_are_traced_once():
    nodes, calls = "t0 = my.Same(s0)", []
    for level in range(8):
        body = "b (int64 i#, bool c#, float[] s#) => (bool c#, float[] t#)".replace("#", str(level))
        nodes = f"t{level + 1} = Loop(k, yes, s{level + 1}) <body = {body} {{ {nodes} }}>"
    stagec.onnx.register_converter("Same", domain="my")(lambda node, x: calls.append(x) or x)
    try:
        stagec.onnx.load(_model(f"s8 = Identity(x)  {nodes}  y = Identity(t8)"))
    finally:
        stagec.onnx.unregister_converter("Same", domain="my")
    assert len(calls) == 1
