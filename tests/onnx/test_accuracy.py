"""Results that a literal reading of ONNX's definitions would round or cancel away."""

import numpy as np
import pytest

import stagec.onnx
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, by_onnx_runtime, ints, op_counts, parsed

_NORM = "s = Mul(x, x)  t = ReduceSum(s, last)  r = Sqrt(t)  y = Div(x, r)"


def _run(model, *inputs):
    graph = stagec.onnx.load(model)
    graph.finalize()
    return graph.run(inputs)[0].to_numpy()


def test_a_long_float16_softmax_is_rounded_once():
    x = (sample(2, 4096) * 3).astype(np.float16)
    model = parsed("g (float16[2, 4096] x) => (float16[] y) { y = Softmax(x) }")
    powers = np.exp(x.astype(np.float64))
    exact = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(_run(model, x), exact, rtol=2**-11 * 1.01, atol=2**-25 * 1.01)


@pytest.mark.parametrize(
    "nodes",
    [
        _NORM,
        "s = Mul(x, x)  u = Transpose(s)  t = ReduceSum(u, first)  v = Transpose(t)  r = Sqrt(v)"
        "  y = Div(x, r)",
        "t = my.Squares(x, last)  y = my.Scaled(x, t)",
        "u = Transpose(x)  t = MatMul(x, u)  w = Cast<to = 1>(t)  r = Sqrt(w)  n = Cast<to = 10>(r)"
        "  y = Div(x, n)",
    ],
    ids=["ops", "across a transpose", "across functions", "into a cast"],
)
def test_float16_does_not_overflow_between_ops(nodes):
    functions = """<domain: "my", opset_import: ["": 18]>
        Squares (x, axes) => (t) { s = Mul(x, x)  t = ReduceSum(s, axes) }
        <domain: "my", opset_import: ["": 18]>
        Scaled (x, t) => (y) { r = Sqrt(t)  y = Div(x, r) }"""
    text = f"g (float16[1, 512] x) => (float16[] y) {{ {nodes} }}"
    x = (sample(1, 512) + 13).astype(np.float16)
    y = _run(parsed(text, functions=functions, first=ints(0), last=ints(-1)), x)
    np.testing.assert_allclose(y, x / np.linalg.norm(x.astype(np.float64)), rtol=2**-10)


def test_a_cast_to_float16_still_rounds():
    text = "g (float[n] x) => (float[] y) { h = Cast<to = 10>(x)  s = Neg(h)  y = Cast<to = 1>(s) }"
    assert _run(parsed(text), np.float32([1.0004, 1e5])).tolist() == [-1, -np.inf]


def test_float16_layers_are_as_accurate_as_onnx_runtime_with_weights_of_16_bits():
    text = """g (float16[n, 64] x) => (float16[] y) {
        h = MatMul(x, w)  s = Sigmoid(h)  a = Mul(h, s)  p = MatMul(a, w)  y = Add(p, x) }"""
    w, x = sample(64, 64, dtype="float16"), sample(5, 64, dtype="float16")
    model = parsed(text, w=w)
    graph = assert_agrees(model, [x])
    h = x.astype(np.float64) @ w
    exact = h / (1 + np.exp(-h)) @ w + x
    ours, theirs = graph.run([x])[0].to_numpy(), by_onnx_runtime(model, {"x": x})[0]
    assert np.abs(ours - exact).mean() <= 1.01 * np.abs(theirs - exact).mean()
    assert graph.compiled._function.packed.block.nbytes < 1.5 * w.nbytes


@pytest.mark.parametrize(
    "attention",
    [
        "y, all_k, all_v = Attention(n, n, n, , k, v)",
        "j = Concat<axis = 2>(k, n)  all_k = Identity(j)  all_v = Concat<axis = 2>(v, n)"
        "  t = Transpose<perm = [0, 1, 3, 2]>(j)  s = MatMul(n, t)  p = Softmax(s)"
        "  y = MatMul(p, all_v)",
    ],
    ids=["the op", "composed"],
)
def test_a_float16_decoder_keeps_its_cache(attention):
    text = f"""g (float16[1, 2, n, 4] x, float16[1, 2, past, 4] k, float16[1, 2, past, 4] v)
        => (float16[] y, float16[] all_k, float16[] all_v) {{ n = Tanh(x)  {attention} }}"""
    model, x = parsed(text, 23), sample(1, 2, 3, 4, dtype="float16")
    graph = stagec.onnx.load(model)
    graph.attach_kv_cache()
    graph.finalize()
    graph.run([x])
    past = np.tanh(x)
    assert_close(graph.run([x])[0], by_onnx_runtime(model, {"x": x, "k": past, "v": past})[0])


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (18, "GroupNormalization<num_groups = 2, epsilon = 0.0>(x, two_ones, two_zeros)"),
        (21, "GroupNormalization<num_groups = 2, epsilon = 0.0>(x, ones, zeros)"),
        (13, "MeanVarianceNormalization<axes = [2]>(groups)"),
        (21, "InstanceNormalization<epsilon = 0.0>(groups, two_ones, two_zeros)"),
    ],
)
def test_norms_of_values_far_from_zero(opset, node):
    text = f"g (float[n, 4, 50] x) => (float[] y) {{ groups = Reshape(x, shape)  y = {node} }}"
    ones, x = np.ones(4, np.float32), sample(3, 4, 50) + 3000
    weights = {"ones": ones, "zeros": 0 * ones, "two_ones": ones[:2], "two_zeros": 0 * ones[:2]}
    y = _run(parsed(text, opset, shape=ints(0, 2, 100), **weights), x)
    groups = x.reshape(3, 2, 100).astype(np.float64)
    exact = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    np.testing.assert_allclose(y.reshape(exact.shape), exact, atol=1e-3)


def test_a_window_of_float64_is_exact():
    text = "g () => (double[] y) { y = HannWindow<output_datatype = 11, periodic = 0>(size) }"
    assert_close(_run(parsed(text, size=np.array(50))), np.hanning(50))


def test_a_dilated_average_does_not_count_what_ceil_mode_adds():
    text = """g (float[1, 1, 6] x) => (float[] y) { y = AveragePool<kernel_shape = [2],
        strides = [2], dilations = [2], ceil_mode = 1, count_include_pad = 1>(x) }"""
    assert _run(parsed(text, 19), np.ones((1, 1, 6), np.float32)).tolist() == [[[1, 1, 1]]]


def test_the_unfilled_part_of_a_cache_may_hold_anything():
    text = """g (float[1, 1, 1, 2] q, float[1, 1, 3, 2] cache) => (float[] y) {
        y = Attention(q, cache, cache, , , , length) }"""
    cache = np.float32([[[[1, 2], [1, 2], [np.nan, np.inf]]]])
    assert_close(_run(parsed(text, 24, length=ints(2)), cache[:, :, :1], cache), cache[:, :, :1])


def test_an_old_batch_norm_with_statistics_as_outputs_is_training():
    text = """g (float[n, 3, 4] x) => (float[] y, float[] m, float[] v, float[] a, float[] b) {
        y, m, v, a, b = BatchNormalization(x, w, w, mean, variance) }"""
    weights = {"w": sample(3), "mean": sample(3, seed=1), "variance": np.float32([1, 2, 3])}
    assert_agrees(parsed(text, 9, **weights), [sample(2, 3, 4)])


def test_a_first_float16_layer_shares_its_body_with_the_others():
    layer = """s{i} = Mul(x{i}, x{i})  m{i} = ReduceMean(s{i}, last)  r{i} = Sqrt(m{i})
        n{i} = Div(x{i}, r{i})  u{i} = MatMul(n{i}, up{i})  g{i} = Sigmoid(u{i})
        a{i} = Mul(u{i}, g{i})  d{i} = MatMul(a{i}, down{i})  x{j} = Add(x{i}, d{i})"""
    layers = "  ".join(layer.format(i=i, j=i + 1) for i in range(3))
    text = f"""g (int64[n] ids) => (float16[] y) {{
        x0 = Gather(table, ids)  {layers}  y = ReduceMean(x3, last) }}"""
    shapes = {"up": (8, 16), "down": (16, 8)}
    weights = {f"{n}{i}": sample(*s, dtype="float16") for n, s in shapes.items() for i in range(3)}
    table = sample(5, 8, dtype="float16")
    graph = stagec.onnx.load(parsed(text, last=ints(-1), table=table, **weights))
    graph.optimize()
    assert (op_counts(graph)["Call"], op_counts(graph)["MatMul"]) == (3, 2)
