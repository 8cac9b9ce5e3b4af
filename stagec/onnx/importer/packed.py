"""Sequences whose length only the run knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import read_size
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.onnx.importer.questions import demand_at_least, demand_none

#: For each axis, the size that several tensors share, or None if they may differ in it.
Outline: TypeAlias = "tuple[Size | None, ...]"


def outline_of(shape: Shape) -> Outline:
    """A late size is left out, since it may differ from one turn of a loop to the next."""
    return tuple([None if dims.is_late(size) else size for size in shape])


def common_outline(first: Outline, second: Outline) -> Outline:
    return tuple([a if a == b else None for a, b in zip(first, second, strict=True)])


@dataclass(frozen=True, eq=False)
class Packed:
    """A sequence of tensors of one rank, as two tensors that branches and loops can carry."""

    #: The elements of all the tensors. Those of an erased one stay.
    elements: Tensor
    #: A row for each tensor: where it starts in `elements`, and then its shape.
    table: Tensor
    outline: Outline

    @staticmethod
    def of(tensors: Sequence[Tensor], dtype: DType, outline: Outline) -> Packed:
        table = F.zeros((0, 1 + len(outline)), dtype=DType.int64)
        return reduce(Packed.inserted, tensors, Packed(F.zeros((0,), dtype=dtype), table, outline))

    @staticmethod
    def of_rows(x: Tensor) -> Packed:
        """The slices of `x` along its first axis."""
        count, *shape = x.shape
        starts = views.positions(count, 1) * F.asarray(dims.product(shape))
        sizes = [F.broadcast_to(F.asarray(size), starts.shape) for size in shape]
        return Packed(
            views.flattened(x), F.concat([starts, *sizes], axis=1), outline_of(x.shape[1:])
        )

    @property
    def length(self) -> Size:
        return self.table.shape[0]

    def at(self, position: Tensor) -> Tensor:
        row = F.take(self.table, F.reshape(position, ()), axis=0)
        shape = self._shape_in(row)
        part = views.narrowed(self.elements, 0, read_size(row[0]), dims.product(shape))
        return views.reshaped(part, shape)

    def _shape_in(self, row: Tensor) -> Shape:
        axes = enumerate(self.outline, 1)
        return tuple([read_size(row[column]) if size is None else size for column, size in axes])

    def inserted(self, x: Tensor, position: Tensor | None = None) -> Packed:
        if x.ndim != len(self.outline):
            raise ShapeError(f"{x.type} cannot join a sequence of rank {len(self.outline)}")
        row = F.stack([F.asarray(size) for size in (self.elements.size, *x.shape)])[None]
        parts = [self.table, row]
        if position is not None:
            at = self._place(position)
            parts = [self._rows(0, at), row, self._rows(at, self.length)]
        elements = F.concat([self.elements, views.flattened(x)])
        return Packed(elements, F.concat(parts), common_outline(self.outline, outline_of(x.shape)))

    def erased(self, position: Tensor | None = None) -> Packed:
        demand_at_least(self.length, 1, "an empty sequence has nothing to erase")
        at = dims.maximum(self.length - 1, 0) if position is None else self._place(position)
        demand_at_least(self.length, at + 1, "a position lies beyond its sequence")
        return replace(self, table=F.concat([self._rows(0, at), self._rows(at + 1, self.length)]))

    def _place(self, position: Tensor) -> Size:
        at = F.astype(F.reshape(position, ()), DType.int64)
        from_front = F.where(at < 0, at + F.asarray(self.length), at)
        return read_size(from_front, "a position lies before its sequence")

    def _rows(self, start: Size, stop: Size) -> Tensor:
        return views.narrowed(self.table, 0, start, dims.maximum(stop - start, 0))

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        """All the tensors, joined along one of their axes or along a new one."""
        demand_at_least(self.length, 1, "an empty sequence has nothing to join")
        axis = as_axis(axis, len(self.outline) + is_new_axis)
        starts, shapes, shape = self.table[:, 0], self.table[:, 1:], self._shape_in(self.table[0])
        is_ragged = not is_new_axis and self.outline[axis] is None
        may_differ = F.arange(len(shape)) == (axis if is_ragged else -1)
        first = views.narrowed(shapes, 0, 0, 1)
        demand_none((shapes != first) & ~may_differ, "the tensors of a sequence differ in shape")
        outer = dims.product(shape[:axis])
        if is_ragged:
            widths = shapes[:, axis] * F.asarray(dims.product(shape[axis + 1 :]))
            owners = F.repeat(views.positions(self.length), widths)
            firsts = starts - (F.cumulative_sum(widths) - widths)
            places = firsts[owners] + views.positions(owners.size)
            places = places + views.positions(outer, 1) * widths[owners]
            whole = replace_axis(shape, axis, read_size(F.sum(shapes[:, axis])))
        else:
            width = dims.product(shape[axis:])
            places = views.positions(outer, 2) * F.asarray(width) + starts[:, None]
            places = places + views.positions(width)
            middle = (
                (self.length, *shape[axis:][:1]) if is_new_axis else (self.length * shape[axis],)
            )
            whole = (*shape[:axis], *middle, *shape[axis + 1 :])
        return views.reshaped(F.take(self.elements, places, axis=0), whole)
