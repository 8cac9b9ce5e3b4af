"""The generator of transposed convolutions by phases, with their epilogues.

Along an axis of stride `s`, the output `step * s + phase` is the sum over `k` of the pixel
`step - k` times the tap `k * s + phase`. So for one phase and one tap, consecutive steps of a line
read consecutive pixels, and the register tiles add their products to a block in scratch memory. A
tap gets only the steps whose pixel exists, so no padding is ever multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.grid import Cut
from stagec.compiler.codegen.cpu.kernel import WANTED_TASKS, Kernel, Lanes, split_evenly
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index

#: A panel is fetched for at least this many steps, if a line has them.
_FEWEST_STEPS = 24
#: Fewer filters than this are finished one by one, which is faster than a masked vector.
_FEW_FILTERS = 4


class _Block(NamedTuple):
    """Some steps of one phase of one line of the output, and some of their columns."""

    group: Size
    image: Size
    #: The output's place along all spatial axes but the last.
    line: Index
    phase: Size
    steps: Span
    columns: Span


def emit_phases(kernel: Kernel, node: Node) -> None:
    _Phases(kernel, node).emit()


class _Phases:
    """Along the last axis, a tap and a phase each stand for a run of joined ones."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        assert isinstance(node.op, ops.PhasedConv)
        self.kernel, self.node, self.op = kernel, node, node.op
        self.x, self.taps = node.inputs
        op, dtype, self.blocking = self.op, self.x.dtype, blocking_for(kernel.target)
        self.groups, *self.window, _, self.depth, width = map(int, self.taps.shape)
        self.extents, self.sizes = self.x.shape[1:-1], node.output.shape[1:-1]
        self.phases = (*op.stride[:-1], op.stride[-1] // op.joined)
        self.columns = op.joined * op.filters
        #: The steps of a line. Those before the first have no output that is kept.
        self.first_step = op.before[-1] // op.stride[-1]
        self.end_step = dims.ceil_divide(op.before[-1] + self.sizes[-1], op.stride[-1])
        any_rows = kernel.indexer.variables.below(self.extents[-1] + 1)
        self.tiling = Tiling(kernel.target, any_rows, dtype, self.taps.dtype, width)
        # Joined taps are never parted, so that a block has whole outputs.
        panel_groups = math.ceil(self.columns / self.tiling.group_width) if op.joined > 1 else 1
        self.block_columns = panel_groups * self.tiling.group_width
        most_steps = dims.round_up(self.blocking.rows, self.tiling.height)
        # The last vector of a row's last filters may reach past that row.
        memory = kernel.scratch(dtype, (most_steps + 1) * self.block_columns)
        self.sums = Matrix(memory, kernel.value(self.block_columns))

    def emit(self) -> None:
        kernel = self.kernel
        with self._each_block() as block:
            self.sums.start.clear(kernel.value(block.steps.length * self.block_columns))
            with ExitStack() as loops:
                pixel, tap = [], []
                for axis, position in enumerate(block.line):
                    uncut, phases = position + self.op.before[axis], self.phases[axis]
                    step, phase = uncut // phases, uncut % phases
                    k = loops.enter_context(self._each_shift(axis, phase, step, step + 1))
                    pixel.append(kernel.bind(step - k, self.extents[axis]))
                    tap.append(kernel.bind(k * phases + phase, self.window[axis]))
                self._add_line(block, tuple(pixel), tuple(tap))
            self._finish(block)

    @contextmanager
    def _each_block(self) -> Iterator[_Block]:
        """A loop over the running task's blocks. If they are few, their steps are cut further."""
        kernel, count = self.kernel, self.end_step - self.first_step
        cut = Cut(count, self.tiling.height, _FEWEST_STEPS, self.blocking.rows)
        along = cut.blocks
        across = dims.ceil_divide(self.columns, self.block_columns)
        grid = self.groups, self.x.shape[0], *self.sizes[:-1], along, self.phases[-1], across
        blocks = dims.product(grid)
        parts = cut.parts_of_a_block(dims.ceil_divide(WANTED_TASKS, dims.maximum(blocks, 1)))
        terms = math.ceil(self.depth * math.prod(self.window) / math.prod(self.phases))
        steps = count // dims.maximum(along * parts, 1)
        cost = steps * min(self.columns, self.block_columns) * (terms + kernel.cost)
        with kernel.each(split_evenly(kernel, blocks * parts, cost)) as number:
            group, image, *line, run, phase, column, part = kernel.unflatten(number, (*grid, parts))
            own = kernel.share(count, cut.unit, along * parts, run * parts + part)
            span = Span(self.end_step, own.start + self.first_step, own.stop + self.first_step)
            columns = kernel.block(self.columns, self.block_columns, column)
            yield _Block(group, image, tuple(line), phase, span, columns)

    @contextmanager
    def _each_shift(self, axis: int, phase: Size, start: Size, stop: Size) -> Iterator[Size]:
        """A loop over each `k` that has a tap, and a pixel for a step from `start` to `stop`."""
        window, phases = self.window[axis], self.phases[axis]
        first = dims.maximum(start + 1 - self.extents[axis], 0)
        end = dims.minimum(dims.ceil_divide(window - phase, phases), stop)
        with self.kernel.each(Span(dims.ceil_divide(window, phases), first, end)) as k:
            yield k

    def _add_line(self, block: _Block, line: Index, taps: Index) -> None:
        """Adds what one `line` of the input gives with one line of `taps`."""
        kernel, steps, extent = self.kernel, block.steps, self.extents[-1]
        with self._each_shift(-1, block.phase, steps.start, steps.stop) as k:
            start = kernel.bind(dims.maximum(steps.start - k, 0), extent)
            pixels = Span(extent, start, dims.minimum(steps.stop - k, extent))
            sums = self.sums.from_row(kernel.value(start + k - steps.start))
            tap = *taps, kernel.bind(k * self.phases[-1] + block.phase, self.window[-1])
            add = self._scale if self.op.is_depthwise else self._multiply
            add(block, (block.image, *line), pixels, (block.group, *tap), sums)

    def _multiply(self, block: _Block, line: Index, pixels: Span, tap: Index, sums: Matrix) -> None:
        """Adds the products of `pixels` with the matrix of one tap."""
        kernel, value, width = self.kernel, self.kernel.value, self.tiling.width
        with kernel.each(dims.ceil_divide(self.depth, self.blocking.depth)) as number:
            depth = kernel.block(self.depth, self.blocking.depth, number)
            corner = *line, pixels.start, block.group * self.depth + depth.start
            address = kernel.elements.address(self.x, corner)
            assert address is not None
            left = Matrix(kernel.pointer(*address), value(self.x.shape[-1]))
            first = kernel.address(self.taps, (*tap, block.columns.start // width, depth.start, 0))
            sizes = value(pixels.length), value(block.columns.length), value(depth.length)
            panels = Matrix(first, value(self.depth * width))
            adds = kernel.builder.constant(True, DType.bool)
            self.tiling.multiply(kernel.builder, BlockProduct(*sizes, left, panels, sums, adds))

    def _scale(self, block: _Block, line: Index, pixels: Span, tap: Index, sums: Matrix) -> None:
        """Adds `pixels`, with each channel scaled by its own factor of one tap."""
        kernel, at, width = self.kernel, self.kernel.elements.at, self.tiling.width

        def add(lanes: Lanes) -> None:
            panel, column = lanes.position // width, lanes.position % width
            factors = at(self.taps, (*tap, panel, 0, column), lanes.mask)
            with kernel.each(pixels) as pixel:
                row = sums.row(kernel.value(pixel - pixels.start))
                x = at(self.x, (*line, pixel, lanes.position), lanes.mask)
                lanes.store(row, kernel.builder.fma(x, factors, lanes.load(row)))

        kernel.sweep(block.columns, width, add)

    def _finish(self, block: _Block) -> None:
        """Passes the outputs that are kept through the epilogue."""
        kernel, op, size = self.kernel, self.op, self.sizes[-1]
        filters = block.columns if op.joined == 1 else Span.whole(op.filters)
        is_few = op.filters < _FEW_FILTERS
        width = 1 if is_few else kernel.width_for(kernel.cost, op.filters)
        with kernel.each(block.steps) as step:
            row = self.sums.row(kernel.value(step - block.steps.start))
            first = step * op.stride[-1] + block.phase * op.joined - op.before[-1]
            kept = Span(size, dims.maximum(first, 0), dims.minimum(first + op.joined, size))
            with kernel.each(kept) as position:
                sums = kernel.pointer(row, (position - first) * op.filters)

                def finish(lanes: Lanes) -> None:
                    channel = block.group * op.filters + lanes.position
                    index = block.image, *block.line, position, channel
                    kernel.write_from(self.node, index, lanes.load(sums), lanes.mask)

                kernel.sweep(filters, width, finish)
