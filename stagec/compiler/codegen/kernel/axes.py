"""Stretches of one axis, and several axes that one loop covers as if they were one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import Index, unflatten_index


class Span(NamedTuple):
    """The indices from `start` to `stop` along an axis of `extent`.

    When it is swept with vectors, `start` is a multiple of their width. So is `stop`, unless it is
    the end of the axis or the span `ends_anywhere`.
    """

    extent: Size
    start: Size
    stop: Size
    ends_anywhere: bool = False

    @staticmethod
    def whole(extent: Size) -> Span:
        return Span(extent, 0, extent)

    @property
    def length(self) -> Size:
        return dims.subtract(self.stop, self.start)


def count_of(shape: Shape, axes: Sequence[int]) -> Size:
    """The elements that `axes` span."""
    return dims.product(shape[axis] for axis in axes)


def with_axes(index: Index, shape: Shape, axes: Sequence[int], position: Size) -> Index:
    """`index` with the entries of `axes` set from a row-major `position` among those axes."""
    sizes = tuple(shape[axis] for axis in axes)
    entries = dict(zip(axes, unflatten_index(position, sizes), strict=True))
    return tuple(entries.get(axis, entry) for axis, entry in enumerate(index))


def index_along(shape: Shape, axes: Sequence[int], position: Size) -> Index:
    """`with_axes`, where the entries of the other axes are 0."""
    return with_axes((0,) * len(shape), shape, axes, position)
