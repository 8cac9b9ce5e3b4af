"""The generator that merges the sorted blocks of each row, with a task for each share of it."""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.sorting import values
from stagec.compiler.codegen.cpu.sorting.cuts import Blocks, find_cuts
from stagec.compiler.codegen.cpu.sorting.entries import Entry, Layout, key_of
from stagec.compiler.codegen.cpu.sorting.merge_sort import Room, merge_runs, padded
from stagec.compiler.codegen.cpu.sorting.rows import (
    Stretch,
    each_part,
    load_entries,
    sorting_cost,
    write_entries,
)
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: A task may get more or less than its share at each end, by one part in so many of a block.
_UNEVENNESS = 8


def emit_merge_blocks(kernel: Kernel, node: Node) -> None:
    """Cuts each row of the result into shares, and merges the pieces that make up each share."""
    op, b = node.op, kernel.builder
    assert isinstance(op, ops.MergeBlocks)
    shares = dims.ceil_divide(op.count, op.block)
    longest = dims.minimum(op.count, op.block + 2 * (op.block // _UNEVENNESS))
    layout = Layout.of(kernel.target, op.form, node.output.dtype, op.length)
    cost = sorting_cost(layout, dims.minimum(op.count, op.block), op.blocks)
    with each_part(kernel, node.output.shape, shares, cost) as (row, share):
        merger = _Merger(kernel, op, layout, kernel.address(node.inputs[0], (*row, 0)))
        start, length = merger.cut(kernel.value(share), kernel.value(shares))
        entries, is_lossy = merger.merge(longest)
        first = (*row, kernel.variable(op.count + 1, start))
        span = _span_of(kernel, length, longest)
        write_entries(kernel, layout, entries, span, first, op.descending)
        if node.output.dtype.is_float:
            with b.when(is_lossy):
                merger.restore(entries, length, kernel.address(node.output, first))


class _Merger:
    """Merges one share of a row from a piece of each of its sorted blocks, at `source`."""

    def __init__(self, kernel: Kernel, op: ops.MergeBlocks, layout: Layout, source: Ptr) -> None:
        self.kernel, self.op, self.layout, self.source = kernel, op, layout, source
        self.blocks = Blocks(kernel.value(op.blocks), self._length, self._entry)
        #: Where the piece of each block begins, and after those where each ends.
        self.cuts = kernel.scratch(DType.int64, 2 * op.blocks)

    def _start(self, block: Val) -> Ptr:
        return self.layout.moved(self.source, block * self.kernel.value(self.op.kept))

    def _length(self, block: Val) -> Val:
        op, value = self.op, self.kernel.value
        return (value(op.length) - block * value(op.block)).minimum(value(op.kept))

    def _entry(self, block: Val, at: Val) -> Entry:
        if self.op.form != "values":
            return self.layout.load(self._start(block), at)
        return (key_of(conversions.from_storage(self._start(block)[at]), self.op.descending),)

    def _piece(self, block: Val) -> tuple[Ptr, Val]:
        start, end = self.cuts[block], self.cuts[self.blocks.number + block]
        return self.layout.moved(self._start(block), start), end - start

    def cut(self, share: Val, shares: Val) -> tuple[Val, Val]:
        """Finds the pieces. Gives the place of the share in the row, and its length."""
        kernel, b = self.kernel, self.kernel.builder
        windows = kernel.scratch(DType.int64, 2 * self.op.blocks)
        count = kernel.value(self.op.count)

        def cut_side(side: Val, ranks: list[Val]) -> list[Val]:
            rank = (share + side) * count // shares.maximum(1)
            is_inner = (rank > 0) & (rank < count)
            tolerance = is_inner.select(kernel.value(self.op.block // _UNEVENNESS), 0)
            cuts = self.cuts + side * self.blocks.number
            return [ranks[1], find_cuts(self.blocks, rank, tolerance, cuts, windows)]

        start, end = b.fold(0, 2, [b.index(0)] * 2, cut_side)
        return start, end - start

    def merge(self, longest: Size) -> tuple[Ptr, Val]:
        """The entries of the share in order, and whether their keys have lost something."""
        kernel, b, layout = self.kernel, self.kernel.builder, self.layout
        room = Room.of(kernel, layout, longest + self.op.blocks * layout.chunk)

        def add_run(block: Val, state: list[Val]) -> list[Val]:
            (runs, start, is_lossy), (piece, length) = state, self._piece(block)
            room.starts[runs], target = start, layout.moved(room.entries, start)
            is_lossy |= self._load(piece, length, target)
            layout.pad(target, length)
            return [runs + (length > 0).to(DType.int64), start + padded(layout, length), is_lossy]

        initial = [b.index(0), b.index(0), b.constant(False, DType.bool)]
        runs, end, is_lossy = b.fold(0, self.blocks.number, initial, add_run)
        room.starts[runs] = end
        return merge_runs(layout, room, runs), is_lossy

    def _load(self, piece: Ptr, length: Val, target: Ptr) -> Val:
        """Stores the entries of a piece. Tells whether their keys have lost something."""
        kernel, op = self.kernel, self.op
        if op.form != "values":
            self.layout.copy(piece, target, length)
            return kernel.builder.constant(False, DType.bool)

        def read(lanes: Lanes) -> Val:
            mask = lanes.mask and lanes.mask.lanes
            stored = lanes.address_in(piece).load(lanes.width, mask, constant=True)
            return conversions.from_storage(stored)

        span = _span_of(kernel, length, op.kept)
        stretch = Stretch(piece.dtype, span, op.kept, op.descending, read)
        return load_entries(kernel, self.layout, stretch, target)

    def restore(self, keys: Ptr, length: Val, result: Ptr) -> None:
        """Copies the zeros and NaNs of the pieces to the share at `result`."""

        def restore_piece(block: Val, places: list[Val]) -> list[Val]:
            return values.restore(*self._piece(block), result, places)

        places = values.places_to_restore(keys, length, result.dtype, self.op.descending)
        self.kernel.builder.fold(0, self.blocks.number, places, restore_piece)


def _span_of(kernel: Kernel, length: Val, longest: Size) -> Span:
    return Span(longest, 0, kernel.variable(longest + 1, length), ends_anywhere=True)
