"""The loops around a sort: over its rows, from elements to entries, and back to results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, count_of, exceeds, index_along
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly
from stagec.compiler.codegen.cpu.sorting import values
from stagec.compiler.codegen.cpu.sorting.entries import Layout, key_of, selected
from stagec.compiler.codegen.math import conversions
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index
from stagec.ir.ops.sorting import EntryForm

#: What sorting one chunk costs for each element, in the units of `cost_of`.
_CHUNK_COST: dict[EntryForm, int] = {"values": 48, "packed": 96, "pairs": 256}
#: The merges of a longer row cost about this many times as much again.
_MERGING_FACTOR = 3


class Stretch(NamedTuple):
    """The elements of one row along `span`, which are never more than `longest`."""

    dtype: DType
    span: Span
    longest: Size
    descending: bool
    read: Callable[[Lanes], Val]

    def keys(self, lanes: Lanes) -> Val:
        return key_of(self.read(lanes), self.descending).spread(lanes.width)


def sorting_cost(layout: Layout, count: Size, runs: Size | None = None) -> Size:
    """What ordering `count` entries costs, from so many sorted `runs`, or else from none."""
    merges = exceeds(count, layout.chunk) if runs is None else exceeds(runs, 1)
    return count * _CHUNK_COST[layout.form] * (1 + merges * _MERGING_FACTOR)


@contextmanager
def each_part(
    kernel: Kernel, shape: Shape, parts: Size, cost: Size
) -> Iterator[tuple[Index, Size]]:
    """Shares the `parts` of all rows among tasks. Gives the index of each row, and the part."""
    axes = range(len(shape) - 1)
    rows = count_of(shape, axes)
    with kernel.each(split_evenly(kernel, rows * parts, cost)) as number:
        row, part = kernel.unflatten(number, (rows, parts))
        yield index_along(shape, axes, row)[:-1], part


def load_entries(
    kernel: Kernel, layout: Layout, stretch: Stretch, target: Ptr, originals: Ptr | None = None
) -> Val:
    """Stores the entries of `stretch`, padded to a whole vector, and its elements in `originals`.

    Tells whether `values.restore` is needed, which it can be only in a sort of values.
    """
    b, width = kernel.builder, min(kernel.width, layout.chunk)

    def load(lanes: Lanes, lost: Val) -> Val:
        x, position = stretch.read(lanes), kernel.value(lanes.position).spread(width)
        entry = layout.entry(key_of(x, stretch.descending).spread(width), position)
        if lanes.mask is not None:
            entry = selected(lanes.mask.lanes, entry, layout.padding(b, width))
        layout.store(target, kernel.value(lanes.offset), entry)
        if originals is not None:
            lanes.store(originals, conversions.to_storage(x, stretch.dtype))
        if layout.form != "values" or not stretch.dtype.is_float:
            return lost
        # As integers, these stay in a plain vector register from one step to the next.
        return lost | lanes.masked(values.is_lost_in_key(x).select(lost.like(-1), 0), 0)

    lost = kernel.accumulate(stretch.span, width, b.constant(0, layout.dtype, width), load)
    return (lost < 0).any()


def write_entries(
    kernel: Kernel, layout: Layout, entries: Ptr, span: Span, origin: Index, descending: bool
) -> None:
    """Stores the values or positions of `entries` in the result, along `span` from `origin` on."""
    *row, start = origin

    def write(lanes: Lanes) -> None:
        entry = layout.load(entries, kernel.value(lanes.offset), lanes.width)
        if layout.form == "values":
            result = values.value_of(entry[0], kernel.written.dtype, descending)
        else:
            result = layout.position(entry)
        kernel.store(kernel.written, (*row, start + lanes.position), result, lanes.mask)

    kernel.sweep(span, layout.lanes, write)
