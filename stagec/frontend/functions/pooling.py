"""Pooling over one to three axes, with PyTorch's arguments."""

from __future__ import annotations

import math
from typing import Literal

from stagec.errors import InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_int
from stagec.frontend.functions.casts import convert, promoted_floats, to_tensor
from stagec.frontend.functions.images import Ints, as_ints, as_positive_ints, batched, batched_like
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import constant, emit
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size

__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]


def max_pool1d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` over one axis, of `[batch, channels, length]` or `[channels, length]`."""
    return _max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window of NCHW or CHW images, as in PyTorch.

    Sizes are ints or pairs, and `stride` defaults to `kernel_size`. With `ceil_mode`, a last window
    counts even if it reaches past the image.
    """
    return _max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` over three axes, of NCDHW volumes or of one CDHW volume."""
    return _max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` over one axis, of `[batch, channels, length]` or `[channels, length]`."""
    window = kernel_size, stride, padding, ceil_mode
    return _avg_pool(1, x, *window, count_include_pad, None)


def avg_pool2d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of NCHW or CHW images, with the windows of `max_pool2d`.

    Padding counts as zeros, or not at all with `count_include_pad=False`. If `divisor_override` is
    given, each sum is divided by that.
    """
    window = kernel_size, stride, padding, ceil_mode
    return _avg_pool(2, x, *window, count_include_pad, divisor_override)


def avg_pool3d(
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` over three axes, of NCDHW volumes or of one CDHW volume."""
    window = kernel_size, stride, padding, ceil_mode
    return _avg_pool(3, x, *window, count_include_pad, divisor_override)


def _max_pool(
    count: int,
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> Tensor:
    images = to_tensor(x)
    batch = batched(images, count)
    op = _pool_op("max", batch.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    return batched_like(emit(op, batch), images)


def _avg_pool(
    count: int,
    x: TensorLike,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    (images,) = promoted_floats(x)
    batch = convert(batched(images, count), images.dtype.widened)
    extents, nothing = batch.shape[2:], (0,) * count
    op = _pool_op("sum", extents, kernel_size, stride, padding, 1, ceil_mode)
    counting = op  # Pooling ones with this op counts the elements of each window.
    if count_include_pad:
        extents = tuple(extent + 2 * pad for extent, pad in zip(extents, op.before, strict=True))
        counting = op.replace(before=nothing, after=tuple(map(dims.subtract, op.after, op.before)))
    divisor: Tensor | int
    if divisor_override is not None:
        divisor = as_int(divisor_override, "divisor_override")
        if divisor == 0:
            raise InvalidValueError("divisor_override cannot be zero")
    elif counting.before == counting.after == nothing:
        divisor = math.prod(op.window)
    else:
        divisor = emit(counting, views.stretched(constant(1, batch.dtype), (1, 1, *extents)))
    return batched_like(convert(emit(op, batch) / divisor, images.dtype), images)


def _pool_op(
    reducer: Literal["max", "sum"],
    extents: Shape,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> ops.Pool:
    count = len(extents)
    window = as_positive_ints(kernel_size, count, "kernel_size")
    strides = window if stride is None else as_positive_ints(stride, count, "stride")
    before = as_ints(padding, count, "padding")
    dilations = as_positive_ints(dilation, count, "dilation")
    after: list[Size] = []
    for extent, size, step, gap, pad in zip(
        extents, window, strides, dilations, before, strict=True
    ):
        span = (size - 1) * gap + 1
        if not 0 <= pad <= span // 2:
            raise InvalidValueError(f"padding {padding} must lie between 0 and half the window")
        after.append(_padding_for_ceil_mode(extent, span, step, pad) if ceil_mode else pad)
    return ops.POOLS[count](strides, dilations, before, tuple(after), reducer, window)


def _padding_for_ceil_mode(extent: Size, span: int, stride: int, pad: int) -> int:
    """The padding after an axis that admits a last, partial window, if it begins in the image."""
    after = min(pad + stride - 1, span - 1)
    if not isinstance(extent, int):
        return after
    unreached = (pad + extent + after - span) % stride
    return max(after - unreached, pad)
