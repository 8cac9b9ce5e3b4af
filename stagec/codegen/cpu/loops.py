"""The generator of elementwise, layout and reduction kernels.

Tasks share the axes that the reductions depend on: the rows. For each row, the reductions run one
after another, and then the results along its other axes are written. Without a reduction, every
axis is shared. So one generator covers copies, sums over any axis, pooling, softmax and norms.
"""

from __future__ import annotations

from stagec.codegen.cpu.grid import distribute
from stagec.codegen.cpu.kernel import Kernel, Span, count_of, with_axes
from stagec.codegen.cpu.reduction import (
    CHEAP_KERNEL,
    UNROLL,
    reduce_across,
    reduce_down,
    reduced_index,
)
from stagec.codegen.elemental import SavedRow
from stagec.codegen.indexer import Mask
from stagec.codegen.reads import Reads
from stagec.ir import dims, ops
from stagec.ir.graph import Node, Value
from stagec.ir.op import Index
from stagec.schedule.accesses import cost_of, variables_in

#: Columns of a block whose loads are scattered: few enough that their cache lines stay in use.
_TRANSPOSED_COLUMNS = 32
#: A value that costs this much is saved between passes over a row, not computed again.
_WORTH_SAVING = 16


def emit_loops(kernel: Kernel) -> None:
    reads = Reads(kernel.graph)
    reductions = [node for node in kernel.graph.nodes if isinstance(node.op, ops.Reduce)]
    axes = [axis for axis, size in enumerate(reads.domain.shape) if size != 1]
    if reductions:
        _Rows(kernel, reads, reductions, axes).emit()
        return
    index, shape = reads.domain.index, reads.domain.shape
    columns = reads.inner_run(axes, index, shape)
    rows = axes[: len(axes) - len(columns)]
    transposes = rows and reads.scattered(index[columns[-1]]) and reads.contiguous(index[rows[-1]])
    most_columns = _TRANSPOSED_COLUMNS if transposes else None
    width = kernel.width if axes else 1
    distribute(kernel, shape, rows, columns, width, reads.cost, kernel.write, most_columns)


class _Rows:
    """A kernel with reductions."""

    def __init__(
        self, kernel: Kernel, reads: Reads, reductions: list[Node], axes: list[int]
    ) -> None:
        self.kernel, self.reads, self.reductions = kernel, reads, reductions
        self.variables, self.shape = reads.domain.index, reads.domain.shape
        needed = variables_in(reads.index_of(reductions[0].output))
        #: The axes that tasks share, and those along which each row is written.
        self.shared = [axis for axis in axes if variables_in((self.variables[axis],)) <= needed]
        self.serial = [axis for axis in axes if axis not in self.shared]
        self.lanes_are_rows = (
            bool(self.shared)
            and axes[-1] in self.shared
            and (bool(self.serial) or not self._reduces_along_memory())
        )

    def _reduces_along_memory(self) -> bool:
        node = self.reductions[0]
        assert isinstance(node.op, ops.Reduce)
        shape, index = node.inputs[0].shape, reduced_index(self.reads, node)
        inner = self.reads.inner_run(node.op.axes, index, shape)
        if not inner or dims.bounds(count_of(shape, inner))[1] < self.kernel.width:
            return False
        along_rows = self.reads.scattered(self.variables[self.shared[-1]])
        return self.reads.scattered(index[inner[-1]]) <= along_rows

    def emit(self) -> None:
        kernel, reads = self.kernel, self.reads
        elements = count_of(self.shape, self.serial)
        for node in self.reductions:
            assert isinstance(node.op, ops.Reduce)
            elements = dims.add(elements, count_of(node.inputs[0].shape, node.op.axes))
        cost = dims.multiply(elements, -(-reads.cost // len(self.reductions)))
        columns, width = [], 1
        if self.lanes_are_rows:
            trailing = [axis for axis in self.shared if axis > max(self.serial, default=-1)]
            columns = reads.inner_run(trailing, self.variables, self.shape)
            is_wide = (
                dims.bounds(count_of(self.shape, columns))[1] >= UNROLL * UNROLL * kernel.width
            )
            width = kernel.width * (UNROLL if is_wide and reads.cost <= CHEAP_KERNEL else 1)
        elif len(self.serial) == 1:
            self._save_costly_values(self.serial[0])
        rows = [axis for axis in self.shared if axis not in columns]
        distribute(kernel, self.shape, rows, columns, width, cost, self._row)

    def _row(self, index: Index, mask: Mask | None) -> None:
        kernel, elements = self.kernel, self.kernel.elements
        places = dict(zip(self.variables, index, strict=True))
        for node in self.reductions:
            at = tuple(
                places.get(entry, 0) if entry != 0 else 0
                for entry in self.reads.index_of(node.output)
            )
            if self.lanes_are_rows:
                elements.given[node.output] = reduce_down(kernel, node, at, mask)
            else:
                elements.given[node.output] = reduce_across(kernel, self.reads, node, at)
            for row in elements.saved_rows.values():
                row.is_complete = row.is_written
        is_scalar = self.lanes_are_rows or not self.serial
        inner = [] if is_scalar else self.reads.inner_run(self.serial, self.variables, self.shape)
        outer = [axis for axis in self.serial if axis not in inner]
        with kernel.each(Span.whole(count_of(self.shape, outer))) as position:
            index = with_axes(index, self.shape, outer, position)
            if is_scalar:
                kernel.write(index, mask)
            else:
                kernel.sweep(
                    Span.whole(count_of(self.shape, inner)),
                    kernel.width,
                    lambda lanes: kernel.write(
                        with_axes(index, self.shape, inner, lanes.position), lanes.mask
                    ),
                )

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
