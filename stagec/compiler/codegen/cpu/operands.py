"""Brings a block of a contraction's operand into the form that the tiles read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.math.conversions import to_storage
from stagec.compiler.passes.patterns import behind
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import Index

#: How far the prefetches run ahead of a copy.
_ROWS_AHEAD = 6


@dataclass(frozen=True)
class Operand:
    """One matrix of a batch: `index(row, column)` is its element's index in `value`.

    Its elements are multiplied as `dtype`, which may be wider than their own.
    """

    kernel: Kernel
    value: Value
    dtype: DType
    index: Callable[[Size, Size], Index]
    #: The tiles read so many elements of a row as one word.
    terms: int = 1

    def at(self, row: Size, column: Size, mask: Mask | None = None) -> Val:
        return self.as_factor(self.kernel.elements.at(self.value, self.index(row, column), mask))

    def as_factor(self, element: Val) -> Val:
        return to_storage(element, self.dtype) if self.dtype.is_half else element.to(self.dtype)

    def is_in_place(self, rows: Size, columns: Size) -> bool:
        """Whether the tiles can read the matrix where it lies."""
        layout = self._layout(rows, columns) if self.value.dtype is self.dtype else None
        return layout is not None and layout[2] % self.terms == 0

    def is_row_major(self, rows: Size, columns: Size) -> bool:
        """Whether the matrix lies in memory, in contiguous rows that are evenly spaced."""
        return self._layout(rows, columns) is not None

    def in_place(self, rows: Span, columns: Span) -> Matrix:
        """The block where it lies."""
        layout = self._layout(rows.extent, columns.extent)
        assert layout is not None
        base, corner, stride = layout
        start = self.kernel.pointer(base, corner, rows.start * stride, columns.start)
        return Matrix(start, self.kernel.value(stride))

    def is_column_major(self, rows: Size, columns: Size) -> bool:
        """Whether the memory that the matrix is read from has contiguous columns."""
        stored = behind(self.value, ops.Cast)
        transposed = replace(self, value=stored, index=lambda row, column: self.index(column, row))
        return transposed.is_row_major(columns, rows)

    def _layout(self, rows: Size, columns: Size) -> tuple[Ptr, Size, Size] | None:
        row, column = self.kernel.indexer.variables.over((rows, columns))
        return self.kernel.elements.rows_in_memory(self.value, self.index(row, column), row, column)

    def copy_rows(
        self, rows: Span, columns: Span, scratch: Ptr, stride: Size, run: int | None = None
    ) -> Matrix:
        """The block, copied to `scratch` in rows of `stride`, which has room for whole vectors.

        If the columns are whole runs of `run`, each has a sweep of its own, within which the index
        needs no division.
        """
        kernel = self.kernel

        def copy(row: Size, first: Size, span: Span, target: Ptr) -> None:
            def copy_vector(lanes: Lanes) -> None:
                lanes.store(target, self.at(row, first + lanes.position, lanes.mask))

            kernel.sweep(span, kernel.width, copy_vector)

        with kernel.each(rows) as row:
            line = kernel.pointer(scratch, (row - rows.start) * stride)
            if run is None:
                copy(row, 0, columns, line)
            else:
                runs = Span(columns.extent // run, columns.start // run, columns.stop // run)
                with kernel.each(runs) as number:
                    first = number * run
                    target = kernel.pointer(line, first - columns.start)
                    copy(row, first, Span.whole(run), target)
        return Matrix(scratch, kernel.value(stride))

    def copy_panels(
        self, rows: Span, columns: Span, scratch: Ptr, height: Size, width: int
    ) -> Matrix:
        """The block, copied to `scratch` as panels of `width` columns and up to `height` rows."""
        kernel = self.kernel

        def copy(row: Size, lanes: Lanes) -> None:
            vector = self.at(row, lanes.position, lanes.mask).spread(width)
            line = (row - rows.start) * width
            kernel.pointer(scratch, lanes.offset * height, line).store(vector)

        def copy_panel(lanes: Lanes) -> None:
            with kernel.each(rows) as row:
                copy(row, lanes)

        if self.is_in_place(rows.extent, columns.extent):
            # Rows may lie pages apart, where the hardware does not fetch ahead.
            source = self.in_place(rows, columns)

            def copy_and_fetch(row: Size, lanes: Lanes) -> None:
                ahead = kernel.value(row - rows.start) + _ROWS_AHEAD
                lanes.address_in(source.row(ahead)).prefetch()
                copy(row, lanes)

            with kernel.each(rows) as row:
                kernel.sweep(columns, width, partial(copy_and_fetch, row))
        else:
            kernel.sweep(columns, width, copy_panel)
        return Matrix(scratch, kernel.value(height * width))
