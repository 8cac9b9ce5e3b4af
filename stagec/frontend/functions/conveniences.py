"""Rearrangements that the standard lacks, and that models written elsewhere use."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from stagec.errors import AxisError, InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import Axes, as_axes, as_axis, as_int, as_sizes, as_tuple
from stagec.frontend.functions.promotion import TensorLike, to_tensor
from stagec.frontend.functions.subscripting.items import get_item
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.recordings import replayed_view
from stagec.ir import dims
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Permute
from stagec.ir.rules import Rules
from stagec.ir.types import SizeLike


@replayed_view
def swapaxes(x: TensorLike, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    tensor = to_tensor(x)
    first, second = as_axis(axis1, tensor.ndim), as_axis(axis2, tensor.ndim)
    order = list(range(tensor.ndim))
    order[first], order[second] = second, first
    return views.view(tensor, Permute(tuple(order)))


@replayed_view
def transpose(x: TensorLike, /, axes: Axes | None = None, *more: int) -> Tensor:
    """`x` with its axes in the given order, or reversed. Two separate axes are exchanged.

    For a matrix, NumPy reads `0, 1` as an order and PyTorch as an exchange, so that is refused.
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
    return views.view(tensor, Permute(tuple(order)))


def flatten(x: TensorLike, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """A copy of `x` with the axes from `start_axis` to `end_axis`, both included, merged."""
    tensor = to_tensor(x)
    shape = tensor.shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(end_axis, len(shape)) + 1
    if start >= stop:
        raise AxisError(f"start_axis {start_axis} lies after end_axis {end_axis}")
    return views.reshaped(tensor, (*shape[:start], dims.product(shape[start:stop]), *shape[stop:]))


def split(
    x: TensorLike, /, indices_or_sections: int | Sequence[SizeLike], axis: int = 0
) -> list[Tensor]:
    """`x` cut along an axis into a number of equal parts, or at the given positions."""
    tensor = to_tensor(x)
    axis = as_axis(axis, tensor.ndim)
    if not isinstance(indices_or_sections, Sequence) and not getattr(
        indices_or_sections, "ndim", 0
    ):
        return _equal_parts(tensor, as_int(indices_or_sections, "the number of parts"), axis)
    edges = itertools.pairwise([None, *as_sizes(indices_or_sections), None])
    return [get_item(tensor, (*[slice(None)] * axis, slice(*ends))) for ends in edges]


def _equal_parts(x: Tensor, count: int, axis: int) -> list[Tensor]:
    if count < 1:
        raise InvalidValueError(f"the number of parts must be at least 1, not {count}")
    length = dims.floor_divide(x.shape[axis], count)
    total = dims.multiply(length, count)
    Rules().equal(x.shape[axis], total, f"axis {axis} does not split into {count} equal parts")
    checked = views.view(x, views.reshaping(replace_axis(x.shape, axis, total)))
    starts = (dims.multiply(length, i) for i in range(count))
    return [views.view(checked, views.narrowing(checked.shape, axis, at, length)) for at in starts]
