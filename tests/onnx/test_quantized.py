"""Quantized models: their integers are exact, and their weights stay 8-bit."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec import DType
from stagec.compiler import driver
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.dots import instruction_for
from stagec.compiler.passes.fusion import fuse
from stagec.errors import StagecError, WeightError
from stagec.graph.access import program_of
from stagec.runtime.target import host_target, named_target
from tests.helpers import assert_close
from tests.kernels.assembly import inner_loops
from tests.kernels.emulated_dots import emulate
from tests.kernels.test_dots import extremes
from tests.onnx.texts import by_onnx_runtime, op_counts, parsed

RANDOM = np.random.default_rng(0)
sweep = pytest.mark.sweep


def model_of(nodes, inputs, outputs=("y",), **weights):
    """A model whose inputs are like these arrays, but with any size in their first axis."""
    model = parsed(f"g () => ({', '.join(outputs)}) {{ {nodes} }}", 21, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for name, x in inputs.items():
        shape = ["n", *x.shape[1:]] if name == "x" and x.ndim > 1 else x.shape
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    return model


def run(model, inputs):
    graph = stagec.onnx.load(model)
    graph.finalize()
    return graph, [np.asarray(y) for y in graph.run(inputs)]


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def summed_windows(x, w, group=1, strides=(), dilations=(), pads=()):
    """A convolution of integers in NumPy."""
    rank = x.ndim - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    axes = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    groups = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in groups], -1), -1, 1)


@pytest.mark.parametrize(
    ("left", "right", "a_shape", "b_shape", "a_zeros", "b_zeros"),
    [
        ("uint8", "uint8", (2, 9, 70), (70, 130), (), (130,)),
        pytest.param("int8", "int8", (2, 5, 33), (2, 33, 7), (2, 5, 1), (2, 1, 7), marks=sweep),
        pytest.param("uint8", "int8", (33,), (2, 33, 7), (1,), (7,), marks=sweep),
        pytest.param("int8", "uint8", (2, 5, 33), (33,), (), (), marks=sweep),
        pytest.param("uint8", "uint8", (3, 0), (0, 4), (), (), marks=sweep),
    ],
)
def test_matmuls_are_exact_with_any_zero_points(left, right, a_shape, b_shape, a_zeros, b_zeros):
    x, w = extremes(left, *a_shape), extremes(right, *b_shape)
    xz, wz = RANDOM.integers(1, 99, a_zeros, left), RANDOM.integers(1, 99, b_zeros, right)
    inputs = {"x": x, "xz": xz}
    model = model_of("y = MatMulInteger(x, w, xz, wz)", inputs, w=w, wz=wz)
    if x.ndim == 3 and w.ndim == 3:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    np.testing.assert_array_equal(
        run(model, inputs)[1][0], (x - xz.astype(int)) @ (w - wz.astype(int))
    )


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 128)])
def test_zero_points_that_vanish_leave_no_sums(dtype, zero):
    inputs = {"x": extremes("uint8", 3, 8)}
    weights = {"w": extremes(dtype, 8, 200), "wz": np.full(200, zero, dtype), "xz": np.uint8(0)}
    graph = stagec.onnx.load(model_of("y = MatMulInteger(x, w, xz, wz)", inputs, **weights))
    assert not op_counts(graph).keys() & {"Reduce", "Subtract"}


CONVOLUTIONS = [
    ((2, 3, 11, 12), (20, 3, 5, 5), {"strides": [2, 2], "pads": [2, 1, 2, 0]}),
    ((1, 16, 6, 7), (24, 8, 3, 3), {"group": 2, "pads": [1, 1, 1, 1]}),
    ((1, 40, 6, 7), (6, 20, 3, 2), {"group": 2, "pads": [1, 1, 0, 2], "dilations": [1, 2]}),
    ((1, 9, 7, 7), (9, 1, 3, 3), {"group": 9, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    ((1, 2, 20, 20), (2, 1, 17, 17), {"group": 2}),
    ((2, 1, 30), (8, 1, 3), {"strides": [3], "pads": [4, 0]}),
    ((1, 3, 9, 9), (8, 3, 3, 3), {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
    ((1, 10, 5, 5), (1, 10, 1, 1), {"strides": [2, 2]}),
    ((1, 6, 4, 5, 6), (8, 6, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    ((1, 2, 3, 3, 3, 3), (4, 2, 2, 2, 2, 2), {}),
    ((0, 12, 4, 4), (8, 12, 3, 3), {"pads": [1, 1, 1, 1]}),
]


def check_convolution(x_shape, w_shape, attributes, left="uint8", right="uint8"):
    x, w = extremes(left, *x_shape), extremes(right, *w_shape)
    xz, wz = np.array(77, left), RANDOM.integers(0, 127, len(w), right)
    written = ", ".join(f"{name} = {value}" for name, value in {"group": 1, **attributes}.items())
    inputs = {"x": x, "xz": xz}
    model = model_of(f"y = ConvInteger<{written}>(x, w, xz, wz)", inputs, w=w, wz=wz)
    expected = summed_windows(x - xz.astype(int), (w.T - wz.astype(int)).T, **attributes)
    graph, (y,) = run(model, inputs)
    np.testing.assert_array_equal(y, expected)
    return graph, inputs, expected


@pytest.mark.parametrize("case", [CONVOLUTIONS[0], CONVOLUTIONS[2]])
def test_convolutions_are_exact_and_export(case):
    graph, inputs, expected = check_convolution(*case)
    np.testing.assert_array_equal(by_onnx_runtime(stagec.onnx.to_model(graph), inputs)[0], expected)


def test_all_operands_of_a_convolution_may_be_inputs():
    x, w = extremes("uint8", 1, 4, 5), extremes("uint8", 3, 4, 2)
    inputs = {"x": x, "w": w, "xz": np.array(5, np.uint8), "wz": np.array([200], np.uint8)}
    _, (y,) = run(model_of("y = ConvInteger(x, w, xz, wz)", inputs), inputs)
    np.testing.assert_array_equal(y, summed_windows(x.astype(int) - 5, w.astype(int) - 200))


@sweep
@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("instruction", "left", "right"),
    [
        (None, "int8", "uint8"),
        pytest.param("vpdpbusd", "int8", "int8", marks=pytest.mark.cpu_only),
        pytest.param("sdot", "uint8", "int8", marks=pytest.mark.cpu_only),
    ],
)
def test_convolutions_of_every_kind_are_exact(case, instruction, left, right, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    check_convolution(*case, left, right)


@pytest.mark.cpu_only
@pytest.mark.parametrize("columns", [70, *(pytest.param(n, marks=sweep) for n in (5, 24))])
def test_weights_of_7_bits_are_exact_and_cannot_be_replaced_by_wider_ones(columns):
    w = np.clip(extremes("int8", 1602, columns), -64, 64)
    model = model_of("y = MatMulInteger(x, w)", {"x": extremes("uint8", 1, 1602)}, w=w)
    graph = stagec.onnx.load(model)
    graph.finalize()
    for rows in (1, 2, 3, 53):
        x = extremes("uint8", rows, 1602)
        np.testing.assert_array_equal(graph.run([x])[0], x.astype(int) @ w)
    wider = extremes("int8", *w.shape)
    if instruction_for(host_target(), DType.uint8, DType.int8) == "pmaddwd":
        with pytest.raises(WeightError, match="'w' has numbers beyond 7 bits"):
            graph.bind_weights({"w": wider})
    else:
        graph.bind_weights({"w": wider})
        np.testing.assert_array_equal(graph.run([x])[0], x.astype(int) @ wider)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("level", "columns"),
    [
        ("x86-64-v3", 96),
        *(
            pytest.param(f"x86-64-v{v}", n, marks=sweep)
            for v in (2, 3, 4)
            for n in (8, 24, 48, 256)
        ),
    ],
)
def test_weights_of_7_bits_are_multiplied_in_pairs_within_registers(level, columns):
    w = np.clip(extremes("int8", 256, columns), -64, 64)
    graph = stagec.onnx.load(
        model_of("y = MatMulInteger(x, w)", {"x": extremes("uint8", 1, 256)}, w=w)
    )
    module = program_of(graph, "test").staged()._program
    loops = inner_loops(driver.lower_to(module, "assembly", named_target(level)))
    paired = [loop for loop in loops if any("pmaddubsw" in line for line in loop.instructions)]
    assert paired
    assert not any(loop.stack_accesses for loop in paired)


def test_codes_between_two_convolutions_are_stored_as_bytes():
    inputs = {"x": extremes("uint8", 1, 8, 9, 9)}
    nodes = """a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s) c = Conv(a, b, bias)
        q = QuantizeLinear(c, t, z) d = DequantizeLinear(q, t, z) e = DequantizeLinear(v, s)
        y = Conv<group = 32>(d, e)"""
    weights = {"w": extremes("int8", 32, 8, 1, 1), "v": extremes("int8", 32, 1, 3, 3)}
    weights |= {"s": np.float32(1 / 64), "t": np.float32(1 / 8), "z": np.uint8(99)}
    model = model_of(nodes, inputs, bias=np.arange(32, dtype=np.float32), **weights)
    graph, (y,) = run(model, inputs)
    np.testing.assert_array_equal(y, ReferenceEvaluator(model).run(None, inputs)[0])
    kernels = fuse(decompose(program_of(graph, "test").staged()._program.entry)).nodes
    stored = [value for node in kernels for value in node.outputs if value.shape[1:] == (9, 9, 32)]
    assert [value.dtype for value in stored] == [DType.uint8]


def test_dynamic_quantization_is_that_of_the_reference():
    outputs = "y", "scale", "zero"
    model = model_of("y, scale, zero = DynamicQuantizeLinear(x)", {"x": floats(1, 300)}, outputs)
    graph, _ = run(model, {"x": floats(0, 300)})
    for x in (floats(70, 300), abs(floats(1, 300)), -abs(floats(2, 300)), 0 * floats(2, 300)):
        expected = ReferenceEvaluator(model).run(None, {"x": x})
        for ours, theirs in zip(graph.run([x]), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    assert np.isnan(graph.run([np.full((1, 300), np.nan, np.float32)])[1])


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "axis", "is_integer"),
    [
        ("y = Gemm<transB = 1>(a, b)", (5, 40), (20, 40), 0, True),
        ("y = Conv<pads = [1, 1, 1, 1]>(a, b)", (1, 8, 5, 5), (12, 8, 3, 3), 0, True),
        ("y = MatMul(a, b)", (5, 20), (20, 20), 0, False),
        pytest.param("y = Conv(a, b)", (1, 8, 5, 5), (8, 8, 3, 3), 1, False, marks=sweep),
        pytest.param("f = Flatten(a) y = MatMul(f, b)", (5, 4, 6), (24, 9), 1, True, marks=sweep),
        pytest.param("y = MatMul(a, b)", (2, 40000), (40000, 2), 1, False, marks=sweep),
    ],
)
def test_products_of_dequantized_tensors(product, x_shape, w_shape, axis, is_integer):
    nodes = (
        f"a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis = {axis}>(w, ws, wz) {product}"
    )
    inputs, count = {"x": extremes("uint8", *x_shape)}, w_shape[axis]
    weights = {"w": extremes("int8", *w_shape), "ws": scales(count), "wz": extremes("int8", count)}
    model = model_of(nodes, inputs, s=scales(), z=np.uint8(9), **weights)
    graph, (y,) = run(model, inputs)
    assert_close(y, ReferenceEvaluator(model).run(None, inputs)[0])
    products = [node for node in graph.nodes() if node.op_code.name.endswith(("MatMul", "Conv2d"))]
    assert [node.outputs[0].dtype.is_integer for node in products] == [is_integer]


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "axis"),
    [
        ("MatMul", (3, 256), (256, 512), 1),
        pytest.param("Conv", (1, 128, 4, 4), (128, 128, 3, 3), 0, marks=sweep),
    ],
)
def test_a_weight_that_alone_is_quantized_stays_8_bit(product, x_shape, w_shape, axis):
    inputs, w, count = {"x": floats(*x_shape) / 30}, extremes("uint8", *w_shape), w_shape[axis]
    nodes = f"b = DequantizeLinear<axis = {axis}>(w, ws, wz) y = {product}(x, b)"
    model = model_of(nodes, inputs, w=w, ws=scales(count), wz=np.full(count, 128, np.uint8))
    graph, (y,) = run(model, inputs)
    assert_close(y, ReferenceEvaluator(model).run(None, inputs)[0])
    assert graph.compiled._function.packed.block.nbytes < 1.1 * w.nbytes


@sweep
@pytest.mark.parametrize("zero", [0, 9])
def test_attention_on_dequantized_tensors(zero):
    inputs = {name: extremes("int8", 2, 3, 20, 16) for name in "qkv"}
    nodes = """a = DequantizeLinear(q, s, z) b = DequantizeLinear(k, s, z)
        c = DequantizeLinear(v, s, z) t = Transpose<perm = [0, 1, 3, 2]>(b)
        scores = MatMul(a, t) p = Softmax(scores) y = MatMul(p, c)"""
    model = model_of(nodes, inputs, s=scales() / 2, z=np.int8(zero))
    assert_close(run(model, inputs)[1][0], ReferenceEvaluator(model).run(None, inputs)[0])


@pytest.mark.parametrize(("zero", "is_same"), [("z", True), ("other", False)])
def test_a_pool_between_equal_quantizations_works_on_the_codes(zero, is_same):
    inputs = {"x": extremes("uint8", 1, 3, 6, 6)}
    nodes = f"""a = DequantizeLinear(x, s, z) b = MaxPool<kernel_shape = [2, 2]>(a)
        y = QuantizeLinear(b, s, {zero})"""
    model = model_of(nodes, inputs, s=scales(), z=np.uint8(9), other=np.uint8(20))
    graph, (y,) = run(model, inputs)
    np.testing.assert_array_equal(y, by_onnx_runtime(model, inputs)[0])
    assert (op_counts(graph).keys() == {"Input", "Pool2d"}) == is_same


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s, z, x, t, other, t, z)",
        "QLinearGlobalAveragePool<channels_last = 0>(x, s, z, t, other)",
        "QGemm<transB = 1, alpha = 0.01>(rows, s, z, w, ws, wz, bias, t, other)",
        *(
            pytest.param(node, marks=sweep)
            for node in [
                "QLinearMul(x, s, z, x, s, other, t, z)",
                "QLinearSigmoid(x, s, z, t, other)",
                "QLinearLeakyRelu<alpha = 0.1>(x, s, other, t, other)",
                "QLinearSoftmax<axis = 1, opset = 13>(x, s, z, unit, nothing)",
                "QLinearSoftmax<axis = 2, opset = 11>(x, s, z, unit, nothing)",
                "QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x, s, z, t, z)",
                "QLinearConcat<axis = 1>(t, z, x, s, z, x, t, other)",
                "QLinearWhere(mask, x, s, z, x, t, other, t, z)",
                "QGemm<transB = 1>(rows, s, z, w, ws, wz)",
                "MatMulIntegerToFloat(rows, w, s, ws, z, wz, ws)",
                "DynamicQuantizeMatMul(real, w, ws, wz, ws)",
            ]
        ),
    ],
)
def test_the_ops_of_onnx_runtimes_quantizer(node):
    """ONNX Runtime orders its float arithmetic in other ways, so a near tie may round apart."""
    inputs = {"x": extremes("uint8", 2, 3, 4, 5), "rows": extremes("uint8", 3, 16)}
    inputs |= {"real": floats(3, 16), "mask": floats(4, 5) > 0}
    weights = {"w": extremes("uint8", 16, 16), "ws": scales(16), "wz": extremes("uint8", 16)}
    weights |= {"s": np.float32(0.0131), "t": np.float32(0.0293), "unit": np.float32(1 / 256)}
    weights |= {"z": np.uint8(9), "other": np.uint8(100), "nothing": np.uint8(0)}
    model = model_of(f"y = com.microsoft.{node}", inputs, bias=np.arange(16, dtype="i4"), **weights)
    (y,), (expected,) = run(model, inputs)[1], by_onnx_runtime(model, inputs)
    if expected.dtype == np.float32:
        assert_close(y, expected)
    else:
        assert y.dtype == expected.dtype
        assert abs(y - expected.astype(int)).max() <= 1
        assert (y != expected).mean() < 0.02


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("MatMulInteger(real, real)", "8-bit integers, not float32"),
        ("ConvInteger(x, x, pair)", "a single zero point"),
        ("com.microsoft.QLinearAdd(x)", "do not fit"),
        ("com.microsoft.QLinearGlobalAveragePool<channels_last = 1>(x)", "channels_last"),
    ],
)
def test_bad_operands_are_refused(node, message):
    inputs = {"x": extremes("uint8", 1, 2, 3), "real": floats(2, 2), "pair": extremes("uint8", 2)}
    with pytest.raises(StagecError, match=message):
        stagec.onnx.load(model_of(f"y = {node}", inputs))
