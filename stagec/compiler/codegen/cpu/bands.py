"""Long reductions whose lanes lie along an axis that stays, such as the sums of columns.

Walking down each column would touch a new cache line and a new page at every step. So a task keeps
the totals of a strip of columns in scratch memory, and adds one band of rows at a time to them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.grid import claim_block
from stagec.compiler.codegen.cpu.kernel import MOST_VECTORS, Kernel, Lanes
from stagec.compiler.codegen.cpu.reduction import Reduction
from stagec.compiler.codegen.kernel.axes import Span, count_of, index_along, with_axes
from stagec.compiler.codegen.kernel.reads import Reads
from stagec.compiler.codegen.kernel.row_axes import terms_per_result
from stagec.compiler.codegen.numerics.accumulator import Accumulator
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, replace_axis

#: The rows of a band. Each is a stream that the CPU's prefetcher has to follow.
_BAND = 8
#: A strip is at least this wide, and several times that if there are tasks enough.
_LEAST_COLUMNS = 256
_MOST_WIDENING = 4


class Bands:
    """A kernel whose reductions give one result for each point of its `rows` and `columns`."""

    def __init__(
        self, kernel: Kernel, reads: Reads, rows: Sequence[int], columns: Sequence[int], cost: Size
    ) -> None:
        self.kernel, self.reads, self.rows, self.columns = kernel, reads, rows, columns
        self.shape = reads.domain.shape
        height, length = count_of(self.shape, rows), count_of(self.shape, columns)
        least = dims.multiply(dims.minimum(height, _MOST_WIDENING), _LEAST_COLUMNS)
        self.block = claim_block(kernel, height, length, kernel.width * MOST_VECTORS, cost, least)
        self._finished: dict[Value, tuple[Accumulator, Ptr]] = {}

    def emit(self, reductions: Sequence[Node], serial: Sequence[int]) -> None:
        """Runs the reductions, and then writes the results along the `serial` axes."""
        with self.kernel.each(self.block.rows) as row:
            index = index_along(self.shape, self.rows, row)
            for node in reductions:
                self._reduce(node, index)
            self._write(index, serial)

    def _reduce(self, node: Node, index: Index) -> None:
        kernel = self.kernel
        reduction = Reduction(kernel, node, self.reads.index_at(node.output, index))
        overall = reduction.accumulator(terms_per_result(node))
        within = reduction.accumulator_within(overall)
        totals = kernel.scratch(overall.dtype, self.block.most_columns)
        totals.fill(0, kernel.indexer.value(self.block.most_columns), overall.start(kernel.width))

        def add_band(outer: Size, band: Span, point: Index, lanes: Lanes) -> None:
            *others, last = reduction.axes
            at = with_axes(self.reads.index_at(node.output, point), reduction.shape, others, outer)

            def add(row: Lanes, carried: list[Val]) -> list[Val]:
                element = reduction.element(replace_axis(at, last, row.position), lanes.mask)
                return [within.add(carried[0], element)]

            (subtotal,) = kernel.fold(band, 1, [within.start(lanes.width)], add)
            total = kernel.pointer(totals, lanes.offset)
            total.store(overall.add(total.load(lanes.width), subtotal))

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
        self,
        index: Index,
        shape: Shape,
        axes: Sequence[int],
        vectors: int,
        body: Callable[[Size, Span, Index, Lanes], None],
    ) -> None:
        """Sweeps the strip for each position along `axes[:-1]`, and each band of the last axis."""
        kernel, length = self.kernel, count_of(shape, axes[-1:])
        with (
            kernel.each(Span.whole(count_of(shape, axes[:-1]))) as outer,
            kernel.each(Span.whole(dims.ceil_divide(length, _BAND))) as number,
        ):
            band = kernel.block(length, _BAND, number)

            def visit(lanes: Lanes, _: list[Val]) -> list[Val]:
                for value, (accumulator, totals) in self._finished.items():
                    total = kernel.pointer(totals, lanes.offset)
                    loaded = total.load(kernel.indexer.width(lanes.position))
                    kernel.elements.given[value] = accumulator.finish(loaded)
                body(outer, band, with_axes(index, self.shape, self.columns, lanes.position), lanes)
                return []

            kernel.fold_unrolled(self.block.columns, vectors, [], visit)
