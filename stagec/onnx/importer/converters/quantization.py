"""Converters of linear quantization, and of products of quantized operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from stagec import functional as F
from stagec.compiler.passes.images import follows_convolution
from stagec.errors import InvalidTypeError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.block_formats import CODED_GROUP_SIZES
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import (
    along_axis,
    converts,
    padded_with_none,
    per_channel,
)
from stagec.onnx.importer.converters.convolution import SlidingWindow, convolve_by_matmul
from stagec.onnx.importer.converters.dequantized import dequantized, quantized
from stagec.onnx.importer.converters.integer_products import integer_conv, integer_matmul
from stagec.onnx.importer.converters.narrow_numbers import decoded_rows, saturated, to_narrow_float
from stagec.onnx.importer.folding import traced_value
from stagec.onnx.importer.narrow_types import narrow_type_of
from stagec.onnx.importer.node import OnnxNode, state_of
from stagec.onnx.importer.quantized import Codes, Quantized, rounded_to
from stagec.onnx.importer.schemas import dtype_of

#: The range of a tensor is first found for rows of at least this many elements.
_SHORTEST_ROW = 128

_Shaping: TypeAlias = Callable[[Tensor], Tensor]


def zero_point(node: OnnxNode, zero: Tensor | None, shaped: _Shaping = lambda x: x) -> Tensor | int:
    """A zero point as `Codes` holds it. If it is several numbers, `shaped` gives them a shape."""
    if zero is None:
        return 0
    state, value = state_of(node), traced_value(zero)
    stored = state.stored_elements(value)
    numbers = node.known(zero) if stored is None else stored
    if numbers is not None and numbers.size and numbers.min() == numbers.max():
        if isinstance(value.op, ops.Weight):
            state.folded_weights[value.op.weight_name] = int(numbers.min())
        return int(numbers.min())
    return convert(F.reshape(zero, ()) if zero.size == 1 else shaped(zero), DType.int32)


def codes_of(
    node: OnnxNode, values: Tensor, zero: Tensor | None, shaped: _Shaping = lambda x: x
) -> Codes:
    if zero is not None and zero.dtype is not values.dtype:
        raise InvalidTypeError(f"codes of {values.dtype} cannot have a zero point of {zero.dtype}")
    return Codes(values, zero_point(node, zero, shaped))


def _broadcastable(node: OnnxNode, x: Tensor, values: Tensor) -> Tensor:
    """Scales or zero points, which are given for the tensor, along an axis, or for each block."""
    if values.size == 1:
        return F.reshape(values, ())
    axis = as_axis(node.get("axis", 1), x.ndim)
    if not node["block_size"]:
        return along_axis(values, axis, x)
    return views.narrowed(F.repeat(values, node["block_size"], axis=axis), axis, 0, x.shape[axis])


@converts("QuantizeLinear")
def quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    precision = dtype_of(node["precision"]) if node["precision"] else scale.dtype
    shaped, narrow = partial(_broadcastable, node, x), narrow_type_of(node.proto)
    x, step = convert(x, precision), convert(shaped(scale), precision)
    if narrow and narrow.held_as.is_float:
        return to_narrow_float(x / step, narrow, bool(node.get("saturate", 1)))
    offset = zero_point(node, zero, shaped)
    if narrow:
        return saturated(quantized(node, x, step, offset, narrow.held_as), narrow)
    usual = DType.uint8 if zero is None else zero.dtype
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else usual
    return quantized(node, x, step, offset, dtype)


@converts("DequantizeLinear")
def dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    if dtype.widened is DType.float32 and _is_matrix_in_blocks(node, x, scale):
        return convert(_decoded(node, x, scale, zero), dtype)
    shaped = partial(_broadcastable, node, x)
    codes = Codes(x) if x.dtype.is_float else codes_of(node, x, zero, shaped)
    step = convert(shaped(scale), dtype.widened)
    return convert(dequantized(node, Quantized(codes, step)), dtype)


def _is_matrix_in_blocks(node: OnnxNode, x: Tensor, scale: Tensor) -> bool:
    """Whether `x` is a weight whose blocks suit the kernels of block formats."""
    size = node["block_size"]
    is_matrix = isinstance(traced_value(x).op, ops.Weight) and x.ndim == scale.ndim == 2
    return is_matrix and x.dtype in ops.BYTES and bool(size) and size % CODED_GROUP_SIZES[0] == 0


def _decoded(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    narrow, is_by_rows = narrow_type_of(node.proto), as_axis(node["axis"], 2) == 1

    def turned(matrix: Tensor) -> Tensor:
        return matrix if is_by_rows else matrix.T

    bits, offset = narrow.bits if narrow else 8, codes_of(node, x, zero, turned).zero
    return turned(decoded_rows(turned(x), bits, node["block_size"], turned(scale), offset))


def _range_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of `x` and 0. One kernel finds both for each row, in cache."""
    x = F.reshape(x, (1,)) if not x.ndim else x
    if x.ndim > 2 and follows_convolution(traced_value(x)):
        x = F.moveaxis(x, 1, -1)  # Rows must lie as the memory does.
    lengths = [dims.bounds(dims.product(x.shape[axis:]))[1] for axis in range(x.ndim)]
    first = max((axis for axis, n in enumerate(lengths) if n >= _SHORTEST_ROW), default=0)
    axes = tuple(range(first, x.ndim))
    low, high = (emit(ops.Reduce(reducer, axes), x) for reducer in ("min", "max"))
    reaches = emit(ops.Stored(), F.where(F.arange(2) == 0, -low, high))
    if x.ndim > 1:
        reaches = emit(ops.Reduce("max", tuple(range(x.ndim - 1))), reaches)
    below, above = F.unstack(F.maximum(F.reshape(reaches, (2,)), 0))
    return -below, above


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = _range_of(x)
    scale = F.where(high == low, 1, (high - low) / DType.uint8.highest)
    zero = rounded_to(DType.uint8, -low / scale, 0)
    return rounded_to(DType.uint8, x / scale, zero), scale, zero


def _check_factors(*factors: Tensor) -> None:
    for x in factors:
        if x.dtype not in ops.BYTES:
            raise InvalidTypeError(f"it multiplies 8-bit integers, not {x.dtype}")
        if not x.ndim:
            raise ShapeError("it multiplies no scalars")


def per_column(values: Tensor) -> Tensor:
    """Scales or zero points, which are given for a whole matrix or for each of its columns."""
    return F.reshape(values, ()) if values.size == 1 else values


def _per_row(values: Tensor) -> Tensor:
    values = per_column(values)
    return F.expand_dims(values, 1) if values.ndim == 1 else values


@converts("MatMulInteger")
def matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    _check_factors(a, b)
    return integer_matmul(node, codes_of(node, a, a_zero, _per_row), codes_of(node, b, b_zero))


def requantized(node: OnnxNode, sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    """The codes of `sums * factor`. That product is a float32, as it is in ONNX Runtime."""
    scaled = convert(sums, DType.float32) * convert(factor, DType.float32)
    return rounded_to(zero.dtype, scaled, zero_point(node, zero, _per_row))


@converts("QLinearMatMul")
def qlinear_matmul(node: OnnxNode, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _per_row(a_scale) * per_column(b_scale) / _per_row(scale)
    return requantized(node, matmul_integer(node, a, b, a_zero, b_zero), factor, zero)


@converts("ConvInteger")
def conv_integer(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    if x_zero is not None and x_zero.size != 1:
        raise ShapeError(f"its input needs a single zero point, not {x_zero.type}")
    _check_factors(x, w)
    images = codes_of(node, x, x_zero)
    sliding = SlidingWindow.of(node, x, w.shape[2:])
    filters = codes_of(node, sliding.fitted(w), w_zero, lambda zero: along_axis(zero, 0, w))
    if op := sliding.convolution(node["group"]):
        return integer_conv(node, op, images, filters)
    return convolve_by_matmul(images.centered(), filters.centered(), sliding, node["group"])


@converts("QLinearConv")
def qlinear_conv(node: OnnxNode, *inputs: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = padded_with_none(inputs, 9)
    sums = conv_integer(node, x, w, x_zero, w_zero)
    sums = sums if bias is None else sums + per_channel(bias, x)
    return requantized(node, sums, per_channel(x_scale * w_scale / scale, x), zero)
