"""Loading models: dims, shape arithmetic, opsets, functions and control flow."""

import numpy as np
import pytest

import stagec.onnx
from stagec import Dim, ShapeError, Tensor
from stagec import functional as F
from stagec.graph import DimKind, OpCode
from stagec.onnx import Backend, register_converter, unregister_converter
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, ints, op_counts, parsed


def test_names_and_weights_come_through():
    w = sample(4, 5)
    model = parsed(
        "g (float[n, 4] x) => (float[] y) { [first] h = MatMul(x, w)  y = Relu(h) }", w=w
    )
    graph = stagec.onnx.load(model)
    assert (graph.input_names(), graph.output_names()) == (["x"], ["y"])
    assert graph.node("first").op_code is OpCode.MatMul and list(graph.weights()) == ["w"]
    assert_close(graph.constants()["w"], w)
    assert_agrees(model, [sample(3, 4)], [sample(0, 4)], graph=graph)


def test_shape_arithmetic_folds_into_dims():
    model = parsed(
        """g (float[b, t, 12] x) => (float[] heads, float[] half, int64[] positions) {
            shape = Shape(x)
            b = Gather(shape, zero)  t = Gather(shape, one)
            bs = Unsqueeze(b, first)  ts = Unsqueeze(t, first)
            wanted = Concat<axis = 0>(bs, ts, rest)
            heads = Reshape(x, wanted)
            real = Cast<to = 1>(ts)  halved = Div(real, two)  up = Ceil(halved)
            end = Cast<to = 7>(up)
            half = Slice(x, first, end, second)
            positions = Range(zero, t, one)
        }""",
        zero=np.array(0),
        one=np.array(1),
        two=np.float32([2]),
        first=ints(0),
        second=ints(1),
        rest=ints(-1, 4),
    )
    graph = stagec.onnx.load(model)
    assert graph.output_values()[0].shape == (Dim("b"), Dim("t"), 3, 4)
    assert not {"Gather", "Concat", "Cast"} & op_counts(graph).keys()
    assert_agrees(model, [sample(2, 5, 12)], [sample(1, 1, 12)], graph=graph)


def test_dims_that_must_be_equal_become_one():
    model = parsed(
        "g (float[?, ?] a, float[rows, ?] b, float[?] c) => (float[] y) { y = Add(a, b) }"
    )
    graph = stagec.onnx.load(model)
    a, b, c = ([dim.name for dim in domain.dims] for domain in graph.shape_domains())
    assert a == b == ["rows", "a_dim1"] and c == ["c_dim0"]
    assert_agrees(model, [sample(2, 3), sample(2, 3), sample(7)], graph=graph)
    with pytest.raises(ShapeError):
        graph.run([sample(2, 3), sample(4, 3), sample(7)])
    assert Backend.run_model(model, [sample(2, 3), sample(1, 3), sample(7)])["y"].shape == (2, 3)


def test_sizes_that_nest_without_end_are_left_to_the_run():
    steps = " ".join(
        f"d{i} = Mod(s{i}, k)  c{i} = Less(d{i}, n)  s{i + 1} = Where(c{i}, s{i}, d{i})"
        for i in range(40)
    )
    text = f"g (float[n] x, float[m] z) => (int64[] s40) {{ n = Shape(x)  s0 = Shape(z)  {steps} }}"
    assert_agrees(parsed(text, k=ints(7)), [sample(3), sample(19)])


def test_the_last_position_broadcasts():
    text = "g (float[t, 3] x) => (float[] y) { last = Slice(x, back, end)  y = Sub(x, last) }"
    assert_agrees(parsed(text, back=ints(-1), end=ints(2**63 - 1)), [sample(4, 3)], [sample(1, 3)])


def test_sizes_and_values_can_be_fixed():
    model = parsed("g (float[n, m] x, int64[1] shape) => (float[] y) { y = Reshape(x, shape) }")
    graph = stagec.onnx.load(model, dims={"n": 2, "m": Dim("m", max=9)}, values={"shape": [-1]})
    assert [dim.kind for dim in graph.input_shape_domain("x").dims] == [
        DimKind.Fixed,
        DimKind.Range,
    ]
    assert stagec.onnx.load(model, shapes={"x": [3, 4]}, values={"shape": [12]}).outputs()[0][
        2
    ] == (12,)
    with pytest.raises(ValueError, match="no dim 'k'"):
        stagec.onnx.load(model, dims={"k": 1})


def test_the_backend_takes_a_shape_as_an_input():
    model = parsed("g (float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    prepared, x = Backend.prepare(model), sample(6)
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_close(prepared.run([x, ints(*shape)]).y, x.reshape(shape))
    assert_close(Backend.run_node(model.graph.node[0], [x, ints(1, 6)])[0], x[None])


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax(x)"),
        (13, "y = Softmax(x)"),
        (11, "y = ReduceSum<axes = [1], keepdims = 0>(x)"),
        (13, "y = ReduceSum<noop_with_empty_axes = 1>(x)"),
        (11, "h = Unsqueeze<axes = [-1, 0]>(x)  y = Squeeze<axes = [0]>(h)"),
        (11, "y, z = Split<axis = 2, split = [1, 4]>(x)"),
        (18, "z, y = Split<axis = 2, num_outputs = 2>(x)"),
        (11, "y = Elu<alpha = 0.5>(x)"),
        (11, "y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x)"),
        (11, 'y = MaxPool<kernel_shape = [2], auto_pad = "SAME_LOWER">(x)'),
        (13, 'y = Resize<mode = "linear">(x, , scales)'),
        (11, "y = ConvTranspose<strides = [2], pads = [1, 0]>(x, w)"),
        (11, "parts = SplitToSequence<axis = 1>(x)  y = ConcatFromSequence<axis = 2>(parts)"),
    ],
)
def test_each_opset_has_its_own_meaning(opset, nodes):
    text = f"g (float[n, 3, t] x) => (float[] y) {{ {nodes} }}"
    model = parsed(text, opset, scales=np.float32([1, 1, 1.5]), w=sample(3, 2, 3))
    assert_agrees(model, [sample(2, 3, 5)])


_LAYER = """<domain: "my", opset_import: ["": 18]>
Layer <slope: float = 0.25> (x, w, shape) => (y) {
    h = MatMul(x, w)  a = LeakyRelu<alpha: float = @slope>(h)  y = Reshape(a, shape)
}"""


def test_local_functions_become_shared_bodies():
    text = """g (float[n, 4] x) => (float[] y) {
        shape = Shape(x)
        a = my.Layer(x, w0, shape)  b = my.Layer(a, w1, shape)
        y = my.Layer<slope = 0.5>(b, w0, shape)
    }"""
    model = parsed(text, functions=_LAYER, w0=sample(4, 4), w1=sample(4, 4, seed=1))
    graph = stagec.onnx.load(model)
    first, second, third = graph.find_nodes(OpCode.Call)
    assert first.body is second.body is not third.body and first.body.name == "Layer"
    assert_agrees(model, [sample(3, 4)], graph=graph)
    assert not stagec.onnx.load(model, allow_subgraphs=False).bodies()


def test_branches():
    text = """g (bool c, float[n] x) => (float[] y) {
        y = If(c) <
            then_branch = a () => (float[] t) { t = Add(x, w) },
            else_branch = b () => (float[] e) { s = Shape(x)  e = Expand(w, s) }>
    }"""
    calls = ([np.array(c), sample(3)] for c in (True, False))
    assert op_counts(assert_agrees(parsed(text, w=np.float32([2])), *calls))["Cond"] == 1


_BODY = """body = b (int64 i, bool on, float[] s) => (bool again, float[] t%s) {
    row = Gather(x, i)  t = Add(s, row)  %s
}"""


def test_a_loop_that_stops_on_data():
    body = _BODY % ("", "top = ReduceMax<keepdims = 0>(t)  again = Less(top, limit)")
    text = f"g (float[n, 2] x, int64 m, bool on) => (float[] y) {{ y = Loop(m, on, w) <{body}> }}"
    model, x = parsed(text, w=np.float32([0, 1]), limit=np.float32(3.5)), np.ones((9, 2), "f")
    assert_agrees(
        model, *([x, np.array(n), np.array(on)] for n, on in [(9, True), (2, True), (9, False)])
    )


def test_a_loop_stacks_its_outputs_if_its_length_is_a_size():
    def model(again):
        body = _BODY % (", float[] u", f"u = Neg(t)  {again}")
        return parsed(
            f"""g (float[n, 2] x) => (float[] y, float[] all) {{
                s0 = Shape(x)  n = Gather(s0, zero)  y, all = Loop(n, yes, w) <{body}> }}""",
            w=np.float32([0, 1]),
            zero=np.array(0),
            yes=np.array(True),
        )

    assert_agrees(model("again = Identity(on)"), [sample(5, 2)], [sample(1, 2)])
    assert_agrees(model("again = Less(i, zero)"), [sample(5, 2)])


def test_a_scan_in_both_directions():
    text = """g (float[2] s0, float[2, t] x) => (float[] last, float[] all) {
        last, all = Scan(s0, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] r) => (float[2] t, float[2] u) {
                t = Add(s, r)  u = Sin(t) }>
    }"""
    assert_agrees(parsed(text), [sample(2), sample(2, 5)])


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_over_rows_of_several_lengths(op, gates):
    text = f"""g (float[t, n, 3] x, int32[n] lengths) => (float[] y, float[] h) {{
        y, h = {op}<hidden_size = 2, direction = "bidirectional">(x, w, r, b, lengths) }}"""
    weights = {
        "w": sample(2, 2 * gates, 3),
        "r": sample(2, 2 * gates, 2),
        "b": sample(2, 4 * gates),
    }
    assert_agrees(parsed(text, **weights), [sample(4, 3, 3), np.int32([4, 1, 3])])


def test_decomposed_layers_are_recognized():
    text = """g (float[n, 8] x, float[n, n] mask) => (float[] y) {
        mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  dd = Pow(d, two)
        var = ReduceMean<axes = [-1]>(dd)  safe = Add(var, eps)  std = Sqrt(safe)  q = Div(d, std)
        k = Transpose(q)  scores = MatMul(q, k)  masked = Add(scores, mask)  p = Softmax(masked)
        bad = IsNaN(p)  kept = Where(bad, zero, p)  a = MatMul(kept, x)
        u = Div(a, root)  e = Erf(u)  gate = Add(e, one)  g = Mul(a, gate)  y = Mul(g, half)
    }"""
    numbers = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "eps": 1e-5}
    model = parsed(text, 13, **{name: np.float32(x) for name, x in numbers.items()})
    graph = stagec.onnx.load(model)
    graph.optimize()
    assert op_counts(graph).keys() >= {"LayerNorm", "StreamedAttention", "Gelu"}
    x, mask = sample(5, 8), sample(5, 5)
    mask[1], mask[3, 2] = -np.inf, np.nan
    poisoned = np.where(np.eye(5, 8, 6), np.float32(np.inf), x)
    assert_agrees(model, [x, mask], [poisoned, mask], graph=graph)


@pytest.fixture
def twice():
    @register_converter("Twice", domain="my")
    def convert(node, x):
        return F.concat([x, x * node.get("factor", 1)])

    yield parsed("g (float[n] x) => (float[] y) { y = my.Twice<factor = 3.0>(x) }")
    unregister_converter("Twice", domain="my")


def test_a_registered_converter(twice):
    assert_close(Backend.run_model(twice, [np.float32([1, 2])])[0], np.float32([1, 2, 3, 6]))
    register_converter("Twice", lambda node, x: 1 / 0, domain="my", since=1)
    with pytest.raises(ZeroDivisionError) as caught:
        stagec.onnx.load(twice)
    assert "Twice node 'y'" in caught.value.__notes__[0]


@pytest.mark.parametrize("make", [np.array, Tensor, F.asarray])
def test_a_constant_from_a_converter_serves_as_a_shape(twice, make):
    shape = make([2, 2])
    register_converter("Twice", lambda node, x: shape, domain="my", since=1)
    model = parsed("g (float[4] x) => (float[] y) { s = my.Twice(x)  y = Reshape(x, s) }")
    x = sample(4)
    assert_close(Backend.run_model(model, [x])[0], x.reshape(2, 2))


def test_a_large_array_from_a_converter_is_seen_by_a_branch(twice):
    table = sample(10_000)
    register_converter("Twice", lambda node, x: table, domain="my", since=1)
    text = """g (bool c) => (float[] y) {
        outer = my.Twice(c)
        y = If<
            then_branch = a () => (float[] u) { inner = my.Twice(c)  u = Add(outer, inner) },
            else_branch = b () => (float[] v) { v = Neg(outer) }
        >(c)
    }"""
    prepared = Backend.prepare(parsed(text))
    assert_close(prepared.run([np.array(True)])[0], 2 * table)
    assert_close(prepared.run([np.array(False)])[0], -table)


_CUBED = """shape = Shape<end = 1>(x)
    narrow = Cast<to = 6>(shape)
    square = Mul(narrow, narrow)
    cube = Mul(square, narrow)
    wide = Cast<to = 7>(cube)"""


def test_int32_arithmetic_on_sizes_wraps():
    text = f"""g (float[n] x) => (int64[] wide, bool[] is_negative, int32[] third, int64[] called)
        <int32 zero = {{0}}, int32 three = {{3}}> {{
        {_CUBED}
        is_negative = Less(cube, zero)
        third = Div(cube, three)
        called = my.Cubed(x)
    }}"""
    function = f'<domain: "my", opset_import: ["": 18]> Cubed (x) => (wide) {{ {_CUBED} }}'
    assert_agrees(parsed(text, functions=function), *([sample(n)] for n in (5, 1291, 2048)))


def test_a_shape_that_overflows_int32_is_an_error():
    text = f"""g (float[n] x) => (float[] y) <int64 seven = {{7}}> {{
        {_CUBED}
        length = Mod(wide, seven)
        y = ConstantOfShape(length)
    }}"""
    graph = assert_agrees(parsed(text), [sample(5)], [sample(1290)])
    with pytest.raises(stagec.ShapeError, match="ConstantOfShape node 'y' overflows int32"):
        graph.run([sample(1291)])


def test_the_backend_tells_what_it_can_run():
    backend = stagec.onnx.Backend
    assert backend.is_compatible(parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    assert not backend.is_compatible(parsed("g (float[2] x) => (float[2] y) { y = my.Op(x) }"))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")


def test_a_fixed_size_stays_known_beside_one_that_may_overflow_int32():
    text = """g (float[n, 4] x) => (float[] y) <int64[1] one = {1}, int32[1] two = {2}> {
        shape = Shape(x)
        narrow = Cast<to = 6>(shape)
        doubled = Mul(narrow, two)
        width = Gather(doubled, one)
        is_wide = Greater(width, two)
        chosen = If(is_wide) <
            then_branch = wide () => (int32[2] a) { a = Div(doubled, width) },
            else_branch = thin () => (int32[2] b) { b = Identity(narrow) }>
        sizes = Cast<to = 7>(chosen)
        y = ConstantOfShape(sizes)
    }"""
    assert_agrees(parsed(text), [sample(9, 4)], [sample(2, 4)])
