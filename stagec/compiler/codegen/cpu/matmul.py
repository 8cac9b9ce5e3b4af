"""The generator of matmuls: by register tiles, unless the product is thin.

A product is thin if it has a few rows and its right operand is no weight. Copying that operand into
panels would take longer than the product, so it is read once, in the order of its memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, exceeds
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix, Rows
from stagec.compiler.codegen.cpu.streamed_matmul import StreamedMatMul
from stagec.compiler.codegen.cpu.tiled_matmul import FEW_ROWS, TiledMatMul
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index

#: A thin product reads runs of up to this many elements, and has at least this many tasks.
_THIN_RUN, _THIN_BLOCKS = 2048, 2
#: A thin product reads this many rows or columns of its right operand at a time.
_STREAMS = 4


def emit_matmul(kernel: Kernel, node: Node) -> None:
    tiled = StreamedMatMul(kernel, node)
    spare_rows = tiled.rows - (FEW_ROWS + 1)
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


class _ThinMatMul(TiledMatMul):
    """Multiplies a few rows with a right operand that is read where it lies, in long runs."""

    reads_tables = False
    needed_tasks = 1  # More would shorten the runs.

    def _block_shape(self, any_batch: Index) -> tuple[int, int]:
        if self._right(any_batch).is_column_major(self.depth, self.columns):
            self.run, self.block_depth = None, int(min(_THIN_RUN, dims.bounds(self.depth)[1]))
            return FEW_ROWS, 1
        columns = min(dims.bounds(self.columns)[1] / _THIN_BLOCKS, _THIN_RUN)
        return FEW_ROWS, max(1, math.ceil(columns / self.tiling.group_width))

    def _goes_straight_to_memory(self) -> bool:
        return False

    def _multiply(
        self, batch: Index, block: tuple[Span, Span, Span], left: Rows, product: Matrix, adds: Val
    ) -> None:
        assert isinstance(left, Matrix)
        kernel, b, dtype = self.kernel, self.kernel.builder, self.accumulator
        (rows, depth, columns), right = block, self._right(batch)
        # The block is summed by itself first, so that no chain of additions grows long.
        sums = Matrix(kernel.scratch(dtype, FEW_ROWS * self.block_columns), product.stride)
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
