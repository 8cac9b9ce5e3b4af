"""The generator of kernels with reductions: sums over any axes, pooling, softmax and norms.

Tasks share the axes that the reductions depend on, which are called the rows. For each row, the
reductions run one after another, and then the results along its other axes are written. The lanes
of a vector lie along one row if that is contiguous. Otherwise each lane has a row of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.elemental import SavedRow
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.reads import Reads, RowAxes, passes_of, terms_per_result
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, with_axes
from stagec.compiler.codegen.cpu.kernel import (
    MOST_VECTORS,
    Kernel,
    Lanes,
    distribute,
    split_into_blocks,
)
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS, Accumulator
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, flatten_index, replace_axis

#: A value that costs this much is saved between passes over a row, not computed again.
_WORTH_SAVING = 16
#: Up to this many terms, as in pooling, a vector of results is finished before the next begins.
_FEW_TERMS = 16
#: A row of this many steps is long enough to take several vectors in each.
_FEWEST_STEPS = 4
#: The rows of a band. Each is a stream that the CPU's prefetcher has to follow.
_BAND = 8
#: A strip is at least this wide, and several times that if there are tasks enough.
_LEAST_COLUMNS = 256
_MOST_WIDENING = 4

#: Gets a position along the outer axes, a band of the last axis, a point and its vector.
_OnBand = Callable[[Size, Span, Index, Lanes], None]


def emit_reductions(kernel: Kernel, reads: Reads, reductions: list[Node]) -> None:
    _Rows(kernel, reads, reductions).emit()


class _Rows(RowAxes):
    """The loops of a kernel with reductions."""

    def __init__(self, kernel: Kernel, reads: Reads, reductions: list[Node]) -> None:
        super().__init__(reads, reductions, kernel.width)
        self.kernel = kernel

    def emit(self) -> None:
        kernel, reads = self.kernel, self.reads
        cost = count_of(self.shape, self.serial) * reads.cost_of_pass(kernel.root)
        for node in self.reductions:
            cost = cost + terms_per_result(node) * reads.cost_of_pass(node)
        rows = [axis for axis in self.shared if axis not in self.columns]
        most_terms = max(dims.bounds(terms_per_result(node))[1] for node in self.reductions)
        if not self.columns:
            if len(self.serial) == 1:
                self._save_costly_values(self.serial[0])
            distribute(kernel, self.shape, rows, [], 1, cost, self._one_row)
        elif most_terms > _FEW_TERMS:
            _Bands(kernel, self, rows, cost).emit()
        else:
            width = kernel.width * kernel.vectors_for(reads.cost)
            is_wide = dims.bounds(count_of(self.shape, self.columns))[1] >= _FEWEST_STEPS * width
            width = width if is_wide else kernel.width
            distribute(kernel, self.shape, rows, self.columns, width, cost, self._row_in_each_lane)

    def _row_in_each_lane(self, index: Index, mask: Mask | None) -> None:
        kernel = self.kernel
        for node in self.reductions:
            at = self.reads.index_at(node.output, index)
            kernel.elements.given[node.output] = _Reduction(kernel, node, at).down(at, mask)
        with kernel.each(count_of(self.shape, self.serial)) as position:
            kernel.write(with_axes(index, self.shape, self.serial, position), mask)

    def _one_row(self, index: Index, mask: Mask | None) -> None:
        kernel, reads, elements = self.kernel, self.reads, self.kernel.elements
        for node in self.reductions:
            at = reads.index_at(node.output, index)
            vectors = kernel.vectors_for(reads.cost_of_pass(node))
            is_last = node is self.reductions[-1] and node.inputs[0].shape == self.shape
            elements.given[node.output] = _Reduction(kernel, node, at).across(
                at, reads.inner_axes(node), vectors, self._prefetch if is_last else None
            )
            for row in elements.saved_rows.values():
                row.is_complete = row.is_written
            self.derive_statistics(elements, index)
        inner = reads.inner_run(self.serial)
        outer = [axis for axis in self.serial if axis not in inner]
        with kernel.each(count_of(self.shape, outer)) as position:
            index = with_axes(index, self.shape, outer, position)

            def write(lanes: Lanes) -> None:
                kernel.write(with_axes(index, self.shape, inner, lanes.position), lanes.mask)

            width = kernel.width if inner else 1
            kernel.sweep(count_of(self.shape, inner), width, write)

    def _prefetch(self, index: Index) -> None:
        """Prefetches this row of the result and the next of the operands, while memory is idle."""
        kernel, offset = self.kernel, flatten_index(index, self.shape)
        for value in kernel.graph.results:
            kernel.indexer.prefetch(kernel.memory[value], offset)
        next_row = offset + count_of(self.shape, self.serial)
        for value in kernel.graph.parameters:
            if value.shape == self.shape:
                kernel.indexer.prefetch(kernel.memory[value], next_row)

    def _save_costly_values(self, axis: int) -> None:
        """Finds the last costly values that two passes share, such as softmax's exponentials."""
        graph, readers = self.kernel.graph, self.kernel.graph.readers()
        passes = passes_of(graph)
        # Under a pad or a concat, a pass computes only a part of the row.
        masked: set[Value] = set()
        for node in reversed(graph.nodes):
            if isinstance(node.op, ops.Pad | ops.Concat) or not masked.isdisjoint(node.outputs):
                masked.update(node.inputs)
        costs: dict[Value, int] = {}
        for node in graph.nodes[:-1]:
            value = node.output
            if value.shape != self.shape or list(self.reads.indices[value]) != [self.variables]:
                continue
            costs[value] = cost_of(node) + sum(costs.get(operand, 0) for operand in node.inputs)
            ends_sharing = any(
                isinstance(reader.op, ops.Reduce)
                or reader is self.kernel.root
                or passes[reader.output] != passes[value]
                for reader in readers[value]
            )
            is_shared = len(passes[value]) > 1 and value not in masked
            if is_shared and ends_sharing and costs[value] >= _WORTH_SAVING:
                room = dims.round_up(self.shape[axis], self.kernel.width)
                memory = self.kernel.scratch(value.dtype.widened, room)
                self.kernel.elements.saved_rows[value] = SavedRow(memory, axis)
                costs[value] = 0


class _Bands:
    """Long reductions in which each lane has its own result, such as the sums of columns.

    Walking down each column would touch a new cache line and a new page at every step. So a task
    keeps the totals of a strip of columns in scratch memory, and adds a band of rows at a time.
    """

    def __init__(self, kernel: Kernel, axes: RowAxes, rows: Sequence[int], cost: Size) -> None:
        self.kernel, self.axes, self.rows = kernel, axes, rows
        self.reads, self.shape, self.columns = axes.reads, axes.shape, axes.columns
        height, length = count_of(self.shape, rows), count_of(self.shape, self.columns)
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
        reduction = _Reduction(kernel, node, self.reads.index_at(node.output, index))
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


class _Reduction:
    """The elements that a reduction folds into its result at `index`.

    They form a box of `shape`, which is a part of the operand's if the reduction is partial.
    """

    def __init__(self, kernel: Kernel, node: Node, index: Index) -> None:
        assert isinstance(node.op, ops.Reduce)
        self.kernel, self.reducer, self.axes = kernel, node.op.reducer, node.op.axes
        (self.operand,) = node.inputs
        self.shape = self.operand.shape
        self._origin: Index = (0,) * len(index)
        if isinstance(node.op, ops.PartialReduce):
            axis = node.op.axis
            part = kernel.block(self.shape[axis], node.op.block, index[axis])
            self.shape = replace_axis(self.shape, axis, part.length)
            self._origin = replace_axis(self._origin, axis, part.start)

    def accumulator(self, steps: Size) -> Accumulator:
        return Accumulator(self.kernel.builder, self.reducer, self.operand.dtype, steps)

    def accumulator_within(self, overall: Accumulator) -> Accumulator:
        """The accumulator for a few steps. A product keeps the wide one, or it might overflow."""
        return overall if self.reducer == "prod" else self.accumulator(1)

    def element(self, index: Index, mask: Mask | None) -> Val:
        """The operand at an index whose reduced entries count from the corner of the box."""
        place = tuple(map(dims.add, index, self._origin))
        return self.kernel.elements.at(self.operand, place, mask)

    def down(self, index: Index, mask: Mask | None) -> Val:
        """One result for each lane of `index`."""
        accumulator = self.accumulator(count_of(self.shape, self.axes))

        def add(at: Index, total: Val) -> Val:
            return accumulator.add(total, self.element(at, mask))

        start = accumulator.start(self.kernel.indexer.width(*index))
        return accumulator.finish(self._fold_axes(self.axes, index, start, add))

    def across(
        self, index: Index, inner: list[int], vectors: int, prefetch: Callable[[Index], None] | None
    ) -> Val:
        """One result, with several `vectors` at a time along the `inner` axes.

        A long sum is cut into chunks, whose totals alone are added in float64.
        """
        kernel, length = self.kernel, count_of(self.shape, inner)
        outer = [axis for axis in self.axes if axis not in inner]
        step = kernel.width * vectors
        steps = count_of(self.shape, outer) * dims.ceil_divide(length, step)
        overall = self.accumulator(steps)
        within = self.accumulator_within(overall)
        in_chunks = within.dtype is not overall.dtype

        def add_span(at: Index, span: Span, total: Val) -> Val:
            def add(lanes: Lanes, total: Val) -> Val:
                place = with_axes(at, self.shape, inner, lanes.position)
                element = self.element(place, lanes.mask).spread(lanes.width)
                if prefetch is not None and lanes.mask is None:
                    prefetch(place)
                return within.add(total, lanes.masked(element, within.identity))

            return kernel.accumulate(span, kernel.width, total, add, unroll=vectors)

        def add_row(at: Index, total: Val) -> Val:
            if not in_chunks:
                return add_span(at, Span.whole(length), total)
            chunk = step * MOST_NARROW_STEPS

            def add_chunk(number: Lanes, total: Val) -> Val:
                span = kernel.block(length, chunk, number.position)
                return overall.add(total, add_span(at, span, within.start(kernel.width)))

            count = dims.ceil_divide(length, chunk)
            return kernel.accumulate(count, 1, total, add_chunk)

        start = overall.start(1 if in_chunks and not outer else kernel.width)
        totals = self._fold_axes(outer, index, start, add_row)
        return overall.finish(totals.fold(overall.combine))

    def _fold_axes(
        self, axes: Sequence[int], index: Index, total: Val, add: Callable[[Index, Val], Val]
    ) -> Val:
        if not axes:
            return add(index, total)

        def step(lanes: Lanes, total: Val) -> Val:
            at = replace_axis(index, axes[0], lanes.position)
            return self._fold_axes(axes[1:], at, total, add)

        return self.kernel.accumulate(self.shape[axes[0]], 1, total, step)
