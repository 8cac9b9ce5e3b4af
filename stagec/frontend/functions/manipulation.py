"""Functions that rearrange, join and split elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from stagec.errors import AxisError, InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_entries,
    as_int,
    as_sizes,
    as_tuple,
)
from stagec.frontend.functions.casts import promoted, to_tensor
from stagec.frontend.functions.elementwise import maximum
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.subscripts import get_item
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.eager import sized_by
from stagec.frontend.tracing.emit import (
    emit,
    resolve_size,
)
from stagec.frontend.tracing.recordings import replayed, replayed_view
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Broadcast, Gather, Permute, Reshape, Slice
from stagec.ir.rules import Rules
from stagec.ir.types import SizeLike, format_shape

__all__ = [
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flatten",
    "flip",
    "moveaxis",
    "permute_dims",
    "reshape",
    "roll",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "transpose",
    "unstack",
]


@replayed_view
def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. One size may be -1, for whatever remains.

    The shape, or any size in it, may be an integer tensor.

    As in NumPy, it is a view unless the axes that it merges are apart in the base, as after a
    transpose. `copy=True` always copies, and `copy=False` raises rather than copy.
    """
    tensor = to_tensor(x)
    sizes = as_sizes(_completed(as_entries(shape), tensor.size))
    if -1 in sizes:
        axis = sizes.index(-1)
        others = replace_axis(sizes, axis)
        if any(isinstance(size, int) and size < 1 for size in others):
            raise ShapeError(f"the -1 in {format_shape(sizes)} needs positive sizes beside it")
        sizes = replace_axis(sizes, axis, dims.floor_divide(tensor.size, dims.product(others)))
    if copy:
        return views.reshaped(tensor, sizes)
    result = views.view(tensor, views.reshaping(sizes))
    if copy is False and result._view is None and tensor.shape:
        raise InvalidValueError(
            f"this view of shape {format_shape(tensor.shape)} cannot become "
            f"{format_shape(sizes)} without a copy; leave out copy=False"
        )
    return sized_by(shape, result, tensor.shape)


def _completed(shape: Sequence[Any], total: Size) -> Sequence[Any]:
    """`shape`, in which a traced entry that is -1 in a run becomes what remains of `total`."""
    traced = [
        i for i, size in enumerate(shape) if isinstance(size, Tensor) and not size._is_concrete
    ]
    if not traced or any(shape[i].ndim or not shape[i].dtype.is_integer for i in traced):
        return shape
    others = as_sizes([size for i, size in enumerate(shape) if i not in traced])
    if -1 in others:
        return shape
    given = [shape[i].astype(DType.int64) for i in traced]
    product = math.prod([abs(size) for size in given], start=dims.product(others))
    is_only_one = sum([(size < 0).astype(DType.int64) for size in given]) == 1
    remainder = where(is_only_one & (product > 0), total // maximum(product, 1), -1)
    completed = {i: where(x == -1, remainder, x) for i, x in zip(traced, given, strict=True)}
    return [completed.get(i, size) for i, size in enumerate(shape)]


def flatten(x: TensorLike, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """A copy of `x` with the axes from `start_axis` to `end_axis`, both included, merged."""
    tensor = to_tensor(x)
    shape = tensor.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(end_axis, len(shape)) + 1
    if start >= stop:
        raise AxisError(f"start_axis {start_axis} lies after end_axis {end_axis}")
    return views.reshaped(tensor, (*shape[:start], dims.product(shape[start:stop]), *shape[stop:]))


@replayed_view
def expand_dims(x: TensorLike, /, axis: Axes = 0) -> Tensor:
    """A view of `x` with an axis of size 1 at each given position of the result."""
    tensor = to_tensor(x)
    shape = list(tensor.shape)
    for position in sorted(as_axes(as_tuple(axis), tensor.ndim + len(as_tuple(axis)))):
        shape.insert(position, 1)
    return views.view(tensor, views.reshaping(tuple(shape)))


@replayed_view
def squeeze(x: TensorLike, /, axis: Axes | None = None) -> Tensor:
    """A view of `x` without the given axes of size 1; by default, all of a fixed size 1."""
    tensor = to_tensor(x)
    axes = [a for a in as_axes(axis, tensor.ndim) if axis is not None or tensor.shape[a] == 1]
    for position in axes:
        if isinstance(tensor.shape[position], int) and tensor.shape[position] != 1:
            raise ShapeError(f"axis {position} of {tensor.type} does not have size 1")
    kept = tuple([size for axis, size in enumerate(tensor.shape) if axis not in axes])
    return views.view(tensor, Reshape(kept))


@replayed_view
def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """The view whose axis `i` is axis `axes[i]` of `x`."""
    tensor = to_tensor(x)
    return views.view(tensor, Permute(as_axes(as_tuple(axes), tensor.ndim)))


@replayed_view
def swapaxes(x: TensorLike, /, axis1: int, axis2: int) -> Tensor:
    """A view of `x` with two axes exchanged."""
    tensor = to_tensor(x)
    first, second = as_axis(axis1, tensor.ndim), as_axis(axis2, tensor.ndim)
    order = list(range(tensor.ndim))
    order[first], order[second] = second, first
    return views.view(tensor, Permute(tuple(order)))


@replayed_view
def transpose(x: TensorLike, /, axes: Axes | None = None, *more: int) -> Tensor:
    """A view of `x` with its axes in the given order, or reversed, as in NumPy.

    `transpose(x, a, b)` exchanges two axes, as in PyTorch. For a matrix, NumPy reads `0, 1` as an
    order and PyTorch as an exchange, so that raises `AxisError`.
    """
    tensor = to_tensor(x)
    if axes is None and not more:
        return tensor.T
    given = (axes, *more) if more else as_tuple(axes)
    if len(more) == 1 and tensor.ndim != 2:
        return swapaxes(tensor, as_int(axes, "an axis"), more[0])
    order = as_axes([as_int(axis, "an axis") for axis in given], tensor.ndim)
    if more and order == (0, 1):
        raise AxisError(
            f"transpose{given} keeps a matrix as it is in NumPy, and flips it in PyTorch; "
            "write x.T to flip it, or give the order as one tuple"
        )
    return views.view(tensor, Permute(order))


def moveaxis(x: TensorLike, source: Axes, destination: Axes, /) -> Tensor:
    """A view of `x` with each source axis at its destination."""
    tensor = to_tensor(x)
    sources, destinations = (as_axes(as_tuple(axes), tensor.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise InvalidValueError(f"source {source} and destination {destination} differ in length")
    return views.view(tensor, views.moving(tensor.ndim, sources, destinations))


@replayed_view
def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """A view of `x` stretched to `shape`, which is read-only if any axis stretches.

    Only a fixed size of 1 stretches, and not a dim that is 1 at the call.
    """
    tensor = to_tensor(x)
    return sized_by(shape, views.view(tensor, Broadcast(as_sizes(shape))), tensor.shape)


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    """Each operand, stretched as by `broadcast_to` to the shape that all broadcast to."""
    tensors = [to_tensor(array) for array in arrays]
    shape = Rules().broadcast((), *(tensor.shape for tensor in tensors))
    return [views.view(tensor, Broadcast(shape)) for tensor in tensors]


def _parts(arrays: Iterable[TensorLike]) -> list[Tensor]:
    if not isinstance(arrays, Iterable):
        raise InvalidTypeError(f"a sequence of tensors is needed, not {arrays!r}")
    parts = promoted(*arrays)
    if not parts:
        raise InvalidValueError("at least one tensor is needed")
    return parts


@replayed
def concat(arrays: Iterable[TensorLike], /, axis: int | None = 0) -> Tensor:
    """The operands joined along an axis that they have, or flattened first for None."""
    parts = _parts(arrays)
    if axis is None:
        return views.joined([views.flattened(part) for part in parts], 0)
    return views.joined(parts, as_axis(axis, parts[0].ndim))


@replayed
def stack(arrays: Iterable[TensorLike], /, axis: int = 0) -> Tensor:
    """The operands joined along a new axis."""
    parts = _parts(arrays)
    at = as_axis(axis, parts[0].ndim + 1)
    return views.joined([views.reshaped(x, (*x.shape[:at], 1, *x.shape[at:])) for x in parts], at)


def unstack(x: TensorLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis of fixed size, as views."""
    tensor = views.view(to_tensor(x))
    axis = as_axis(axis, tensor.ndim)
    cuts = (views.narrowing(tensor.shape, axis, i, 1) for i in range(int(tensor.shape[axis])))
    dropping = Reshape(replace_axis(tensor.shape, axis))
    pick = views.view_by if dropping.shape else views.element
    return tuple(pick(tensor, views.steps_of(tensor.shape, [cut, dropping])) for cut in cuts)


def split(
    x: TensorLike, /, indices_or_sections: int | Sequence[SizeLike], axis: int = 0
) -> list[Tensor]:
    """Views of `x`, cut along `axis` into a number of equal parts, or at the given positions."""
    tensor = to_tensor(x)
    axis = as_axis(axis, tensor.ndim)
    is_vector = getattr(indices_or_sections, "ndim", 0) > 0
    if not is_vector and not isinstance(indices_or_sections, Sequence):
        return _equal_parts(tensor, as_int(indices_or_sections, "the number of parts"), axis)
    edges = itertools.pairwise([None, *map(_as_edge, as_entries(indices_or_sections)), None])
    earlier_axes = (slice(None),) * axis
    return [get_item(tensor, (*earlier_axes, slice(start, stop))) for start, stop in edges]


def _as_edge(position: object) -> Size | Tensor:
    return position if isinstance(position, Tensor) else resolve_size(position)


def _equal_parts(x: Tensor, count: int, axis: int) -> list[Tensor]:
    if count < 1:
        raise InvalidValueError(f"the number of parts must be at least 1, not {count}")
    length = dims.floor_divide(x.shape[axis], count)
    total = dims.multiply(length, count)
    Rules().equal(x.shape[axis], total, f"axis {axis} does not split into {count} equal parts")
    checked = views.view(x, views.reshaping(replace_axis(x.shape, axis, total)))
    starts = (dims.multiply(length, i) for i in range(count))
    return [views.view(checked, views.narrowing(checked.shape, axis, at, length)) for at in starts]


def flip(x: TensorLike, /, axis: Axes | None = None) -> Tensor:
    """A view of `x` in reverse order along the given axes; by default, all."""
    tensor = to_tensor(x)
    axes = [a for a in as_axes(axis, tensor.ndim) if tensor.shape[a] not in (0, 1)]
    starts = tuple(size - 1 if a in axes else 0 for a, size in enumerate(tensor.shape))
    steps = tuple(-1 if a in axes else 1 for a in range(tensor.ndim))
    return views.view(tensor, Slice(starts, tensor.shape, steps))


def roll(x: TensorLike, /, shift: ShapeLike | Tensor, axis: Axes | None = None) -> Tensor:
    """`x` moved along each axis, with what leaves one end coming in at the other.

    Without `axis`, it is rolled as if it were flat. A shift may be an int, a dim or a traced
    scalar.
    """
    tensor = views.unchanged(to_tensor(x))
    if axis is None:
        return views.reshaped(roll(views.flattened(tensor), shift, 0), tensor.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise InvalidValueError(f"shift {shift} and axis {axis} differ in length")
    for amount, position in zip(shifts, axes, strict=True):
        tensor = _roll_axis(tensor, amount, as_axis(position, tensor.ndim))
    return tensor


def _roll_axis(x: Tensor, shift: object, axis: int) -> Tensor:
    size = x.shape[axis]
    period = dims.maximum(size, 1)
    if isinstance(shift, Tensor) and not shift._is_concrete:
        return emit(Gather(axis), x, (views.positions(size) - shift) % period)
    tail = dims.modulo(resolve_size(shift), period)
    if tail == 0:
        return x
    head = dims.subtract(size, tail)
    wrapped, moved = views.narrowed(x, axis, head, tail), views.narrowed(x, axis, 0, head)
    return views.joined([wrapped, moved], axis)
