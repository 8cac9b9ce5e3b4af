"""The loops of a depthwise convolution whose vectors run along the rows of a channel.

A block is some rows and columns of one filter's output. Its inputs are copied to scratch memory
with their padding. The outputs of a tile lie below one another, so they share the rows that they
load, and each column of the window is a line of its own that starts a little further right.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.depthwise.problem import Axis, Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.stencil import TILE, Layout, Lines, Stencil
from stagec.compiler.codegen.cpu.kernel import Lanes, points_in_task
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index, flatten_index

#: The inputs and the sums of such a block fill the first cache.
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 256
#: A block of a single row is this long.
_LONE_ROW = 2048


def _block_side(axis: Axis, usual: int, multiple: int) -> int:
    """The outputs of a block along `axis`. It is never so short as to be mostly halo."""
    return int(dims.round_up(axis.at_most(max(usual, axis.halo) // axis.stride), multiple))


class Planes:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.kernel = problem, problem.kernel
        rows, columns, lanes, dtype = problem.rows, problem.columns, problem.lanes, problem.dtype
        #: With only one row, the outputs of a tile are the vectors that follow one another in it.
        self.is_one_row = rows.outputs == 1 and rows.window == 1
        if self.is_one_row:
            self.height, self.length = 1, _block_side(columns, _LONE_ROW, TILE * lanes)
        else:
            self.height = _block_side(rows, _BLOCK_ROWS, TILE)
            self.length = _block_side(columns, _BLOCK_COLUMNS, lanes)
        # The copy's last vector may start at any column.
        self.pitch = problem.pitch_for(self.length * columns.stride + columns.halo + lanes)
        self.sheet = rows.reach(self.height) * self.pitch
        #: The inputs have a sheet, and the lines a row, for each entry of the first two axes.
        self.line_grid = problem.planes.window, problem.depth, columns.window
        self.stencil = self._stencil()
        scratch = self.kernel.scratch
        self.inputs = scratch(dtype, problem.planes.window * problem.depth * self.sheet)
        self.sums = scratch(dtype, self.height * self.length)
        self.taps = scratch(dtype, problem.terms)
        self.offsets = scratch(DType.int64, self.stencil.lines)

    def _stencil(self) -> Stencil:
        problem, rows, lanes = self.problem, self.problem.rows, self.problem.lanes
        step, lines = problem.columns.stride, int(dims.product(self.line_grid))
        if self.is_one_row:
            tile = 1, 1, 1, Layout(lanes * step, 0), Layout(lanes, 0)
        else:
            layouts = Layout(self.pitch, lanes * step), Layout(self.length, lanes)
            tile = rows.window, rows.stride, rows.dilation, *layouts
        return Stencil(problem.dtype, lines, 1, *tile, lane_step=step, shares_taps=True)

    def emit(self) -> None:
        problem, kernel = self.problem, self.kernel
        height, width = problem.rows.outputs, problem.columns.outputs
        down, across = dims.ceil_divide(height, self.height), dims.ceil_divide(width, self.length)
        grid = problem.images, problem.filters, problem.planes.outputs, down, across
        blocks = dims.product(grid)
        outputs = dims.minimum(height, self.height) * dims.minimum(width, self.length)
        blocks_per_task = points_in_task(blocks, outputs * problem.terms)
        (task,) = kernel.split_into_tasks(dims.ceil_divide(blocks, blocks_per_task))
        self._list_lines()
        with kernel.each(kernel.block(blocks, blocks_per_task, task)) as number:
            image, filter, plane, row_block, column_block = kernel.unflatten(number, grid)
            rows = kernel.block(height, self.height, row_block)
            columns = kernel.block(width, self.length, column_block)
            self._copy_taps(filter)
            self._copy_inputs(image, plane, rows, columns, filter)
            self._sum(rows, columns)
            with kernel.each(rows) as row:
                sums = kernel.pointer(self.sums, (row - rows.start) * self.length)

                def write(lanes: Lanes) -> None:
                    index = image, plane, row, lanes.position, filter
                    problem.write(index, lanes.load(sums), lanes.mask)

                kernel.sweep(columns, problem.lanes, write)

    def _list_lines(self) -> None:
        kernel, dilation = self.kernel, self.problem.columns.dilation
        with kernel.each(self.stencil.lines) as line:
            sheet, column = line // self.line_grid[-1], line % self.line_grid[-1]
            self.offsets[kernel.value(line)] = kernel.value(sheet * self.sheet + column * dilation)

    def _copy_taps(self, filter: Size) -> None:
        problem = self.problem
        with problem.each_term() as (plane, row, column, channel):
            line = flatten_index((plane, channel, column), self.line_grid)
            place = self.kernel.pointer(self.taps, line * problem.rows.window + row)
            place.store(problem.tap((plane, row, column, channel, filter), None))

    def _copy_inputs(
        self, image: Size, plane: Size, rows: Span, columns: Span, filter: Size
    ) -> None:
        problem, kernel, b = self.problem, self.kernel, self.kernel.builder
        whole_tiles = 1 if self.is_one_row else dims.round_up(rows.length, TILE)
        height = kernel.value((whole_tiles - 1) * problem.rows.stride + problem.rows.halo + 1)
        unit = problem.lanes * (TILE if self.is_one_row else 1)
        whole_vectors = dims.round_up(columns.length, unit)
        length = kernel.value(whole_vectors * problem.columns.stride + problem.columns.halo)
        axis, deep = problem.planes, problem.planes_of(plane)
        down = problem.stretch(problem.rows, kernel.value(rows.start), height)
        across = problem.stretch(problem.columns, kernel.value(columns.start), length)
        zeros = b.constant(0, problem.dtype, problem.lanes)
        with kernel.each(axis.window) as k, kernel.each(problem.depth) as j:
            sheet = kernel.pointer(self.inputs, (k * problem.depth + j) * self.sheet)
            channel = filter // problem.group_filters * problem.depth + j
            z = kernel.variable(axis.inputs, deep.input_at(kernel.value(k)))
            with b.loop(0, height) as row:
                line = sheet + row * self.pitch
                is_real = down.holds(row) & deep.holds(kernel.value(k))
                line.fill(0, is_real.select(across.start, length), zeros)
                with b.when(is_real):
                    y = kernel.variable(problem.rows.inputs, down.input_at(row))
                    self._copy_row((image, z, y), across, channel, line)
                    line.fill(across.stop, length, zeros)

    def _copy_row(self, row: Index, across: Stretch, channel: Size, line: Ptr) -> None:
        problem, kernel, extent = self.problem, self.kernel, self.problem.columns.inputs
        first = kernel.variable(extent + 1, across.input_at(across.start))
        count = kernel.variable(extent + 1, across.length)

        def copy(lanes: Lanes) -> None:
            index = *row, first + lanes.position, channel
            lanes.store(line + across.start, problem.input(index, lanes.mask))

        kernel.sweep(count, problem.lanes, copy)

    def _sum(self, rows: Span, columns: Span) -> None:
        b, value = self.kernel.builder, self.kernel.value
        vectors = value(columns.length).ceil_divide(self.problem.lanes)
        counts = (vectors, value(1)) if self.is_one_row else (value(rows.length), vectors)
        self.stencil.run(b, Lines(self.inputs, self.offsets), self.taps, self.sums, *counts)
