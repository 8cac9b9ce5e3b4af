"""Kernels with reductions: sums over any axes, pooling, softmax and norms.

Tasks share the axes that the reductions depend on: the rows. For each row, the reductions run one
after another, and then the results along its other axes are written.
"""

from __future__ import annotations

from stagec.codegen.cpu.bands import Bands
from stagec.codegen.cpu.grid import distribute
from stagec.codegen.cpu.kernel import Kernel
from stagec.codegen.cpu.reduction import Reduction, inner_axes, terms_of
from stagec.codegen.elemental import SavedRow
from stagec.codegen.indexer import Mask
from stagec.codegen.kernel import Span, count_of, with_axes
from stagec.codegen.reads import Reads
from stagec.ir import dims, ops
from stagec.ir.graph import Node, Value
from stagec.ir.op import Index, flatten_index
from stagec.schedule.accesses import cost_of, variables_in

#: A value that costs this much is saved between passes over a row, not computed again.
_WORTH_SAVING = 16
#: Up to this many terms, as in pooling, a vector of results is finished before the next begins.
_FEW_TERMS = 16
#: A row of this many steps is long enough to take several vectors in each.
_FEWEST_STEPS = 4


class Rows:
    """A kernel with reductions."""

    def __init__(
        self, kernel: Kernel, reads: Reads, reductions: list[Node], axes: list[int]
    ) -> None:
        self.kernel, self.reads, self.reductions = kernel, reads, reductions
        self.variables, self.shape = reads.domain.index, reads.domain.shape
        self.row_variables = variables_in(reads.index_of(reductions[0].output))
        #: The axes that tasks share, and those along which each row is written.
        self.shared = [
            axis for axis in axes if variables_in((self.variables[axis],)) <= self.row_variables
        ]
        self.serial = [axis for axis in axes if axis not in self.shared]
        #: The axes that the lanes lie along, if each lane has a row of its own.
        self.columns = self._choose_columns()

    def _choose_columns(self) -> list[int]:
        root = self.kernel.root.op
        parts = [root.axis] if isinstance(root, ops.PartialReduce) else []
        trailing = [axis for axis in self.shared if axis > max(self.serial + parts, default=-1)]
        if not trailing or (not self.serial and self._reduces_along_memory()):
            return []
        return self.reads.inner_run(trailing, self.variables, self.shape)

    def _reduces_along_memory(self) -> bool:
        node = self.reductions[0]
        inner = inner_axes(self.reads, node)
        if not inner or dims.bounds(count_of(node.inputs[0].shape, inner))[1] < self.kernel.width:
            return False
        along_rows = self.reads.scattered(self.variables[self.shared[-1]])
        return self.reads.scattered(self.reads.reduced_index(node)[inner[-1]]) <= along_rows

    def emit(self) -> None:
        kernel, reads = self.kernel, self.reads
        cost = dims.multiply(count_of(self.shape, self.serial), reads.cost_of_pass(kernel.root))
        for node in self.reductions:
            cost = dims.add(cost, terms_of(node), reads.cost_of_pass(node))
        rows = [axis for axis in self.shared if axis not in self.columns]
        is_long = any(dims.bounds(terms_of(node))[1] > _FEW_TERMS for node in self.reductions)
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
                at, inner_axes(reads, node), vectors, self._prefetch if is_last else None
            )
            for row in elements.saved_rows.values():
                row.is_complete = row.is_written
            self._derive_statistics(index)
        inner = reads.inner_run(self.serial, self.variables, self.shape)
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

    def _derive_statistics(self, index: Index) -> None:
        """Computes values such as a mean once, ahead of the loops and branches that use them."""
        given = self.kernel.elements.given
        for value, reductions in self.reads.statistics.items():
            if all(node.output in given for node in reductions) and self._is_per_row(value):
                given[value] = self.kernel.elements.at(value, self.reads.index_at(value, index))

    def _is_per_row(self, value: Value) -> bool:
        first, *others = self.reads.indices[value]
        return not others and variables_in(first) <= self.row_variables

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
        passes: dict[Value, set[Node]] = {}
        # Under a pad or a concat, a pass computes only a part of the row.
        masked: set[Value] = set()
        for node in reversed(graph.nodes):
            if isinstance(node.op, ops.Pad | ops.Concat) or not masked.isdisjoint(node.outputs):
                masked.update(node.inputs)
            for value in node.inputs:
                starts_pass = isinstance(node.op, ops.Reduce) or node is self.kernel.root
                passes.setdefault(value, set()).update(
                    {node} if starts_pass else passes[node.output]
                )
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
