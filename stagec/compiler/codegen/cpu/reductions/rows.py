"""Reductions whose vectors lie along a row, such as those of a softmax over the last axis."""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.elemental import SavedRow
from stagec.compiler.codegen.common.reads import RowAxes, passes_of
from stagec.compiler.codegen.common.sizes import count_of, index_along, with_axes
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly
from stagec.compiler.codegen.cpu.reductions.folds import Fold
from stagec.compiler.codegen.math.reductions import Accumulator
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, flatten_index

#: A value that costs this much is saved between passes over a row, not computed again.
_WORTH_SAVING = 16


class Rows:
    """Finishes each row before it begins the next. One row costs `cost`."""

    def __init__(self, kernel: Kernel, axes: RowAxes, cost: Size) -> None:
        self.kernel, self.axes, self.cost = kernel, axes, cost
        self.reads, self.shape = axes.reads, axes.shape

    def emit(self) -> None:
        self.save_costly_values(rows=1)
        kernel, shared = self.kernel, self.axes.shared
        with kernel.each(split_evenly(kernel, count_of(self.shape, shared), self.cost)) as row:
            index = index_along(self.shape, shared, row)
            for node in self.axes.reductions:
                accumulator, totals = self.reduce(node, index, rows_ahead=1)
                result = accumulator.finish(totals.fold(accumulator.combine))
                kernel.elements.given[node.output] = result
                self.axes.derive_statistics(kernel.elements, index)
            self.write(index, vectors=1)

    def reduce(self, node: Node, index: Index, rows_ahead: int) -> tuple[Accumulator, Val]:
        """The totals whose lanes make the result of `node` for the row at `index`."""
        kernel, reads = self.kernel, self.reads

        def prefetch(place: Index) -> None:
            """Asks for this row of the result and a later one of the operands."""
            offset = flatten_index(place, self.shape)
            for value in kernel.graph.results:
                kernel.indexer.prefetch(kernel.memory[value], offset)
            later = offset + rows_ahead * count_of(self.shape, self.axes.serial)
            for value in kernel.graph.parameters:
                if value.shape == self.shape:
                    kernel.indexer.prefetch(kernel.memory[value], later)

        # Memory is idle during the last reduction, which finds its row in the cache.
        is_last = node is self.axes.reductions[-1] and node.inputs[0].shape == self.shape
        at = reads.index_at(node.output, index)
        vectors = kernel.vectors_for(reads.cost_of_pass(node))
        fold = Fold(kernel, node, at)
        found = fold.across(at, reads.inner_axes(node), vectors, prefetch if is_last else None)
        for row in kernel.elements.saved_rows.values():
            row.is_complete = row.is_written
        return found

    def write(self, index: Index, vectors: int) -> None:
        """Writes the results of the row at `index`, so many `vectors` at a time."""
        kernel, inner = self.kernel, self.reads.inner_run(self.axes.serial)
        outer = [axis for axis in self.axes.serial if axis not in inner]
        with kernel.each(count_of(self.shape, outer)) as position:
            index = with_axes(index, self.shape, outer, position)

            def write(lanes: Lanes) -> None:
                kernel.write(with_axes(index, self.shape, inner, lanes.position), lanes.mask)

            kernel.sweep(count_of(self.shape, inner), kernel.width * vectors if inner else 1, write)

    def save_costly_values(self, rows: int) -> None:
        """Makes room for `rows` of each costly value that passes share, as softmax's powers."""
        if len(self.axes.serial) != 1:
            return
        (axis,), variables = self.axes.serial, self.axes.variables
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
            if value.shape != self.shape or list(self.reads.indices[value]) != [variables]:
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
                memory = self.kernel.scratch(value.dtype.widened, rows * room)
                self.kernel.elements.saved_rows[value] = SavedRow(memory, axis)
                costs[value] = 0
