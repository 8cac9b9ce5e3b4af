"""Converters of linear quantization, and of products of quantized operands."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import (
    along_axis,
    converts,
    padded_with_none,
    per_channel,
)
from stagec.onnx.importer.converters.convolution import SlidingWindow, convolve
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of


def _broadcastable(node: OnnxNode, values: Tensor, x: Tensor) -> Tensor:
    """Scales or zero points, which are given for the tensor, along an axis, or for each block."""
    if values.size == 1:
        return F.reshape(values, ())
    axis = as_axis(node.get("axis", 1), x.ndim)
    if not node["block_size"]:
        return along_axis(values, axis, x)
    return views.narrowed(F.repeat(values, node["block_size"], axis=axis), axis, 0, x.shape[axis])


def _rounded(x: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    """Rounds and adds the zero point. The cast from a float saturates."""
    return F.astype(F.round(convert(x, x.dtype.widened)) + zero, dtype)


@converts("QuantizeLinear")
def quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    usual = DType.uint8 if zero is None else zero.dtype
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else usual
    precision = dtype_of(node["precision"]) if node["precision"] else scale.dtype
    ratio = convert(x, precision) / convert(_broadcastable(node, scale, x), precision)
    return _rounded(ratio, 0 if zero is None else _broadcastable(node, zero, x), dtype)


def _centered(x: Tensor, zero: Tensor | None) -> Tensor:
    wide = convert(x, DType.int32)
    return wide if zero is None else wide - convert(zero, DType.int32)


@converts("DequantizeLinear")
def dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    centered = _centered(x, None if zero is None else _broadcastable(node, zero, x))
    return convert(centered * convert(_broadcastable(node, scale, x), dtype.widened), dtype)


def _per_column(values: Tensor | None) -> Any:
    """Scales or zero points, which are given for a whole matrix or for each of its columns."""
    return F.reshape(values, ()) if values is not None and values.size == 1 else values


def _per_row(values: Tensor | None) -> Any:
    values = _per_column(values)
    return F.expand_dims(values, 1) if values is not None and values.ndim == 1 else values


@converts("MatMulInteger")
def matmul_integer(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centered(a, _per_row(a_zero)) @ _centered(b, _per_column(b_zero))


@converts("QLinearMatMul")
def qlinear_matmul(node: OnnxNode, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _per_row(a_scale) * _per_column(b_scale) / _per_row(scale)
    product = matmul_integer(node, a, b, a_zero, b_zero) * convert(factor, DType.float64)
    return _rounded(product, _per_row(zero), zero.dtype)


@converts("ConvInteger")
def conv_integer(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    zeros = None if w_zero is None else along_axis(w_zero, 0, w)
    sliding = SlidingWindow.of(node, x, w.shape[2:])
    return convolve(_centered(x, x_zero), _centered(w, zeros), sliding, node["group"])


@converts("QLinearConv")
def qlinear_conv(node: OnnxNode, *inputs: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = padded_with_none(inputs, 9)
    sums = conv_integer(node, x, w, x_zero, w_zero)
    sums = sums if bias is None else sums + per_channel(bias, x)
    factor = x_scale * per_channel(w_scale, x) / scale
    return _rounded(sums * convert(factor, DType.float64), zero, zero.dtype)
