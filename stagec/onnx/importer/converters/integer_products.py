"""Exact products of 8-bit codes. Their zero points become corrections to the sums."""

from __future__ import annotations

from stagec import functional as F
from stagec.compiler.passes.patterns import behind
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.op import View
from stagec.onnx.importer.converters.common import common_shape, fitted, per_channel
from stagec.onnx.importer.folding import traced_value
from stagec.onnx.importer.node import OnnxNode, state_of
from stagec.onnx.importer.quantized import Codes

#: The largest product of two 8-bit codes, less their zero points.
_LARGEST_PRODUCT = 255 * 255
#: So many products have a sum that float32 holds exactly, and one that int32 holds.
_MOST_FLOAT32_TERMS = 2**24 // _LARGEST_PRODUCT
MOST_INT32_TERMS = int(DType.int32.highest) // _LARGEST_PRODUCT
#: Groups of up to so many channels are too narrow to be matmuls.
_NARROW_GROUP = 16


def with_common_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a matmul, with the sizes of their leading axes written alike."""
    if min(a.ndim, b.ndim) <= 2:
        return a, b
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    return fitted(a, batch + a.shape[-2:]), fitted(b, batch + b.shape[-2:])


def _sum(x: Tensor, axis: int) -> Tensor:
    return emit(ops.Reduce("sum", (axis % x.ndim,)), convert(x, DType.int32))


def _as_weight(node: OnnxNode, codes: Codes) -> Codes:
    """The codes as int8. If the model has kept them to 7 bits, a CPU has a quicker way."""
    source = behind(traced_value(codes.values), View)
    numbers = state_of(node).stored_elements(source) if source.dtype is DType.int8 else None
    if numbers is None or numbers.min() < -ops.PAIRED_LIMIT or numbers.max() > ops.PAIRED_LIMIT:
        return codes.signed()
    return codes._replace(values=emit(ops.SmallWeight(), codes.values))


def integer_matmul(node: OnnxNode, a: Codes, b: Codes) -> Tensor:
    """`a @ b` in int32. A zero point may differ among the rows of `a`, or the columns of `b`."""
    if a.values.ndim == 1:
        product = integer_matmul(node, a._replace(values=a.values[None]), b)
        return views.without_axes(product, [product.ndim - min(b.values.ndim, 2)])
    if b.values.ndim == 1:
        product = integer_matmul(node, a, b._replace(values=b.values[:, None]))
        return views.without_axes(product, [product.ndim - 1])
    b = _as_weight(node, b)
    left, right = with_common_batch(a.values, b.values)
    sums = emit(ops.MatMul(DType.int32), left, right)
    if not a.is_symmetric:
        sums = sums - _sum(right, -2) * a.zero
    if not b.is_symmetric:
        sums = sums - _sum(Codes(left, a.zero).centered(), -1) * b.zero
    return sums


def integer_conv(node: OnnxNode, op: ops.Convolution, x: Codes, weight: Codes) -> Tensor:
    """`op` in int32. `x` has one zero point, and each filter may have its own."""
    filters, depth, *window = weight.values.shape
    terms = dims.product([depth, *window])
    if op.groups > 1 and depth <= _NARROW_GROUP and terms <= _MOST_FLOAT32_TERMS:
        floats = (convert(codes.centered(), DType.float32) for codes in (x, weight))
        return convert(emit(op, *floats), DType.int32)
    weight, zero = _as_weight(node, weight), convert(F.asarray(x.zero), x.values.dtype)
    integer_op = ops.INTEGER_CONVOLUTIONS[op.axis_count](**op.attributes)
    sums = emit(integer_op, x.values, weight.values, zero)
    if weight.is_symmetric:
        return sums
    totals = _window_totals(op, x.centered(), tuple(map(int, window)))
    if op.groups > 1:
        totals = F.repeat(totals, filters // op.groups, axis=1)
    return sums - totals * per_channel(F.asarray(weight.zero, dtype=DType.int32), sums)


def _window_totals(op: ops.Convolution, x: Tensor, window: tuple[int, ...]) -> Tensor:
    """The sum of each window over each group of channels."""
    batch, channels, *spatial = x.shape
    grouped = F.reshape(x, (batch, op.groups, channels // op.groups, *spatial))
    pool = ops.POOLS[op.axis_count](op.stride, op.dilation, op.before, op.after, "sum", window)
    return emit(pool, views.without_axes(_sum(grouped, 2), [2]))
