"""Kernels with reductions: sums over any axes, pooling, softmax and norms.

Tasks share the axes that the reductions depend on: the rows. For each row, the reductions run one
after another, and then the results along its other axes are written.
"""

from __future__ import annotations

from stagec.compiler.codegen.cpu.bands import Bands
from stagec.compiler.codegen.cpu.grid import distribute
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.reduction import Reduction
from stagec.compiler.codegen.kernel.axes import Span, count_of, with_axes
from stagec.compiler.codegen.kernel.elemental import SavedRow
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.compiler.codegen.kernel.reads import Reads
from stagec.compiler.codegen.kernel.row_axes import RowAxes, passes_of, terms_per_result
from stagec.compiler.schedule.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, flatten_index

#: A value that costs this much is saved between passes over a row, not computed again.
_WORTH_SAVING = 16
#: Up to this many terms, as in pooling, a vector of results is finished before the next begins.
_FEW_TERMS = 16
#: A row of this many steps is long enough to take several vectors in each.
_FEWEST_STEPS = 4


class Rows(RowAxes):
    """The loops of a kernel with reductions."""

    def __init__(self, kernel: Kernel, reads: Reads, reductions: list[Node]) -> None:
        super().__init__(reads, reductions, kernel.width)
        self.kernel = kernel

    def emit(self) -> None:
        kernel, reads = self.kernel, self.reads
        cost = dims.multiply(count_of(self.shape, self.serial), reads.cost_of_pass(kernel.root))
        for node in self.reductions:
            cost = dims.add(cost, terms_per_result(node), reads.cost_of_pass(node))
        rows = [axis for axis in self.shared if axis not in self.columns]
        is_long = any(
            dims.bounds(terms_per_result(node))[1] > _FEW_TERMS for node in self.reductions
        )
        if not self.columns:
            if len(self.serial) == 1:
                self._save_costly_values(self.serial[0])
            distribute(kernel, self.shape, rows, [], 1, cost, self._one_row)
        elif is_long:
            Bands(kernel, reads, rows, self.columns, cost).emit(self.reductions, self.serial)
        else:
            width = kernel.width * kernel.vectors_for(reads.cost)
            is_wide = dims.bounds(count_of(self.shape, self.columns))[1] >= _FEWEST_STEPS * width
            width = width if is_wide else kernel.width
            distribute(kernel, self.shape, rows, self.columns, width, cost, self._row_in_each_lane)

    def _row_in_each_lane(self, index: Index, mask: Mask | None) -> None:
        kernel = self.kernel
        for node in self.reductions:
            at = self.reads.index_at(node.output, index)
            kernel.elements.given[node.output] = Reduction(kernel, node, at).down(at, mask)
        with kernel.each(Span.whole(count_of(self.shape, self.serial))) as position:
            kernel.write(with_axes(index, self.shape, self.serial, position), mask)

    def _one_row(self, index: Index, mask: Mask | None) -> None:
        kernel, reads, elements = self.kernel, self.reads, self.kernel.elements
        for node in self.reductions:
            at = reads.index_at(node.output, index)
            vectors = kernel.vectors_for(reads.cost_of_pass(node))
            is_last = node is self.reductions[-1] and node.inputs[0].shape == self.shape
            elements.given[node.output] = Reduction(kernel, node, at).across(
                at, reads.inner_axes(node), vectors, self._prefetch if is_last else None
            )
            for row in elements.saved_rows.values():
                row.is_complete = row.is_written
            self.derive_statistics(elements, index)
        inner = reads.inner_run(self.serial)
        outer = [axis for axis in self.serial if axis not in inner]
        with kernel.each(Span.whole(count_of(self.shape, outer))) as position:
            index = with_axes(index, self.shape, outer, position)
            kernel.sweep(
                Span.whole(count_of(self.shape, inner)),
                kernel.width if inner else 1,
                lambda lanes: kernel.write(
                    with_axes(index, self.shape, inner, lanes.position), lanes.mask
                ),
            )

    def _prefetch(self, index: Index) -> None:
        """Asks for this row of the result and the next of the operands, while memory is idle."""
        kernel, offset = self.kernel, flatten_index(index, self.shape)
        for value in kernel.graph.results:
            kernel.indexer.prefetch(kernel.memory[value], offset)
        next_row = dims.add(offset, count_of(self.shape, self.serial))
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
