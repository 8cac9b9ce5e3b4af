"""The generator of scans. The order of its operations depends on the shape alone.

A thread walks a line by itself if lines are short, or many and side by side. Otherwise a block
scans a line a tile at a time. Where lines are too few to fill the GPU they are cut into parts, and
a first launch finds the total of each.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import exceeds
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room, thread_for_each
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.compiler.codegen.math.reductions import Accumulator
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, replace_axis

_THREADS = 256
#: The consecutive elements that a thread reads at once.
_RUN = 4
_TILE = _THREADS * _RUN
_SHORT_LINE, _MANY_LINES = 32, 4096
_LEAST_PART_TILES = 4
_BLOCKS_PER_MULTIPROCESSOR = 4


def emit_scan(kernel: GpuKernel, node: Node) -> None:
    scan = _Scan(kernel, node)
    suits_threads = scan.suits_threads()
    if suits_threads != 0:
        scan.by_threads(suits_threads)
    if not isinstance(suits_threads, int):
        kernel.next_launch()
    if suits_threads != 1:
        scan.by_blocks(dims.subtract(1, suits_threads))


class _Scan:
    def __init__(self, kernel: GpuKernel, node: Node) -> None:
        assert isinstance(node.op, ops.Scan)
        self.kernel, self.op, self.result = kernel, node.op, node.output
        (self.x,) = node.inputs
        self.length = self.x.shape[node.op.axis]
        self.lines = replace_axis(self.x.shape, node.op.axis, 1)

    @property
    def accumulator(self) -> Accumulator:
        return Accumulator(self.kernel.builder, self.op.reducer, self.x.dtype, self.length)

    def suits_threads(self) -> Size:
        """1 or 0."""
        # A stretch of a product may overflow by itself, although no product from the start does.
        if self.op.reducer == "prod" and self.x.dtype.is_float:
            return 1
        are_many = exceeds(dims.product(self.lines), _MANY_LINES - 1)
        are_side_by_side = exceeds(dims.product(self.lines[self.op.axis :]), WARP - 1)
        is_short = exceeds(_SHORT_LINE + 1, self.length)
        return dims.maximum(is_short, dims.multiply(are_many, are_side_by_side))

    def _read_run(self, line: Index, first: Val) -> list[Val]:
        """The elements of a run, with the identity for those past the end of the line."""
        indexer, accumulator = self.kernel.indexer, self.accumulator
        end, elements = indexer.value(self.length), []
        for position in (first + i for i in range(_RUN)):
            inside = indexer.variable(self.length, position.minimum(end - 1))
            x = self.kernel.elements.at(self.x, replace_axis(line, self.op.axis, inside))
            elements.append((position < end).select(x.to(accumulator.dtype), accumulator.identity))
        return elements

    def _write_run(self, line: Index, first: Val, totals: list[Val]) -> None:
        kernel = self.kernel
        for i, total in enumerate(totals):
            with kernel.builder.when(first + i < kernel.indexer.value(self.length)):
                position = kernel.indexer.variable(self.length, first + i)
                at = replace_axis(line, self.op.axis, position)
                kernel.store(self.result, at, self.accumulator.finish(total), None)

    def by_threads(self, gate: Size) -> None:
        kernel, accumulator = self.kernel, self.accumulator
        with thread_for_each(kernel, self.lines) as line:

            def step(first: Val, carried: list[Val]) -> list[Val]:
                run = self._read_run(line, first)
                _, *totals = accumulate(run, accumulator.combine, initial=carried[0])
                self._write_run(line, first, totals)
                return totals[-1:]

            end = kernel.indexer.value(self.length)
            kernel.builder.fold(0, end, [accumulator.start(1)], step, _RUN)
        kernel.launch_if(gate)

    def by_blocks(self, gate: Size) -> None:
        kernel, lines = self.kernel, dims.product(self.lines)
        wanted = _BLOCKS_PER_MULTIPROCESSOR * kernel.target.multiprocessors
        worthwhile = dims.floor_divide(self.length, _LEAST_PART_TILES * _TILE)
        parts = dims.minimum(dims.floor_divide(wanted, dims.maximum(lines, 1)), worthwhile)
        parts = dims.maximum(parts, 1)
        room = None
        if dims.bounds(parts)[1] > 1:
            room = kernel.reserve(self.accumulator.dtype, dims.multiply(lines, parts))
            self._total_parts(parts, room)
            kernel.launch_if(gate)
            kernel.next_launch()
        self._scan_parts(parts, room)
        kernel.launch_if(gate)

    def _total_parts(self, parts: Size, room: Room) -> None:
        """No part comes after the last, so its total is not needed."""
        kernel, accumulator = self.kernel, self.accumulator
        line, part = self._split(dims.subtract(parts, 1))

        def add(first: Val, total: Val) -> Val:
            return reduce(accumulator.combine, self._read_run(line, first), total)

        own = self._fold_tiles(part, parts, accumulator.start(1), add)
        total = kernel.reduce(own, accumulator.combine)
        with kernel.within(kernel.thread, 1):
            offset = dims.add(part, dims.multiply(flatten_index(line, self.lines), parts))
            kernel.pointer(kernel.scratch(room), offset).store(total)

    def _scan_parts(self, parts: Size, room: Room | None) -> None:
        kernel, accumulator, value = self.kernel, self.accumulator, self.kernel.indexer.value
        line, part = self._split(parts)
        earlier = accumulator.start(1)
        if room is not None:
            offset = dims.multiply(flatten_index(line, self.lines), parts)
            totals = kernel.pointer(kernel.scratch(room), offset)

            def add(other: Val, total: list[Val]) -> list[Val]:
                return [accumulator.combine(total[0], totals[other])]

            (own,) = kernel.builder.fold(
                value(kernel.thread), value(part), [earlier], add, _THREADS
            )
            earlier = kernel.reduce(own, accumulator.combine)

        def scan_tile(first: Val, carry: Val) -> Val:
            run = list(accumulate(self._read_run(line, first), accumulator.combine))
            before, carry = self._scan_threads(run[-1], carry)
            self._write_run(line, first, [accumulator.combine(before, x) for x in run])
            return carry

        self._fold_tiles(part, parts, earlier, scan_tile)

    def _split(self, parts: Size) -> tuple[Index, Size]:
        counts = (parts, *self.lines)
        place = self.kernel.split_into_blocks(_THREADS, *counts)
        part, *line = map(self.kernel.bind, place, counts)
        return tuple(line), part

    def _fold_tiles(
        self, part: Size, parts: Size, carry: Val, body: Callable[[Val, Val], Val]
    ) -> Val:
        """Carries a value through the tiles of a part. `body` gets the thread's first position."""
        value = self.kernel.indexer.value
        tiles, own = value(dims.ceil_divide(self.length, _TILE)), value(self.kernel.thread) * _RUN
        first, end = (tiles * (value(part) + i) // value(parts).maximum(1) for i in (0, 1))
        return self.kernel.builder.fold(
            first, end, [carry], lambda tile, carried: [body(tile * _TILE + own, carried[0])]
        )[0]

    def _scan_threads(self, x: Val, carry: Val) -> tuple[Val, Val]:
        """`carry` with the `x` of the earlier threads of the block, and with that of them all."""
        kernel, combine = self.kernel, self.accumulator.combine
        lane, own_warp = kernel.indexer.value(kernel.lane), kernel.indexer.value(kernel.warp)
        for gap in (1, 2, 4, 8, 16):
            x = (lane >= gap).select(combine(warp.shuffle(x, "up", gap), x), x)
        totals = kernel.shared(x.dtype, _THREADS // WARP)
        kernel.barrier()  # The totals of the last tile may still be read.
        with kernel.builder.when(lane.eq(WARP - 1)):
            totals[own_warp] = x
        kernel.barrier()
        before = carry
        for number in range(_THREADS // WARP):
            carry = combine(carry, totals[number])
            before = (own_warp > number).select(carry, before)
        return (lane > 0).select(combine(before, warp.shuffle(x, "up", 1)), before), carry
