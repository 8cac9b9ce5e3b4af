"""Shapes, bounds and counts that arrive as data, or that the algebra of dims cannot hold."""

import numpy as np
import pytest

import stagec.onnx
from stagec import Dim, ShapeError
from tests.helpers import sample
from tests.onnx.texts import assert_agrees, ints, op_counts, parsed

_LAST = 2**63 - 1
_STORED = """<int64 zero = {0}, int64[1] first = {0}, int64[1] second = {1}, int64[1] back = {-1},
    int64[1] rest = {-1}, float[2] off_on = {0, 1}, float third = {0.3}>"""

#: The nodes, and the values of `v` that one program has to serve. `x` is `[4, 6]`.
NODES = {
    "y = Reshape(x, v)": [[2, 12], [0, -1], [-1, 3], [-1, 0]],
    "y = Expand(x, v)": [[2, 1, 6], [1, 4, 1], [0, 1, 1]],
    "y = ConstantOfShape(v)": [[2, 3], [0, 1]],
    "y = Tile(x, v)": [[2, 3], [0, 1]],
    "y = Pad(x, v)": [[1, 2, 3, 0], [-1, 2, 1, -3]],
    'y = Pad<mode = "reflect">(x, v)': [[1, 2, 3, 0], [0, 0, 1, 5]],
    "y, z = Split<axis = 1>(x, v)": [[2, 4], [6, 0]],
    "y, z = TopK(x, v)": [[1], [6], [3]],
    "a, b = Split<num_outputs = 2>(v)  y = Slice(x, a, b, second)": [
        [1, 3],
        [-2, _LAST],
        [-9, 9],
        [4, 2],
    ],
    "a, b = Split<num_outputs = 2>(v)  y = Slice(x, a, b, second, back)": [
        [4, 1],
        [9, -9],
        [-9, -9],
        [3, _LAST],
    ],
    "a, b, c = Split<num_outputs = 3>(v)  r = Range(a, b, c)  y = Cast<to = 1>(r)": [
        [1, 9, 3],
        [9, 1, -2],
        [1, 9, -1],
    ],
    "f = Cast<to = 1>(v)  n = Squeeze(f)  y = Range(third, n, third)": [[2], [-1]],
    "n = Squeeze(v)  r = Range(zero, n, one)  y = OneHot(r, n, off_on)": [[3], [1]],
}


_QUICK = ("Reshape", "Expand", "Slice(x, a, b, second)")


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(x, marks=[] if any(op in x for op in _QUICK) else pytest.mark.sweep)
        for x in NODES
    ],
)
def test_one_program_serves_all_values(nodes):
    values = NODES[nodes]
    text = f"g (float[n, m] x, int64[{len(values[0])}] v) => (float[] y) {_STORED} {{ {nodes} }}"
    model = parsed(text, one=np.array(1))
    graph = stagec.onnx.load(model)
    graph._program.other_graphs = None
    assert_agrees(model, *([sample(4, 6), ints(*v)] for v in values), graph=graph)


def test_sizes_beside_data_stay_dims_and_one_number_is_read_once():
    text = """g (float[n, 4] x, int64[1] k) => (float[] y) <int64[1] four = {4}> {
        n = Shape<end = 1>(x)
        first = Concat<axis = 0>(n, k, four)  second = Concat<axis = 0>(k, four)
        a = ConstantOfShape(first)  b = ConstantOfShape<value = float[1] {2}>(second)
        y = Add(a, b) }"""
    graph = assert_agrees(parsed(text), [sample(2, 4), ints(3)])
    assert graph.output_values()[0].shape[::2] == (Dim("n"), 4)
    assert op_counts(graph)["ReadSize"] == 1
    with pytest.raises(ShapeError, match="shape of the ConstantOfShape node 'a' is negative"):
        graph.run([sample(2, 4), ints(-3)])


def test_any_arithmetic_on_sizes():
    text = """g (float[n] x) => (float[] square, float[] part) <float k = {0.37}> {
        s = Shape(x)  f = Cast<to = 1>(s)
        root = Sqrt(f)  side = Cast<to = 7>(root)  shape = Concat<axis = 0>(side, side)
        square = Reshape(x, shape)
        ratio = Div(f, root)  scaled = Mul(ratio, k)  r = Round(scaled)  end = Cast<to = 7>(r)
        part = Slice(x, end, side) }"""
    assert_agrees(parsed(text), [sample(9)], [sample(49)], [sample(1)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "attributes", ['mode = "linear"', 'mode = "nearest"', 'mode = "cubic", antialias = 1']
)
def test_the_scales_of_a_resize(attributes):
    text = (
        f"g (float[n, 2, h, w] x, float[4] s) => (float[] y) {{ y = Resize<{attributes}>(x, , s) }}"
    )
    graph = stagec.onnx.load(parsed(text))
    graph._program.other_graphs = None
    scales = [1, 1, 1.3, 2], [1, 1, 0.6, 0.35], [1, 1, 1, 1]
    assert_agrees(parsed(text), *([sample(1, 2, 7, 9), np.float32(s)] for s in scales), graph=graph)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("attributes", "sizes"),
    [
        ('axes = [2, 3], keep_aspect_ratio_policy = "not_larger"', [[5, 5], [20, 11]]),
        ('mode = "nearest"', [[1, 2, 3, 12], [2, 3, 7, 4]]),
    ],
)
def test_the_sizes_of_a_resize(attributes, sizes):
    text = f"""g (float[n, 2, h, w] x, int64[{len(sizes[0])}] s) => (float[] y) {{
        y = Resize<{attributes}>(x, , , s) }}"""
    assert_agrees(parsed(text), *([sample(1, 2, 7, 9), ints(*s)] for s in sizes))
