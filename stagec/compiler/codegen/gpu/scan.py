"""The generator of scans. The order of its operations depends on the shape alone.

A thread scans a line by itself if lines are short, or many and side by side. Otherwise a block
scans a line a tile at a time. Where lines are too few to fill the GPU they are split among blocks,
and a first launch finds the total of each split: the reduce-then-scan of CUB and others.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import exceeds
from stagec.compiler.codegen.gpu.builder import WARP, shuffle
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Scratch, count_splits
from stagec.compiler.codegen.math.reductions import Accumulator
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, replace_axis

_THREADS = 256
#: The consecutive elements that a thread reads at once.
_ITEMS = 4
_TILE = _THREADS * _ITEMS
_SHORT_LINE, _MANY_LINES = 32, 4096
_LEAST_SPLIT_TILES = 4
_BLOCKS_PER_MULTIPROCESSOR = 4


def emit_scan(kernel: GpuKernel, node: Node) -> None:
    scan = _Scan(kernel, node)
    suits_threads = scan.suits_threads()
    if suits_threads != 0:
        scan.by_threads(suits_threads)
    if suits_threads != 1:
        scan.by_blocks(1 - suits_threads)


class _Scan:
    def __init__(self, kernel: GpuKernel, node: Node) -> None:
        assert isinstance(node.op, ops.Scan)
        self.kernel, self.op, self.result = kernel, node.op, node.output
        (self.x,) = node.inputs
        self.length = self.x.shape[node.op.axis]
        self.lines = replace_axis(self.x.shape, node.op.axis, 1)

    @property
    def accumulator(self) -> Accumulator:
        return Accumulator(
            self.kernel.builder, self.op.reducer, self.x.dtype, self.length, keeps_sign=True
        )

    def suits_threads(self) -> Size:
        """The gate of the launch in which each thread has a line."""
        # A stretch of a product may overflow by itself, although no product from the start does.
        if self.op.reducer == "prod" and self.x.dtype.is_float:
            return 1
        are_many = exceeds(dims.product(self.lines), _MANY_LINES - 1)
        are_side_by_side = exceeds(dims.product(self.lines[self.op.axis :]), WARP - 1)
        is_short = exceeds(_SHORT_LINE + 1, self.length)
        return dims.maximum(is_short, are_many * are_side_by_side)

    def by_threads(self, gate: Size) -> None:
        kernel = self.kernel
        kernel.new_launch(gate)
        accumulator = self.accumulator
        with kernel.thread_per_element(self.lines) as line:

            def step(first: Val, carried: list[Val]) -> list[Val]:
                items = self._read_items(line, first)
                _, *totals = accumulate(items, accumulator.combine, initial=carried[0])
                self._write_items(line, first, totals)
                return totals[-1:]

            kernel.builder.fold(0, kernel.value(self.length), [accumulator.start(1)], step, _ITEMS)

    def by_blocks(self, gate: Size) -> None:
        kernel, lines = self.kernel, dims.product(self.lines)
        wanted = _BLOCKS_PER_MULTIPROCESSOR * kernel.target.multiprocessors
        splits = count_splits(wanted, lines, self.length // (_LEAST_SPLIT_TILES * _TILE))
        totals = None
        if dims.bounds(splits)[1] > 1:
            kernel.new_launch(gate)
            totals = kernel.reserve(self.accumulator.dtype, lines * splits)
            self._reduce_splits(splits, totals)
        kernel.new_launch(gate)
        self._scan_splits(splits, totals)

    def _reduce_splits(self, splits: Size, totals: Scratch) -> None:
        """Writes the total of each split to `totals`, except for the last, which none needs."""
        kernel, accumulator = self.kernel, self.accumulator
        index = kernel.grid(_THREADS, splits - 1, *self.lines)
        split, line = index[0], index[1:]

        def add(first: Val, total: Val) -> Val:
            return reduce(accumulator.combine, self._read_items(line, first), total)

        own = self._fold_tiles(split, splits, accumulator.start(1), add)
        total = kernel.block_reduce(own, accumulator.combine)
        with kernel.within(kernel.thread, 1):
            kernel.scratch(totals, flatten_index(line, self.lines) * splits + split).store(total)

    def _scan_splits(self, splits: Size, totals: Scratch | None) -> None:
        kernel, accumulator, value = self.kernel, self.accumulator, self.kernel.value
        index = kernel.grid(_THREADS, splits, *self.lines)
        split, line = index[0], index[1:]
        prefix = accumulator.start(1)
        if totals is not None:
            of_line = kernel.scratch(totals, flatten_index(line, self.lines) * splits)

            def add(other: Val, total: list[Val]) -> list[Val]:
                return [accumulator.combine(total[0], of_line[other])]

            own = kernel.builder.fold(value(kernel.thread), value(split), [prefix], add, _THREADS)
            prefix = kernel.block_reduce(own[0], accumulator.combine)

        def scan_tile(first: Val, carry: Val) -> Val:
            items = list(accumulate(self._read_items(line, first), accumulator.combine))
            before, carry = self._block_scan(items[-1], carry)
            self._write_items(line, first, [accumulator.combine(before, x) for x in items])
            return carry

        self._fold_tiles(split, splits, prefix, scan_tile)

    def _fold_tiles(
        self, split: Size, splits: Size, carry: Val, body: Callable[[Val, Val], Val]
    ) -> Val:
        """Carries a value through the tiles of a split. `body` gets the thread's first position."""
        value = self.kernel.value
        tiles, own = value(dims.ceil_divide(self.length, _TILE)), value(self.kernel.thread) * _ITEMS
        first, end = (tiles * (value(split) + i) // value(splits).maximum(1) for i in (0, 1))
        return self.kernel.builder.fold(
            first, end, [carry], lambda tile, carried: [body(tile * _TILE + own, carried[0])]
        )[0]

    def _block_scan(self, x: Val, carry: Val) -> tuple[Val, Val]:
        """The block's exclusive scan of `x` that starts from `carry`, and the next carry."""
        kernel, combine = self.kernel, self.accumulator.combine
        lane, own_warp = kernel.value(kernel.lane), kernel.value(kernel.warp)
        for gap in (1, 2, 4, 8, 16):
            x = (lane >= gap).select(combine(shuffle(x, "up", gap), x), x)
        totals = kernel.shared(x.dtype, _THREADS // WARP)
        kernel.barrier()  # The totals of the last tile may still be read.
        with kernel.builder.when(lane.eq(WARP - 1)):
            totals[own_warp] = x
        kernel.barrier()
        before = carry
        for number in range(_THREADS // WARP):
            carry = combine(carry, totals[number])
            before = (own_warp > number).select(carry, before)
        return (lane > 0).select(combine(before, shuffle(x, "up", 1)), before), carry

    def _read_items(self, line: Index, first: Val) -> list[Val]:
        """A thread's elements, with the identity for those past the end of the line."""
        kernel, accumulator = self.kernel, self.accumulator
        end, items = kernel.value(self.length), []
        for position in (first + i for i in range(_ITEMS)):
            inside = kernel.variable(self.length, position.minimum(end - 1))
            x = kernel.elements.at(self.x, replace_axis(line, self.op.axis, inside))
            items.append((position < end).select(x.to(accumulator.dtype), accumulator.identity))
        return items

    def _write_items(self, line: Index, first: Val, totals: list[Val]) -> None:
        kernel = self.kernel
        for i, total in enumerate(totals):
            with kernel.builder.when(first + i < kernel.value(self.length)):
                index = replace_axis(line, self.op.axis, kernel.variable(self.length, first + i))
                kernel.store(self.result, index, self.accumulator.finish(total), None)
