"""The rows of a kernel with reductions, and the direction in which its vectors should lie."""

from __future__ import annotations

from stagec.compiler.codegen.kernel.axes import count_of
from stagec.compiler.codegen.kernel.elemental import Elements
from stagec.compiler.codegen.kernel.reads import Reads
from stagec.compiler.schedule.accesses import variables_in
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, replace_axis


class RowAxes:
    """The roles of a domain's axes. A row shorter than `width` is not worth a vector."""

    def __init__(self, reads: Reads, reductions: list[Node], width: int) -> None:
        self.reads, self.reductions = reads, reductions
        self.variables, self.shape = reads.domain.index, reads.domain.shape
        self.row_variables = variables_in(reads.index_of(reductions[0].output))
        #: The axes that tell rows apart, and those along which each row is written.
        self.shared = [
            axis
            for axis in reads.axes
            if variables_in((self.variables[axis],)) <= self.row_variables
        ]
        self.serial = [axis for axis in reads.axes if axis not in self.shared]
        #: The axes that the lanes lie along, if each lane has a row of its own.
        self.columns = self._choose_columns(width)

    def _choose_columns(self, width: int) -> list[int]:
        root = self.reads.root.op
        parts = [root.axis] if isinstance(root, ops.PartialReduce) else []
        trailing = [axis for axis in self.shared if axis > max(self.serial + parts, default=-1)]
        if not trailing or (not self.serial and self._reduces_along_memory(width)):
            return []
        return self.reads.inner_run(trailing)

    def _reduces_along_memory(self, width: int) -> bool:
        node = self.reductions[0]
        inner = self.reads.inner_axes(node)
        if not inner or dims.bounds(count_of(node.inputs[0].shape, inner))[1] < width:
            return False
        along_rows = self.reads.scattered(self.variables[self.shared[-1]])
        return self.reads.scattered(self.reads.reduced_index(node)[inner[-1]]) <= along_rows

    def derive_statistics(self, elements: Elements, index: Index) -> None:
        """Computes values such as a mean once, ahead of the loops and branches that use them."""
        given = elements.given
        for value, reductions in self.reads.statistics.items():
            if all(node.output in given for node in reductions) and self._is_per_row(value):
                given[value] = elements.at(value, self.reads.index_at(value, index))

    def _is_per_row(self, value: Value) -> bool:
        first, *others = self.reads.indices[value]
        return not others and variables_in(first) <= self.row_variables


def terms_per_result(node: Node) -> Size:
    """The most elements that a reduction folds into one result."""
    assert isinstance(node.op, ops.Reduce)
    shape = node.inputs[0].shape
    if isinstance(node.op, ops.PartialReduce):
        shape = replace_axis(shape, node.op.axis, node.op.block)
    return count_of(shape, node.op.axes)


def passes_of(graph: Graph) -> dict[Value, set[Node]]:
    """For each value, the reductions and the root in whose loops it is evaluated."""
    passes: dict[Value, set[Node]] = {}
    for node in reversed(graph.nodes):
        starts_pass = isinstance(node.op, ops.Reduce) or node is graph.nodes[-1]
        for value in node.inputs:
            passes.setdefault(value, set()).update({node} if starts_pass else passes[node.output])
    return passes
