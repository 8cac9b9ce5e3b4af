"""Long reductions in which each lane has its own result, such as the sums of columns.

Walking down each column would touch a new cache line and a new page at every step. So a task keeps
the totals of a strip of columns in scratch memory, and adds a band of rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.reads import RowAxes, terms_per_result
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, with_axes
from stagec.compiler.codegen.cpu.kernel import MOST_VECTORS, Kernel, Lanes, split_into_blocks
from stagec.compiler.codegen.cpu.reductions.folds import Fold
from stagec.compiler.codegen.math.reductions import Accumulator
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, replace_axis

#: The rows of a band. Each is a stream that the CPU's prefetcher has to follow.
_BAND = 8
#: A strip is at least this wide, and several times that if there are tasks enough.
_LEAST_COLUMNS = 256
_MOST_WIDENING = 4

#: Gets a position along the outer axes, a band of the last axis, a point and its vector.
_OnBand = Callable[[Size, Span, Index, Lanes], None]


class Bands:
    """Each column of a strip costs `cost`."""

    def __init__(self, kernel: Kernel, axes: RowAxes, cost: Size) -> None:
        self.kernel, self.axes = kernel, axes
        self.rows = [axis for axis in axes.shared if axis not in axes.columns]
        self.reads, self.shape, self.columns = axes.reads, axes.shape, axes.columns
        height, length = count_of(self.shape, self.rows), count_of(self.shape, self.columns)
        least = dims.minimum(height, _MOST_WIDENING) * _LEAST_COLUMNS
        width = kernel.width * MOST_VECTORS
        self.block = split_into_blocks(kernel, height, length, width, cost, least)
        self._finished: dict[Value, tuple[Accumulator, Ptr]] = {}

    def emit(self) -> None:
        """Runs the reductions, and then writes the results along the serial axes."""
        with self.kernel.each(self.block.rows) as row:
            index = index_along(self.shape, self.rows, row)
            for node in self.axes.reductions:
                self._reduce(node, index)
            self._write(index, self.axes.serial)

    def _reduce(self, node: Node, index: Index) -> None:
        kernel = self.kernel
        reduction = Fold(kernel, node, self.reads.index_at(node.output, index))
        overall = reduction.accumulator(terms_per_result(node))
        within = reduction.accumulator_within(overall)
        totals = kernel.scratch(overall.dtype, self.block.most_columns)
        totals.fill(0, kernel.value(self.block.most_columns), overall.start(kernel.width))

        def add_band(outer: Size, band: Span, point: Index, lanes: Lanes) -> None:
            *others, last = reduction.axes
            at = with_axes(self.reads.index_at(node.output, point), reduction.shape, others, outer)

            def add(row: Lanes, total: Val) -> Val:
                element = reduction.element(replace_axis(at, last, row.position), lanes.mask)
                return within.add(total, element)

            subtotal = kernel.accumulate(band, 1, within.start(lanes.width), add)
            lanes.store(totals, overall.add(lanes.load(totals), subtotal))

        vectors = kernel.vectors_for(self.reads.cost_of_pass(node))
        self._each_band(index, reduction.shape, reduction.axes, vectors, add_band)
        self._finished[node.output] = overall, totals

    def _write(self, index: Index, serial: Sequence[int]) -> None:
        def write_band(outer: Size, band: Span, point: Index, lanes: Lanes) -> None:
            point = with_axes(point, self.shape, serial[:-1], outer)
            with self.kernel.each(band) as row:
                self.kernel.write(with_axes(point, self.shape, serial[-1:], row), lanes.mask)

        self._each_band(index, self.shape, serial, 1, write_band)

    def _each_band(
        self, index: Index, shape: Shape, axes: Sequence[int], vectors: int, body: _OnBand
    ) -> None:
        """Sweeps the strip for each position along `axes[:-1]`, and each band of the last axis."""
        kernel, length = self.kernel, count_of(shape, axes[-1:])
        bands = dims.ceil_divide(length, _BAND)
        with kernel.each(count_of(shape, axes[:-1])) as outer, kernel.each(bands) as number:
            band = kernel.block(length, _BAND, number)

            def visit(lanes: Lanes) -> None:
                for value, (accumulator, totals) in self._finished.items():
                    loaded = lanes.address_in(totals).load(kernel.indexer.width(lanes.position))
                    kernel.elements.given[value] = accumulator.finish(loaded)
                body(outer, band, with_axes(index, self.shape, self.columns, lanes.position), lanes)

            kernel.sweep(self.block.columns, kernel.width, visit, unroll=vectors)
