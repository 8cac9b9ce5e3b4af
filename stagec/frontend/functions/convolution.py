"""Convolutions over one to three axes, and their transposes, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import ShapeLike, as_int, as_sizes, one_of
from stagec.frontend.functions.casts import promoted_floats
from stagec.frontend.functions.images import (
    Ints,
    as_ints,
    as_positive_ints,
    batched,
    batched_like,
    check_range,
    for_each_axis,
)
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]

Padding: TypeAlias = Ints | Literal["same", "valid"]


@replayed
def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` over one axis, of `[batch, channels, length]` or `[channels, length]`."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


@replayed
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """The cross-correlation of NCHW images, or of one CHW image, with OIHW filters, as in PyTorch.

    `stride`, `padding` and `dilation` are each an int, or a pair for height and width. `padding`
    may also be "valid", for none, or "same". That pads for `ceil(size / stride)` outputs. If that
    takes an odd number of zeros, the extra one goes after the image.
    """
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


@replayed
def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` over three axes, of NCDHW volumes or of one CDHW volume."""
    return _convolve(3, x, weight, bias, stride, padding, dilation, groups)


@replayed
def conv_transpose1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`conv_transpose2d` over one axis, of `[batch, channels, length]` or `[channels, length]`."""
    return _transposed(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


@replayed
def conv_transpose2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transposed convolution of NCHW images, or of one CHW image, as in PyTorch.

    `weight` is `[in, out / groups, height, width]`. Each pixel adds a scaled copy of it to the
    output, and those copies lie `stride` apart. `padding` is cut off both ends of each axis, and
    `output_padding`, which is less than the stride or the dilation, is added to its far end. So an
    axis of `n` pixels and `k` taps gets the size
    `(n - 1) * stride + (k - 1) * dilation + 1 - 2 * padding + output_padding`.
    """
    return _transposed(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


@replayed
def conv_transpose3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """`conv_transpose2d` over three axes, of NCDHW volumes or of one CDHW volume."""
    return _transposed(3, x, weight, bias, stride, padding, output_padding, groups, dilation)


def _convolve(
    count: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
) -> Tensor:
    images, filters, *biases = promoted_floats(x, weight, *([] if bias is None else [bias]))
    _check_weight(filters, count, "out, in / groups")
    batch = batched(images, count)
    strides = as_positive_ints(stride, count, "stride")
    dilations = as_positive_ints(dilation, count, "dilation")
    before: Shape
    after: Shape
    if not isinstance(padding, str):
        before = after = as_ints(padding, count, "padding")
    elif one_of(padding, ("same", "valid"), "padding") == "valid":
        before = after = (0,) * count
    else:
        totals = list(map(_overhang, batch.shape[2:], filters.shape[2:], strides, dilations))
        before = tuple(dims.floor_divide(total, 2) for total in totals)
        after = tuple(map(dims.subtract, totals, before))
    op = ops.CONVOLUTIONS[count](strides, dilations, before, after, as_int(groups, "groups"))
    return batched_like(_with_bias(emit(op, batch, filters), biases), images)


def _overhang(extent: Size, window: Size, stride: int, dilation: int) -> Size:
    """How far `ceil(extent / stride)` windows reach past an axis of `extent`."""
    reach: Size = (dims.ceil_divide(extent, stride) - 1) * stride + (window - 1) * dilation + 1
    return dims.maximum(dims.subtract(reach, extent), 0)


def _transposed(
    count: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Ints,
    padding: Ints,
    output_padding: ShapeLike,
    groups: int,
    dilation: Ints,
) -> Tensor:
    images, filters, *biases = promoted_floats(x, weight, *([] if bias is None else [bias]))
    _check_weight(filters, count, "in, out / groups")
    batch = batched(images, count)
    strides = as_positive_ints(stride, count, "stride")
    dilations = as_positive_ints(dilation, count, "dilation")
    before = as_ints(padding, count, "padding")
    if min(before) < 0:
        raise InvalidValueError(f"padding cannot be negative: {padding!r}")
    extras = as_sizes(for_each_axis(output_padding, count, "output_padding"))
    for extra, limit in zip(extras, map(max, strides, dilations), strict=True):
        check_range(extra, 0, limit - 1, "with this stride and dilation, output_padding")
    after = tuple(map(dims.subtract, before, extras))
    kind = ops.TRANSPOSED_CONVOLUTIONS[count]
    op = kind(strides, dilations, before, after, as_int(groups, "groups"))
    return batched_like(_with_bias(emit(op, batch, filters), biases), images)


def _check_weight(weight: Tensor, count: int, channels: str) -> None:
    if weight.ndim != count + 2:
        raise ShapeError(f"the weight is [{channels}, {ops.AXIS_NAMES[count]}], not {weight.type}")


def _with_bias(y: Tensor, biases: Sequence[Tensor]) -> Tensor:
    """`y` plus the bias, if `biases` holds one."""
    for bias in biases:
        if bias.ndim != 1:
            raise ShapeError(f"the bias needs one number for each filter, not {bias.type}")
        y = y + views.reshaped(bias, (y.shape[1], *[1] * (y.ndim - 2)))
    return y
