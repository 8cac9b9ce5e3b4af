"""Ops on dequantized tensors work on their codes, and weights stay 8-bit."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec import DType
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.fusion import fuse
from stagec.errors import StagecError
from stagec.graph.access import program_of
from tests.helpers import assert_close
from tests.kernels.test_dots import extremes
from tests.onnx.quantized_models import floats, model_of, run, scales
from tests.onnx.texts import by_onnx_runtime, op_counts

sweep = pytest.mark.sweep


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
        ("MatMulInteger(x, x, real)", "cannot have a zero point of float32"),
        ("com.microsoft.QLinearAdd(x)", "do not fit"),
    ],
)
def test_bad_operands_are_refused(node, message):
    inputs = {"x": extremes("uint8", 1, 2, 3), "real": floats(2, 2), "pair": extremes("uint8", 2)}
    with pytest.raises(StagecError, match=message):
        stagec.onnx.load(model_of(f"y = {node}", inputs))
