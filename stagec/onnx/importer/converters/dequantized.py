"""Lets ops work on the codes behind the results of `DequantizeLinear`.

A product of two such results becomes an integer product. If only its weight is one, the scale moves
after the product, so that the weight stays 8-bit.
"""

from __future__ import annotations

from collections.abc import Callable

from stagec import functional as F
from stagec.compiler.passes.patterns import behind, operands_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.op import Op, View
from stagec.onnx.importer.converters.common import per_channel
from stagec.onnx.importer.converters.integer_products import (
    MOST_INT32_TERMS,
    integer_conv,
    integer_matmul,
    with_common_batch,
)
from stagec.onnx.importer.folding import traced_value
from stagec.onnx.importer.node import OnnxNode, state_of
from stagec.onnx.importer.quantized import Codes, Quantized, rounded_to

#: Within these scales, no code overflows or loses a bit on its way to float32 and back.
_LEAST_SCALE, _MOST_SCALE = 1e-30, 1e30


def dequantized(node: OnnxNode, x: Quantized) -> Tensor:
    """The floats of `x`. Later nodes can find the codes behind them."""
    floats = x.floats()
    is_narrow = x.codes.values.dtype in ops.BYTES or x.codes.values.dtype.is_float
    if is_narrow and floats.dtype is DType.float32:
        state_of(node).dequantized[traced_value(floats)] = x
    return floats


def _is_view(op: Op | None) -> bool:
    return isinstance(op, View)


def _picks_elements(op: Op | None) -> bool:
    return isinstance(op, View) or (isinstance(op, ops.Pool) and op.reducer == "max")


def _source(
    node: OnnxNode, value: Value, passes: Callable[[Op | None], bool] = _is_view
) -> Quantized | None:
    """What `value` was dequantized from, with the ops since then applied to the codes."""
    known, steps = state_of(node).dequantized, []
    while value.node is not None and value not in known and passes(value.op):
        steps.append(value.node.op)
        value = value.operands[0]
    source = known.get(value)
    if source is None or (source.varying_axes() and set(map(type, steps)) - {ops.Permute}):
        return None
    for op in reversed(steps):
        (values, zero), scale = source
        zero = zero if isinstance(zero, int) else _moved(op, zero, values.ndim)
        source = Quantized(Codes(emit(op, values), zero), _moved(op, scale, values.ndim))
    return source


def _moved(op: Op, x: Tensor, rank: int) -> Tensor:
    """A scale or a zero point, after `op` has moved the codes of this rank."""
    return emit(op, F.reshape(x, (1,) * (rank - x.ndim) + x.shape)) if x.ndim else x


def quantized(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    """The codes of `x`. They are those that it was made from, if they are sure to be the same."""
    step = node.known(scale) if scale.size == 1 and scale.dtype is DType.float32 else None
    if step is not None and _LEAST_SCALE < step.item() < _MOST_SCALE and isinstance(zero, int):
        source = _source(node, traced_value(x), _picks_elements)
        if source and not source.varying_axes() and node.known(source.scale) == step:
            values, own_zero = source.codes
            if values.dtype is dtype and isinstance(own_zero, int) and own_zero == zero:
                return values
        # A division would outlast the rest of an epilogue, whose rounding is not ONNX's anyway.
        if _before_bias(traced_value(x)) in state_of(node).integer_products:
            return rounded_to(dtype, x * (1 / scale), zero)
    return rounded_to(dtype, x / scale, zero)


def _before_bias(value: Value) -> Value:
    """`value` before its ReLU and its addition, where it has those."""
    value = behind(value, ops.Relu)
    return (operands_of(value, "add") or [value])[0]


def _scaled(node: OnnxNode, sums: Tensor, scale: Tensor) -> Tensor:
    product = convert(sums, scale.dtype) * scale
    state_of(node).integer_products.add(traced_value(product))
    return product


def _fits_int32(terms: Size, *factors: Quantized) -> bool:
    """Whether the factors are integers, and int32 holds a sum of so many of their products."""
    are_integers = all(x.codes.values.dtype.is_integer for x in factors)
    return are_integers and dims.bounds(terms)[1] <= MOST_INT32_TERMS


def _symmetric_weight(codes: Codes) -> Tensor | None:
    """The codes as int8 or as floats, if they are a weight that then has no zero point."""
    is_weight = isinstance(behind(traced_value(codes.values), View).op, ops.Weight)
    signed = codes.signed()
    return signed.values if is_weight and signed.is_symmetric else None


def matmul_of(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    left, right = (_source(node, traced_value(x)) for x in (a, b))
    if right is None or b.ndim < 2 or -2 in right.varying_axes() or a.dtype is not b.dtype:
        return F.matmul(*with_common_batch(a, b))
    has_rows = left is not None and a.ndim > 1 and -1 not in left.varying_axes()
    if left is not None and has_rows and _fits_int32(b.shape[-2], left, right):
        sums = integer_matmul(node, left.codes, right.codes)
        return _scaled(node, sums, left.scale * right.scale)
    if a.ndim < 2 or (codes := _symmetric_weight(right.codes)) is None:
        return F.matmul(*with_common_batch(a, b))
    return emit(ops.MatMul(a.dtype), *with_common_batch(a, codes)) * right.scale


def conv_of(node: OnnxNode, op: ops.Convolution, x: Tensor, weight: Tensor) -> Tensor:
    """`op` of `x` and `weight`."""
    images, filters = (_source(node, traced_value(operand)) for operand in (x, weight))
    if filters is None or filters.varying_axes() - {-weight.ndim} or x.dtype is not weight.dtype:
        return emit(op, x, weight)
    scale = per_channel(filters.scale, x)
    terms = dims.product(weight.shape[1:])
    if images and not images.varying_axes() and _fits_int32(terms, images, filters):
        sums = integer_conv(node, op, images.codes, filters.codes)
        return _scaled(node, sums, images.scale * scale)
    if (codes := _symmetric_weight(filters.codes)) is None:
        return emit(op, x, weight)
    return emit(op, x, convert(codes, x.dtype)) * scale
