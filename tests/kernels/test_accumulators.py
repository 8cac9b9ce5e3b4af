"""A matmul states the dtype that it sums in, and its operands keep their own."""

import re

import ml_dtypes
import numpy as np
import pytest

import stagec
from stagec import TensorType, compilation, vmap
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.frontend.tracing.emit import emit
from stagec.graph import OpCode, trace, transforms
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from tests.kernels.harness import Compiled

MIXES = [
    (np.float16, np.float16, "float32"),
    (np.float16, ml_dtypes.bfloat16, "float32"),
    (np.float32, np.float16, "float32"),
    (np.float16, np.int8, "float32"),
    (np.uint8, np.int8, "int32"),
    (np.int16, np.int32, "int32"),
]


def whole_numbers(dtype, *shape):
    """Their products overflow each narrow dtype, and their sums are exact in 32 bits."""
    lowest = 0 if dtype is np.uint8 else -127
    return np.random.default_rng(shape).integers(lowest, 128, shape).astype(dtype)


def products_in(fn, *types, step="decompose"):
    """The accumulator and the operands' element types of each matmul after `step`."""
    text = lower_to(compilation.stage(fn)(*types)._program, step)
    found = r'matmul".*accumulator = "?(\w+).*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)'
    return re.findall(found, text)


@pytest.mark.parametrize(("dtype", "expected"), [("float16", "f32 f16"), ("int8", "i32 i8")])
def test_narrow_operands_reach_the_matmul(dtype, expected):
    accumulator, element = expected.split()
    x = TensorType(dtype, [4, 4])
    assert products_in(F.matmul, x, x) == [(accumulator, element, element)]


def test_a_cast_behind_windows_is_taken_into_a_packed_convolution():
    def convolve(x):
        filters = F.constant_external("w", TensorType("bfloat16", [8, 4, 3, 3]))
        return F.conv2d(x.astype("float32"), filters.astype("float32"), padding=1)

    images = TensorType("float16", [1, 4, 6, 6])
    assert products_in(convolve, images, step="prepare") == [("f32", "f16", "bf16")]


def test_each_matmul_of_a_chain_reads_16_bit_floats():
    """Tensor cores take no other, so an epilogue must not store its result widened."""
    x = TensorType("float16", [32, 32])
    products = products_in(lambda x, y: F.relu(x @ y) @ y, x, x, step="fuse")
    assert products == [("f32", "f16", "f16")] * 2


@pytest.mark.parametrize(("left", "right", "accumulator"), MIXES)
def test_mixed_operands_are_summed_in_the_accumulator(left, right, accumulator):
    x, y = whole_numbers(left, 13, 40), whole_numbers(right, 40, 21)
    expected = x.astype(accumulator) @ y.astype(accumulator)

    def products(x, y):
        x, y, known = (F.astype(a, accumulator) for a in (x, y, whole_numbers(right, 40, 21)))
        return x @ y, x[:2] @ y, x @ known

    tiled, thin, packed = Compiled(products, *(TensorType(a.dtype, a.shape) for a in (x, y)))(x, y)
    evaluated = ops.MatMul(DType[accumulator]).evaluate(x, y)
    for actual in (tiled, packed, evaluated):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(thin, expected[:2], strict=True)


@pytest.mark.parametrize(
    ("operand", "accumulator"),
    [("float16", "float16"), ("float64", "float32"), ("float16", "int32"), ("bool", "bool")],
)
def test_an_accumulator_that_does_not_fit_is_refused(operand, accumulator):
    graph = Graph("f", [TensorType(operand, [2, 2])] * 2)
    with pytest.raises(stagec.InvalidTypeError, match=f"cannot be summed in {accumulator}"):
        graph.add(ops.MatMul(DType[accumulator]), graph.parameters)


def test_a_decomposed_graph_shows_its_accumulator_and_still_runs(tmp_path):
    x = np.eye(4, dtype=np.float16) * 3
    graph = trace(lambda x: x @ x, x)
    assert [n.attributes for n in graph.nodes() if n.op_code is OpCode.MatMul] == [{}]
    graph.optimize([transforms.decompose])
    (product,) = [node for node in graph.nodes() if node.op_code is OpCode.MatMul]
    assert product.attributes == {"accumulator": DType.float32}
    added = graph.add_node(OpCode.MatMul, product.inputs, product.attributes)
    assert added.output(0).dtype is DType.float32

    graph.export_onnx(tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ x, strict=True)


def test_vmap_keeps_the_accumulator():
    x, y = whole_numbers(np.int8, 3, 2, 5), whole_numbers(np.int8, 5, 4)
    mapped = vmap(lambda x: emit(ops.MatMul(DType.int32), x, F.asarray(y)))
    expected = x.astype(np.int32) @ y
    np.testing.assert_array_equal(compilation.compile(mapped)(x)(x), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_quantize_refuses_a_matrix_that_is_an_argument_of_any_dtype(dtype):
    compile_for = compilation.compile(lambda x, w: x @ w.astype("float32"), quantize="int4")
    with pytest.raises(stagec.InvalidValueError, match="this program has none"):
        compile_for(TensorType("float32", [2, 256]), TensorType(dtype, [256, 256]))
