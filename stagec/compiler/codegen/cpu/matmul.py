"""The generator of matmuls, and so of convolutions, with their epilogues.

A task owns a block of the result. It sums that in scratch memory over blocks of the depth, then
passes it through the epilogue while it is in cache. Operands are read where they lie if the tiles
can do that, and are otherwise evaluated into scratch memory a block at a time.

A product is thin if it has a few rows and its right operand is no weight. Copying that operand into
panels would take longer than the product, so it is read once, in the order of its memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.common.sizes import Span, exceeds
from stagec.compiler.codegen.cpu.int4 import Int4Tiling
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Matrix, Tiling
from stagec.compiler.passes.accesses import cost_of
from stagec.compiler.passes.packing import panel_width
from stagec.compiler.passes.patterns import behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

# A panel's block of the depth stays in the first cache, and the rows' block in the second.
_BLOCK_DEPTH = 384
_BLOCK_ROWS = 144
#: Panels that had to be copied are used for this many rows.
_BLOCK_ROWS_FOR_COPIED_PANELS = 576
#: A shallow product is bound by its stores, which gain from longer rows.
_SHALLOW, _GROUPS_IF_SHALLOW = 128, 2
#: A thin product reads runs of up to this many elements, and has at least this many tasks.
_THIN_RUN, _THIN_BLOCKS = 2048, 2
#: Rows that had to be copied are used for this many groups of panels.
_GROUPS_FOR_COPIED_ROWS = 4
#: The same for rows that are only widened, if they may be few. A few are next to free to widen.
_GROUPS_FOR_WIDENED_ROWS = 2
#: A float32 sum over more blocks of the depth than this would drift, so float64 takes over.
_MOST_NARROW_BLOCKS = 64
#: Up to this many rows count as few.
_FEW_ROWS = 8
#: A thin product reads this many rows or columns of its right operand at a time.
_STREAMS = 4


def emit_matmul(kernel: Kernel, node: Node) -> None:
    tiled = _MatMul(kernel, node)
    spare_rows = tiled.rows - (_FEW_ROWS + 1)
    is_thin = not tiled.is_packed and kernel.indexer.is_negative(spare_rows)
    if isinstance(is_thin, bool):
        (_ThinMatMul(kernel, node) if is_thin else tiled).emit()
        return
    with kernel.builder.when(is_thin):
        _ThinMatMul(kernel, node).emit()
    thin_tasks = kernel.tasks
    with kernel.builder.when(~is_thin):
        tiled.emit()
    # The number of tasks is a symbolic size, so it is chosen by arithmetic and not by a branch.
    tiled_tasks, one_if_thin = kernel.tasks, exceeds(0, spare_rows)
    kernel.tasks = tiled_tasks + (thin_tasks - tiled_tasks) * one_if_thin


def _run_length(left: Value) -> int | None:
    """If a row joins several axes, as a window's does: how many terms are copied in one sweep."""
    rows = behind(left, ops.Cast)
    if not isinstance(rows.op, ops.Reshape):
        return None
    joined_sizes = [size for size in rows.operands[0].shape if size != 1]
    depth, run = rows.shape[-1], joined_sizes[-1] if joined_sizes else 1
    if not isinstance(depth, int) or not isinstance(run, int) or not 1 < run < depth or depth % run:
        return None
    while run > _BLOCK_DEPTH and run % 2 == 0:
        run //= 2
    return run if run <= _BLOCK_DEPTH else None


class _MatMul(ProductShape):
    """Multiplies with the register tiles."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        super().__init__(node)
        self.kernel = kernel
        self.left, self.right = node.inputs
        self.accumulator = node.output.dtype
        #: The terms of a row that are copied in one sweep, if those are fewer than all.
        self.run = _run_length(self.left)
        if self.is_packed:
            stored, width = self.right.dtype, int(self.right.shape[-1])
        else:  # The panels are copies, which are widened on the way.
            stored, width = self.accumulator, panel_width(kernel.target, self.accumulator)
        self.tiling = Tiling(kernel.target, self.rows, self.accumulator, stored, width)
        if isinstance(node.op, ops.Int4MatMul):
            self.tiling = Int4Tiling(kernel, self.rows, node.op.group_size, width, _BLOCK_DEPTH)
            if self.run and _BLOCK_DEPTH % self.run:  # Its blocks must hold whole groups.
                self.run = None
        whole_runs = _BLOCK_DEPTH - _BLOCK_DEPTH % (self.run or 1)
        self.block_depth = int(min(whole_runs, dims.bounds(self.depth)[1]))

    def _left(self, batch: Index) -> Operand:
        return Operand(self.kernel, self.left, self.accumulator, partial(self.left_index, batch))

    def _right(self, batch: Index) -> Operand:
        matrix = self.right_matrix(batch)
        return Operand(self.kernel, self.right, self.accumulator, lambda k, n: (*matrix, k, n))

    def _block_shape(self, any_batch: Index) -> tuple[int, int]:
        """The most rows of a task, and its groups of panels. Larger blocks pay for copies."""
        rows = _BLOCK_ROWS if self.is_packed else _BLOCK_ROWS_FOR_COPIED_PANELS
        left, (fewest, most) = self._left(any_batch), dims.bounds(self.rows)
        is_row_major = left.is_row_major(self.rows, self.depth)
        is_widened = self.left.dtype is not self.accumulator
        if not is_row_major or (is_widened and fewest > _FEW_ROWS):
            return rows, _GROUPS_FOR_COPIED_ROWS
        if is_widened and most > _FEW_ROWS:
            return rows, _GROUPS_FOR_WIDENED_ROWS
        return rows, _GROUPS_IF_SHALLOW if self.block_depth <= _SHALLOW else 1

    def emit(self) -> None:
        kernel, tiling = self.kernel, self.tiling
        most_rows, groups = self._block_shape(kernel.indexer.variables.over(self.batch))
        all_groups = dims.bounds(dims.ceil_divide(self.columns, tiling.group_width))[1]
        self.block_columns = int(min(groups, all_groups)) * tiling.group_width
        row_blocks, block_rows = tiling.row_blocks(most_rows)
        self.most_rows = int(min(most_rows, dims.bounds(self.rows)[1]))
        *place, row_block, column_block = kernel.split_into_tasks(
            *self.batch, row_blocks, dims.ceil_divide(self.columns, self.block_columns)
        )
        batch, rows = tuple(place), kernel.block(self.rows, block_rows, row_block)
        columns = kernel.block(self.columns, self.block_columns, column_block)
        if self._goes_straight_to_memory():
            corner = self.index(batch, rows.start, columns.start)
            product = Matrix(kernel.address(self.node.output, corner), kernel.value(self.columns))
            self._sum_blocks(batch, rows, columns, Span.whole(1), product)
        else:
            self._finish(batch, rows, columns, self._product(batch, rows, columns))

    def _goes_straight_to_memory(self) -> bool:
        """Whether the tiles can store the result themselves, which hides the stores' misses."""
        is_whole = self.columns % self.tiling.group_width == 0
        is_one_block = dims.bounds(self.depth)[1] <= self.block_depth
        return self.node is self.kernel.root and is_whole and is_one_block

    def _finish(self, batch: Index, rows: Span, columns: Span, product: Ptr) -> None:
        """Passes the task's block through the epilogue."""
        kernel = self.kernel
        cost = sum(map(cost_of, kernel.graph.nodes))
        with kernel.each(rows) as row:
            line = kernel.pointer(product, (row - rows.start) * self.block_columns)

            def finish(lanes: Lanes) -> None:
                value = lanes.load(line).to(self.accumulator)
                index = self.index(batch, row, lanes.position)
                kernel.write_from(self.node, index, value, lanes.mask)

            kernel.sweep(columns, kernel.width_for(cost, self.columns), finish)

    def _product(self, batch: Index, rows: Span, columns: Span) -> Ptr:
        """Sums the task's block over the whole depth, and gives where it is."""
        kernel, size = self.kernel, self.most_rows * self.block_columns
        product = kernel.scratch(self.accumulator, size)
        block = Matrix(product, kernel.value(self.block_columns))
        # Even with no depth there is one block, which sets the product to zero.
        blocks = dims.maximum(dims.ceil_divide(self.depth, max(self.block_depth, 1)), 1)
        if self.accumulator is not DType.float32 or dims.bounds(blocks)[1] <= _MOST_NARROW_BLOCKS:
            self._sum_blocks(batch, rows, columns, Span.whole(blocks), block)
            return product
        totals = kernel.scratch(DType.float64, size)
        with kernel.each(dims.ceil_divide(blocks, _MOST_NARROW_BLOCKS)) as run:
            some_blocks = kernel.block(blocks, _MOST_NARROW_BLOCKS, run)
            self._sum_blocks(batch, rows, columns, some_blocks, block)
            used = kernel.value(rows.length) * self.block_columns
            with kernel.builder.loop(0, used, kernel.width) as i:
                earlier = (kernel.value(run) > 0).select((totals + i).load(kernel.width), 0)
                (totals + i).store(earlier + (product + i).load(kernel.width).to(DType.float64))
        return totals

    def _sum_blocks(
        self, batch: Index, rows: Span, columns: Span, blocks: Span, product: Matrix
    ) -> None:
        kernel, value = self.kernel, self.kernel.value
        with kernel.each(blocks) as block:
            depth = kernel.block(self.depth, self.block_depth, block)
            left = self._rows(self._left(batch), rows, depth)
            is_later = value(block) > value(blocks.start)
            self._multiply(batch, (rows, depth, columns), left, product, is_later)

    def _multiply(
        self, batch: Index, block: tuple[Span, Span, Span], left: Matrix, product: Matrix, adds: Val
    ) -> None:
        (rows, depth, columns), value = block, self.kernel.value
        sizes = value(rows.length), value(columns.length), value(depth.length)
        panels = self._panels(batch, depth, columns)
        self.tiling.multiply(self.kernel.builder, BlockProduct(*sizes, left, panels, product, adds))

    def _rows(self, left: Operand, rows: Span, depth: Span) -> Matrix:
        if left.is_in_place(self.rows, self.depth):
            return left.in_place(rows, depth)
        # The last vector of a run may reach past the end of its row.
        stride = dims.round_up(self.block_depth, self.kernel.width) + self.kernel.width
        scratch = self.kernel.scratch(self.accumulator, self.most_rows * stride)
        return left.copy_rows(rows, depth, scratch, stride, self.run)

    def _panels(self, batch: Index, depth: Span, columns: Span) -> Matrix:
        kernel, width = self.kernel, self.tiling.width
        right = self._right(batch)
        if self.is_packed:
            corner = (*right.index(*self.tiling.locate(depth.start, columns.start)), 0)
            start = kernel.address(self.right, corner)
            return Matrix(start, kernel.value(dims.product(self.right.shape[-2:])))
        scratch = kernel.scratch(self.accumulator, self.block_depth * self.block_columns)
        return right.copy_panels(depth, columns, scratch, self.block_depth, width)


class _ThinMatMul(_MatMul):
    """Multiplies a few rows with a right operand that is read where it lies, in long runs."""

    def _block_shape(self, any_batch: Index) -> tuple[int, int]:
        if self._right(any_batch).is_column_major(self.depth, self.columns):
            self.run, self.block_depth = None, int(min(_THIN_RUN, dims.bounds(self.depth)[1]))
            return _FEW_ROWS, 1
        columns = min(dims.bounds(self.columns)[1] / _THIN_BLOCKS, _THIN_RUN)
        return _FEW_ROWS, max(1, math.ceil(columns / self.tiling.group_width))

    def _goes_straight_to_memory(self) -> bool:
        return False

    def _multiply(
        self, batch: Index, block: tuple[Span, Span, Span], left: Matrix, product: Matrix, adds: Val
    ) -> None:
        kernel, b, dtype = self.kernel, self.kernel.builder, self.accumulator
        (rows, depth, columns), right = block, self._right(batch)
        # The block is summed by itself first, so that no chain of additions grows long.
        sums = Matrix(kernel.scratch(dtype, _FEW_ROWS * self.block_columns), product.stride)
        count = kernel.value(rows.length)
        used = kernel.value(dims.round_up(columns.length, 2 * kernel.width))
        with b.loop(0, count) as row:
            sums.row(row).fill(0, used, b.constant(0, dtype, kernel.width))
        add_to = _by_columns if right.is_column_major(depth.extent, columns.extent) else _by_rows
        add_to(rows.length, depth, columns, left, right, sums)
        with b.loop(0, count) as row, b.loop(0, used, kernel.width) as offset:
            new, place = (matrix.row(row) + offset for matrix in (sums, product))
            place.store(adds.select(place.load(kernel.width), 0) + new.load(kernel.width))


def _in_groups(kernel: Kernel, span: Span, body: Callable[[list[Size]], None]) -> None:
    """Runs `body` on the indices of `span`: one for each stream at a time, then the rest."""
    whole = span.length // _STREAMS
    if whole != 0:
        with kernel.each(whole) as group:
            first = span.start + group * _STREAMS
            body([kernel.bind(first + i, span.extent) for i in range(_STREAMS)])
    if any(edge % _STREAMS != 0 for edge in (span.start, span.extent)):
        with kernel.each(Span(span.extent, span.start + whole * _STREAMS, span.stop)) as last:
            body([last])


def _by_rows(
    rows: Size, depth: Span, columns: Span, left: Matrix, right: Operand, product: Matrix
) -> None:
    """Adds multiples of the rows of `right` to each row of the product."""
    kernel, value = right.kernel, right.kernel.value

    def add_rows(terms: list[Size]) -> None:
        def add(lanes: Lanes) -> None:
            vectors = [right.at(k, lanes.position, lanes.mask) for k in terms]
            with kernel.each(rows) as row:
                factors = left.row(value(row))
                place = lanes.address_in(product.row(value(row)))
                total = place.load(lanes.width)
                for k, vector in zip(terms, vectors, strict=True):
                    factor = factors[value(k - depth.start)]
                    total = kernel.builder.fma(factor, vector, total)
                place.store(total)

        kernel.sweep(columns, 2 * kernel.width, add)

    _in_groups(kernel, depth, add_rows)


def _by_columns(
    rows: Size, depth: Span, columns: Span, left: Matrix, right: Operand, product: Matrix
) -> None:
    """Takes the dot product of each row with each column of `right`."""
    kernel, b, value = right.kernel, right.kernel.builder, right.kernel.value
    width = 2 * kernel.width

    def add_columns(chosen: list[Size]) -> None:
        with kernel.each(rows) as row:

            def add(lanes: Lanes, totals: list[Val]) -> list[Val]:
                active = lanes.mask and lanes.mask.lanes
                x = lanes.address_in(left.row(value(row))).load(width, active)
                sums = [
                    b.fma(x, right.at(lanes.position, column, lanes.mask), total)
                    for column, total in zip(chosen, totals, strict=True)
                ]
                return sums if active is None else list(map(active.select, sums, totals))

            zeros = [b.constant(0, product.start.dtype, width)] * len(chosen)
            for column, total in zip(chosen, kernel.fold(depth, width, zeros, add), strict=True):
                dot = total.fold(operator.add)
                place = kernel.pointer(product.row(value(row)), column - columns.start)
                place.store(place.load() + dot)

    _in_groups(kernel, columns, add_columns)
