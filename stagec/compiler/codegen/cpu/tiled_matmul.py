"""Matmuls, and so convolutions, by register tiles and with their epilogues.

A task owns a block of the result. It sums that in scratch memory over blocks of the depth, then
passes it through the epilogue while it is in cache. Operands are read where they lie if the tiles
can do that, and are otherwise evaluated into scratch memory a block at a time.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.dot_tilings import dot_tiling
from stagec.compiler.codegen.cpu.grid import NEEDED_TASKS, Cut, own_block
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, Runs
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.compiler.codegen.cpu.windows import MOST_RUNS, WindowTables
from stagec.compiler.passes.packing import panel_width
from stagec.compiler.passes.patterns import behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

#: The fewest rows of a task: a panel is fetched for them, or else copied or expanded.
_FEWEST_ROWS, _FEWEST_ROWS_FOR_COPIED_PANELS = 24, 192
#: The same for a matrix unit, which multiplies many rows in the time that a panel takes to arrive.
_FEWEST_ROWS_FOR_MATRIX_UNIT = 128
#: Panels that had to be copied are used for up to this many blocks of rows.
_BLOCKS_FOR_COPIED_PANELS = 4
#: A task has at least about this many multiply-adds.
_LEAST_WORK = 1 << 18
#: A task takes two groups of panels if the product is this shallow, as its stores gain from longer
#: rows. So it does if there are this many groups, and its rows are then fetched half as often.
_SHALLOW, _MANY_GROUPS = 128, 16
#: Rows that had to be copied are used for this many groups of panels.
_GROUPS_FOR_COPIED_ROWS = 4
#: The same for rows that are only widened, if they may be few. A few are next to free to widen.
_GROUPS_FOR_WIDENED_ROWS = 2
#: A float32 sum over more blocks of the depth than this would drift, so float64 takes over.
MOST_NARROW_BLOCKS = 64
#: Up to this many rows count as few.
FEW_ROWS = 8


def _run_length(left: Value, most: int) -> int | None:
    """If a row joins several axes, as a window's does: the terms of a run, up to `most`."""
    rows = behind(left, ops.Cast)
    if not isinstance(rows.op, ops.Reshape):
        return None
    joined_sizes = [size for size in rows.operands[0].shape if size != 1]
    depth, run = rows.shape[-1], joined_sizes[-1] if joined_sizes else 1
    if not isinstance(depth, int) or not isinstance(run, int) or not 1 < run < depth or depth % run:
        return None
    longest = next(part for part in range(min(run, most), 0, -1) if run % part == 0)
    return longest if longest == run or longest >= most // 8 else None


class TiledMatMul(ProductShape):
    """Multiplies with the register tiles."""

    #: Whether windows may be read through tables of addresses.
    reads_tables = True
    #: Columns are cut until each thread has this many tasks.
    needed_tasks = NEEDED_TASKS

    def __init__(self, kernel: Kernel, node: Node) -> None:
        super().__init__(node)
        self.kernel, self.blocking = kernel, blocking_for(kernel.target)
        self.left, self.right = node.inputs
        self.accumulator = node.output.dtype
        self.tiling = self._choose_tiling()
        most_depth = self._most_depth()
        #: The terms of a row that lie side by side, if those are fewer than all.
        self.run = _run_length(self.left, most_depth)
        expands = self.tiling.expands
        # A run must hold whole words, and a block that is expanded whole groups.
        if self.run and (self.run % self.tiling.terms or (expands and most_depth % self.run)):
            self.run = None
        #: The form in which the tiles read the left operand.
        self.form = Matrix if expands else self._choose_form()
        if self.run:
            runs = most_depth // self.run
            most_depth = self.run * (min(runs, MOST_RUNS) if self.form is Runs else runs)
        self.block_depth = int(min(most_depth, dims.bounds(self.depth)[1]))

    def _choose_tiling(self) -> Tiling:
        kernel, op, dtype = self.kernel, self.node.op, self.accumulator
        if not self.is_packed:  # The panels are copies, which are widened on the way.
            return Tiling(kernel.target, self.rows, dtype, dtype, panel_width(kernel.target, dtype))
        row = int(self.right.shape[-1])
        if isinstance(op, ops.DotMatMul):
            terms, size = op.dot.terms, dims.product([self.rows, self.depth, self.columns])
            return dot_tiling(kernel, self.rows, op.instruction, row // terms, size // terms)
        return Tiling(kernel.target, self.rows, dtype, self.right.dtype, row)

    def _most_depth(self) -> int:
        return self.blocking.depth * self.tiling.terms

    def _choose_form(self) -> type[Rows]:
        left = self._left(self.kernel.indexer.variables.over(self.batch))
        if not self.reads_tables or left.is_in_place(self.rows, self.depth):
            return Matrix
        return self._tables(left).best_form() or Matrix

    def _tables(self, left: Operand) -> WindowTables:
        return WindowTables(left, self.rows, self.depth, self.run)

    def _left(self, batch: Index) -> Operand:
        index = partial(self.left_index, batch)
        return Operand(self.kernel, self.left, self.tiling.factors, index, self.tiling.terms)

    def _right(self, batch: Index) -> Operand:
        matrix = self.right_matrix(batch)
        return Operand(self.kernel, self.right, self.accumulator, lambda k, n: (*matrix, k, n))

    def _block_shape(self, any_batch: Index) -> tuple[int, int]:
        """The most rows of a task, and its groups of panels. Larger blocks pay for copies."""
        rows = self.blocking.rows * (1 if self.is_packed else _BLOCKS_FOR_COPIED_PANELS)
        left, (fewest, most) = self._left(any_batch), dims.bounds(self.rows)
        is_row_major = self.form is not Matrix or left.is_row_major(self.rows, self.depth)
        is_widened = self.left.dtype is not self.tiling.factors
        if self.tiling.has_matrix_unit or not is_row_major or (is_widened and fewest > FEW_ROWS):
            return rows, _GROUPS_FOR_COPIED_ROWS
        if is_widened and most > FEW_ROWS:
            return rows, _GROUPS_FOR_WIDENED_ROWS
        is_wide = dims.bounds(self.columns)[0] >= _MANY_GROUPS * self.tiling.group_width
        return rows, 2 if (self.is_packed and is_wide) or self.block_depth <= _SHALLOW else 1

    def _own_block(self) -> tuple[Index, Span, Span]:
        kernel, tiling = self.kernel, self.tiling
        most_rows, groups = self._block_shape(kernel.indexer.variables.over(self.batch))
        most_rows = int(dims.round_up(most_rows, tiling.height))
        all_groups = dims.bounds(dims.ceil_divide(self.columns, tiling.group_width))[1]
        self.block_columns = int(min(groups, all_groups)) * tiling.group_width
        #: A band's rows would compete for a few sets of the cache, if they were not spaced out.
        self.product_stride = self.block_columns + kernel.width * tiling.has_matrix_unit
        self.most_rows = int(min(most_rows, dims.bounds(self.rows)[1]))
        depth = max(dims.bounds(self.depth)[1], 1)
        row_work = depth * max(min(self.block_columns, dims.bounds(self.columns)[1]), tiling.width)
        is_ready = self.is_packed and not tiling.expands
        fewest_rows = _FEWEST_ROWS if is_ready else _FEWEST_ROWS_FOR_COPIED_PANELS
        fewest_rows = _FEWEST_ROWS_FOR_MATRIX_UNIT if tiling.has_matrix_unit else fewest_rows
        fewest_rows = max(fewest_rows, int(_LEAST_WORK // row_work))
        # A short tile stores a whole group of panels, and an expansion fills one.
        in_groups = self._goes_straight_to_memory() or tiling.expands
        unit = tiling.group_width if in_groups else 2 * kernel.width
        column_work = depth * max(min(fewest_rows, self.most_rows), FEW_ROWS)
        fewest_columns = max(unit, int(_LEAST_WORK // column_work))
        return own_block(
            kernel,
            self.batch,
            Cut(self.rows, tiling.height, fewest_rows, most_rows),
            Cut(self.columns, unit, fewest_columns, self._task_columns()),
            self.needed_tasks,
        )

    def _task_columns(self) -> Size:
        """The most columns of a task. Only for a single row may they exceed `block_columns`."""
        return self.block_columns

    def emit(self) -> None:
        kernel, (batch, rows, columns) = self.kernel, self._own_block()
        if self._goes_straight_to_memory():
            corner = self.index(batch, rows.start, columns.start)
            product = Matrix(kernel.address(self.node.output, corner), kernel.value(self.columns))
            self._sum_blocks(batch, rows, columns, Span.whole(1), product)
        else:
            self._finish(batch, rows, columns, self._product(batch, rows, columns))

    def _goes_straight_to_memory(self) -> bool:
        """Whether the tiles can store the result themselves, which hides the stores' misses."""
        if self.tiling.has_matrix_unit:  # It would wait for each store.
            return False
        is_whole = self.columns % self.tiling.group_width == 0
        is_one_block = dims.bounds(self.depth)[1] <= self.block_depth
        return self.node is self.kernel.root and is_whole and is_one_block

    def _finish(self, batch: Index, rows: Span, columns: Span, product: Ptr) -> None:
        """Passes the task's block through the epilogue."""
        kernel = self.kernel
        with kernel.each(rows) as row:
            line = kernel.pointer(product, (row - rows.start) * self.product_stride)

            def finish(lanes: Lanes) -> None:
                value = lanes.load(line).to(self.accumulator)
                index = self.index(batch, row, lanes.position)
                kernel.write_from(self.node, index, value, lanes.mask)

            kernel.sweep(columns, kernel.width_for(kernel.cost, self.columns), finish)

    def _product(self, batch: Index, rows: Span, columns: Span) -> Ptr:
        """Sums the task's block over the whole depth, and gives where it is."""
        kernel = self.kernel
        size = max(self.most_rows * self.product_stride, int(dims.bounds(self._task_columns())[1]))
        product = kernel.scratch(self.accumulator, size)
        block = Matrix(product, kernel.value(self.product_stride))
        # Even with no depth there is one block, which sets the product to zero.
        blocks = dims.maximum(dims.ceil_divide(self.depth, max(self.block_depth, 1)), 1)
        if self.accumulator is not DType.float32 or dims.bounds(blocks)[1] <= MOST_NARROW_BLOCKS:
            self._sum_blocks(batch, rows, columns, Span.whole(blocks), block)
            return product
        totals = kernel.scratch(DType.float64, size)
        with kernel.each(dims.ceil_divide(blocks, MOST_NARROW_BLOCKS)) as run:
            some_blocks = kernel.block(blocks, MOST_NARROW_BLOCKS, run)
            self._sum_blocks(batch, rows, columns, some_blocks, block)
            used = kernel.value(rows.length) * self.product_stride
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
        self, batch: Index, block: tuple[Span, Span, Span], left: Rows, product: Matrix, adds: Val
    ) -> None:
        (rows, depth, columns), value = block, self.kernel.value
        b, panels = self.kernel.builder, self._panels(batch, depth, columns)
        count, sizes = value(rows.length), (value(columns.length), value(depth.length))
        if self.is_packed or self.most_rows <= self.blocking.rows:
            self.tiling.multiply(b, BlockProduct(count, *sizes, left, panels, product, adds))
            return
        with b.loop(0, count, self.blocking.rows) as first:
            some = (count - first).minimum(self.blocking.rows)
            own_rows, sums = left.from_row(first), product.from_row(first)
            self.tiling.multiply(b, BlockProduct(some, *sizes, own_rows, panels, sums, adds))

    def _rows(self, left: Operand, rows: Span, depth: Span) -> Rows:
        if self.form is not Matrix:
            return self._tables(left).fill(self.form, rows, depth, self.most_rows, self.block_depth)
        if left.is_in_place(self.rows, self.depth):
            return left.in_place(rows, depth)
        # The last vector of a run may reach past the end of its row.
        unit = max(self.kernel.width, self.tiling.terms)
        stride = dims.round_up(self.block_depth, unit) + unit
        scratch = self.kernel.scratch(left.dtype, self.most_rows * stride)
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
