"""Convolution and pooling, with PyTorch's arguments. Images are NCHW, or CHW for a single one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_int, as_pair, one_of
from stagec.frontend.functions.casts import convert, promoted_floats, to_tensor
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import constant, emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.ops import Conv2d, Pool2d

__all__ = ["avg_pool2d", "conv2d", "max_pool2d"]

Pair: TypeAlias = int | Sequence[int]


def _batched(x: Tensor) -> Tensor:
    if x.ndim not in (3, 4):
        raise ShapeError(f"images are [batch, channels, height, width], not {x.type}")
    return x if x.ndim == 4 else views.reshaped(x, (1, *x.shape))


def _batched_like(result: Tensor, x: Tensor) -> Tensor:
    return result if x.ndim == 4 else views.without_axes(result, [0])


def _positive_pair(value: Pair, role: str) -> tuple[int, int]:
    pair = as_pair(value, role)
    if min(pair) < 1:
        raise InvalidValueError(f"{role} must be positive, not {value!r}")
    return pair


def _overhang(extent: Size, count: Size, window: Size, stride: int, dilation: int) -> Size:
    """How far `count` windows reach past an axis of `extent`."""
    reach: Size = (count - 1) * stride + (window - 1) * dilation + 1
    return dims.maximum(dims.subtract(reach, extent), 0)


@replayed
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Pair = 1,
    padding: Pair | Literal["same", "valid"] = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The cross-correlation of NCHW images, or of one CHW image, with OIHW filters, as in PyTorch.

    `stride`, `padding` and `dilation` are each an int, or a pair for height and width. `padding`
    may also be "valid", for none, or "same". That pads for `ceil(size / stride)` outputs. If that
    takes an odd number of zeros, the extra one goes after the image.
    """
    images, filters, *biases = promoted_floats(x, weight, *([] if bias is None else [bias]))
    if filters.ndim != 4:
        raise ShapeError(f"the weight is [out, in / groups, height, width], not {filters.type}")
    batch = _batched(images)
    strides, dilations = _positive_pair(stride, "stride"), _positive_pair(dilation, "dilation")
    before: Shape
    after: Shape
    if not isinstance(padding, str):
        before = after = as_pair(padding, "padding")
    elif one_of(padding, ("same", "valid"), "padding") == "valid":
        before = after = (0, 0)
    else:
        extents = batch.shape[2:]
        counts = map(dims.ceil_divide, extents, strides)
        totals = list(map(_overhang, extents, counts, filters.shape[2:], strides, dilations))
        before = tuple(dims.floor_divide(total, 2) for total in totals)
        after = tuple(map(dims.subtract, totals, before))
    y = emit(Conv2d(strides, dilations, before, after, as_int(groups, "groups")), batch, filters)
    for offsets in biases:
        if offsets.ndim != 1:
            raise ShapeError(f"the bias needs one number for each filter, not {offsets.type}")
        y = y + views.reshaped(offsets, (filters.shape[0], 1, 1))
    return _batched_like(y, images)


def _pool_op(
    reducer: Literal["max", "sum"],
    extents: Shape,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Pair,
    dilation: Pair,
    ceil_mode: bool,
) -> Pool2d:
    window = _positive_pair(kernel_size, "kernel_size")
    strides = window if stride is None else _positive_pair(stride, "stride")
    before, dilations = as_pair(padding, "padding"), _positive_pair(dilation, "dilation")
    after: list[Size] = []
    for extent, size, step, gap, pad in zip(
        extents, window, strides, dilations, before, strict=True
    ):
        span = (size - 1) * gap + 1
        if not 0 <= pad <= span // 2:
            raise InvalidValueError(f"padding {padding} must lie between 0 and half the window")
        after.append(_padding_for_ceil_mode(extent, span, step, pad) if ceil_mode else pad)
    return Pool2d(strides, dilations, before, tuple(after), reducer, window)


def _padding_for_ceil_mode(extent: Size, span: int, stride: int, pad: int) -> int:
    """The padding after an axis that admits a last, partial window, if it begins in the image."""
    after = min(pad + stride - 1, span - 1)
    if not isinstance(extent, int):
        return after
    unreached = (pad + extent + after - span) % stride
    return max(after - unreached, pad)


def max_pool2d(
    x: TensorLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window of NCHW or CHW images, as in PyTorch.

    Sizes are ints or pairs, and `stride` defaults to `kernel_size`. With `ceil_mode`, a last window
    counts even if it reaches past the image.
    """
    images = to_tensor(x)
    batch = _batched(images)
    op = _pool_op("max", batch.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    return _batched_like(emit(op, batch), images)


def avg_pool2d(
    x: TensorLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of NCHW or CHW images, with the windows of `max_pool2d`.

    Padding counts as zeros, or not at all with `count_include_pad=False`. If `divisor_override` is
    given, each sum is divided by that.
    """
    (images,) = promoted_floats(x)
    batch = convert(_batched(images), images.dtype.widened)
    extents = batch.shape[2:]
    op = _pool_op("sum", extents, kernel_size, stride, padding, 1, ceil_mode)
    counting = op  # Pooling ones with this op counts the elements of each window.
    if count_include_pad:
        extents = tuple(extent + 2 * pad for extent, pad in zip(extents, op.before, strict=True))
        counting = op.replace(before=(0, 0), after=tuple(map(dims.subtract, op.after, op.before)))
    divisor: Tensor | int
    if divisor_override is not None:
        divisor = as_int(divisor_override, "divisor_override")
        if divisor == 0:
            raise InvalidValueError("divisor_override cannot be zero")
    elif counting.before == counting.after == (0, 0):
        divisor = op.window[0] * op.window[1]
    else:
        divisor = emit(counting, views.stretched(constant(1, batch.dtype), (1, 1, *extents)))
    return _batched_like(convert(emit(op, batch) / divisor, images.dtype), images)
