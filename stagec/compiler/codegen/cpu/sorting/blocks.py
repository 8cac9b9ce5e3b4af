"""The generators that sort a whole row, or a block of one, within a single task."""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.sorting import values
from stagec.compiler.codegen.cpu.sorting.entries import Layout
from stagec.compiler.codegen.cpu.sorting.merge_sort import Room, fits_one_chunk, sort, sort_chunk
from stagec.compiler.codegen.cpu.sorting.rows import (
    Stretch,
    each_part,
    load_entries,
    sorting_cost,
    write_entries,
)
from stagec.compiler.codegen.cpu.sorting.selection import KEY_COST, first_entries
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index
from stagec.ir.ops.sorting import form_with_positions

#: A row is sorted in full if it is at most this long, or if more than one in so many are wanted.
_SHORT_ROW, _FEW = 32, 4


def emit_argsort(kernel: Kernel, node: Node) -> None:
    """Finds the order of each row within one task."""
    assert isinstance(node.op, ops.ArgSort)
    (x,), count, length = node.inputs, node.op.count, node.inputs[0].shape[-1]
    layout = Layout.of(kernel.target, form_with_positions(x.dtype, length), x.dtype, length)
    with each_part(kernel, x.shape, 1, _cost(layout, length, count)) as (row, _):
        stretch = _stretch(kernel, x, row, Span.whole(length), length, node.op.descending)
        entries = _ordered_entries(kernel, layout, stretch, count)
        write_entries(kernel, layout, entries, Span.whole(count), (*row, 0), node.op.descending)


def emit_sort_blocks(kernel: Kernel, node: Node) -> None:
    """Sorts each block of each row within one task."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.SortBlocks)
    longest = dims.minimum(op.block, op.length)
    layout = Layout.of(kernel.target, op.form, x.dtype, longest)
    count = longest if op.count == op.length else op.kept
    with each_part(kernel, x.shape, op.blocks, _cost(layout, longest, count)) as (row, block):
        is_whole = op.block == dims.maximum(op.length, 1)
        span = Span.whole(op.length) if is_whole else kernel.block(op.length, op.block, block)
        stretch = _stretch(kernel, x, row, span, longest, op.descending)
        if op.form == "values":
            _sort_values(kernel, layout, stretch, row)
        else:
            entries = _ordered_entries(kernel, layout, stretch, count)
            target = kernel.address(node.output, (*row, block * op.kept * layout.words))
            layout.copy(entries, target, kernel.value(span.length).minimum(kernel.value(count)))


def _stretch(
    kernel: Kernel, x: Value, row: Index, span: Span, longest: Size, descending: bool
) -> Stretch:
    def read(lanes: Lanes) -> Val:
        return kernel.elements.at(x, (*row, lanes.position), lanes.mask)

    return Stretch(x.dtype, span, longest, descending, read)


def _selects(length: Size, count: Size) -> bool:
    """Whether picking out the first `count` may well be faster than sorting everything."""
    longest = dims.bounds(length)[1]
    return count != length and longest > max(_SHORT_ROW, _FEW * dims.bounds(count)[0])


def _cost(layout: Layout, length: Size, count: Size) -> Size:
    if _selects(length, count):
        return length * 2 * KEY_COST + sorting_cost(layout, 2 * count + layout.chunk)
    return sorting_cost(layout, length)


def _ordered_entries(kernel: Kernel, layout: Layout, stretch: Stretch, count: Size) -> Ptr:
    """Scratch memory that begins with the first `count` entries of `stretch`."""
    if _selects(stretch.longest, count):
        return first_entries(kernel, layout, stretch, count)
    return _sorted_entries(kernel, layout, stretch)[0]


def _sorted_entries(
    kernel: Kernel, layout: Layout, stretch: Stretch, originals: Ptr | None = None
) -> tuple[Ptr, Val]:
    """All entries in order, and the result of `load_entries`."""
    room = Room.of(kernel, layout, stretch.longest)
    is_short = fits_one_chunk(layout, stretch.longest)
    if is_short and stretch.span.length != layout.chunk:
        layout.pad(room.entries, 0)
    is_lossy = load_entries(kernel, layout, stretch, room.entries, originals)
    if is_short:
        sort_chunk(layout, room.entries, room.entries)
    else:
        sort(layout, room, kernel.value(stretch.span.length))
    return room.entries, is_lossy


def _sort_values(kernel: Kernel, layout: Layout, stretch: Stretch, row: Index) -> None:
    dtype, span, descending = stretch.dtype, stretch.span, stretch.descending
    originals = kernel.scratch(dtype, stretch.longest + kernel.width) if dtype.is_float else None
    keys, is_lossy = _sorted_entries(kernel, layout, stretch, originals)
    write_entries(kernel, layout, keys, span, (*row, 0), descending)
    if originals is not None:
        with kernel.builder.when(is_lossy):
            length, result = (
                kernel.value(span.length),
                kernel.address(kernel.written, (*row, span.start)),
            )
            places = values.places_to_restore(keys, length, dtype, descending)
            values.restore(originals, length, result, places)
