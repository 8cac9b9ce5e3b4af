"""What a kernel reads at each point of its domain, and which loops that calls for.

`Reads` has the indices. From those, `RowAxes` gives the axes of a kernel with reductions their
roles, and `TileAxes` does so for a kernel that reads an operand transposed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.common.sizes import count_of, index_along, with_axes
from stagec.compiler.passes.accesses import (
    Domain,
    cost_of,
    part_starts,
    stride_of,
    variables_in,
    written_by,
)
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, flatten_index, replace_axis
from stagec.ir.op import View


class Reads:
    """The indices of a kernel's values, over the variables of its `domain`."""

    def __init__(self, kernel: Graph) -> None:
        self.graph = kernel
        root = self.root = kernel.nodes[-1]
        self.domain = Domain(written_by(root).shape)
        #: The axes that need a loop.
        self.axes = [axis for axis, size in enumerate(self.domain.shape) if size != 1]
        #: Whether a point of the domain may lie outside an operand, under a pad or a concat.
        self.has_margins = any(isinstance(n.op, ops.Pad | ops.Concat) for n in kernel.nodes)
        self.indices: dict[Value, dict[Index, None]] = defaultdict(dict)
        #: The offsets of all loads.
        self.offsets: list[Size] = []
        #: The indices that ops compute with or compare. Like offsets, they should step evenly.
        self.positions: list[Size] = []
        #: The indices that pads and concats compare, each with the edges of the operands.
        self._margins: list[tuple[Size, list[Size]]] = []
        self.cost = sum(map(cost_of, kernel.nodes)) + len(kernel.parameters) + 1
        #: The values that follow from reductions alone, each with those reductions.
        self.statistics = _find_statistics(kernel)
        for result in kernel.results:
            self.indices[result][self.domain.index] = None
        for node in reversed(kernel.nodes):
            for index in self.indices[node.output] if node.outputs else [self.domain.index]:
                self._visit(node, index)
        for value in kernel.parameters:
            for index in filter(None, self.indices[value]):
                self.offsets.append(dims.expand_remainders(flatten_index(index, value.shape)))
        if isinstance(root.op, ops.BufferStore):
            strided = tuple(map(dims.multiply, self.domain.index, root.op.steps))
            self.positions.append(flatten_index(strided, root.inputs[0].shape))

    def _visit(self, node: Node, index: Index) -> None:
        for value, at in zip(node.inputs, self.domain.operand_indices(node, index), strict=True):
            self.indices[value][at] = None
        match node.op:
            case ops.Iota():
                self.positions += index
            case ops.Concat(axis):
                self._add_margin(index[axis], [*part_starts(node), node.output.shape[axis]])
            case ops.Pad(before, after):
                for axis, end in enumerate(node.output.shape):
                    if (before[axis], after[axis]) != (0, 0):
                        self._add_margin(index[axis], [0, before[axis], end - after[axis], end])

    def _add_margin(self, position: Size, edges: list[Size]) -> None:
        self.positions.append(dims.expand_remainders(position))
        self._margins.append((self.positions[-1], list(dict.fromkeys(edges))))

    def edges_along(self, axes: Sequence[int]) -> list[Size]:
        """The ends of a loop over `axes`, and between them where a pad or a concat changes operand.

        They are in order, and those whose order is not certain are left out.
        """
        index = tuple(self.domain.index[axis] for axis in axes)
        shape = tuple(self.domain.shape[axis] for axis in axes)
        counter, found = flatten_index(index, shape), [0, dims.product(shape)]
        for position, edges in self._margins:
            shift = position - counter
            if shift == 0 and [edges[0], edges[-1]] == found:
                found = list(edges)
            elif axes and not variables_in((shift,)):
                for edge in edges:
                    _insert_in_order(found, edge - shift)
        return found

    def index_of(self, value: Value) -> Index:
        """The index of a value that is read at just one."""
        (index,) = self.indices[value]
        return index

    def follows_domain(self, value: Value) -> bool:
        """Whether `value` is read at one index, which varies with the domain's point alone."""
        if len(self.indices[value]) != 1:
            return False
        variables = variables_in(self.index_of(value))
        return bool(variables) and variables <= variables_in(self.domain.index)

    def index_at(self, value: Value, point: Index) -> Index:
        """The one index at which `value` is read for `point` of the domain."""
        places = {
            name: entry
            for variable, entry in zip(self.domain.index, point, strict=True)
            for name in variables_in((variable,))
        }
        return tuple(dims.substitute(entry, places) for entry in self.index_of(value))

    def reduced_index(self, reduction: Node) -> Index:
        """The index of a reduction's operand, with a variable for each reduced axis."""
        return self.domain.operand_indices(reduction, self.index_of(reduction.output))[0]

    def cost_of_pass(self, last: Node) -> int:
        """The cost of each step of the loop that ends in a reduction, or in the kernel's result."""
        cost, pending, seen = cost_of(last) + 1, list(last.inputs), set()
        while pending:
            value = pending.pop()
            if value in seen or value.type.size == 1 or value in self.statistics:
                continue
            seen.add(value)
            cost += 1 if value.node is None else cost_of(value.node)
            pending += value.operands if value.node else ()
        return cost

    def scattered(self, variable: Size) -> int:
        """How many loads jump through memory with `variable`."""
        return sum(stride_of(offset, variable) not in (0, 1, -1) for offset in self.offsets)

    def inner_run(self, axes: Sequence[int]) -> list[int]:
        """The longest run of trailing `axes` that can be one loop, with evenly spaced accesses."""
        return self._even_run(axes, self.domain.index, self.domain.shape)

    def inner_axes(self, reduction: Node) -> list[int]:
        """The `inner_run` of the axes that a reduction folds."""
        assert isinstance(reduction.op, ops.Reduce)
        index, shape = self.reduced_index(reduction), reduction.inputs[0].shape
        return self._even_run(reduction.op.axes, index, shape)

    def _even_run(self, axes: Sequence[int], index: Index, shape: Shape) -> list[int]:
        run = list(axes[-1:])
        for outer in reversed(axes[:-1]):
            for size in self.offsets + self.positions:
                stride, next_stride = (stride_of(size, index[axis]) for axis in (run[0], outer))
                if stride is None or next_stride != stride * shape[run[0]]:
                    return run
            run.insert(0, outer)
        return run


def _insert_in_order(sizes: list[Size], new: Size) -> None:
    """Puts `new` between two of the ordered `sizes`, if it is certain to lie there."""
    if new in sizes:
        return
    for place in range(1, len(sizes)):
        if dims.bounds(new - sizes[place - 1])[0] >= 0 and dims.bounds(sizes[place] - new)[0] >= 0:
            sizes.insert(place, new)
            return


def _find_statistics(kernel: Graph) -> dict[Value, frozenset[Node]]:
    """The values that follow from reductions alone, such as a mean, each with those reductions.

    An operand of one element may take part too, and the reductions behind it then count.
    """
    statistics: dict[Value, frozenset[Node]] = {}
    behind: dict[Value, frozenset[Node]] = defaultdict(frozenset)
    for node in kernel.nodes:
        reductions = frozenset[Node]().union(*(behind[x] for x in node.inputs))
        if isinstance(node.op, ops.Reduce):
            reductions = statistics[node.output] = reductions | {node}
        elif isinstance(node.op, ops.Pointwise | ops.Cast):
            varying = [x for x in node.inputs if x.type.size != 1 or x in statistics]
            if varying and all(x in statistics for x in varying):
                statistics[node.output] = reductions
        behind.update(dict.fromkeys(node.outputs, reductions))
    return statistics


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


class TransposedRead(NamedTuple):
    """An operand that is contiguous along the domain's `axis`, and has `stride` along its last."""

    value: Value
    axis: int
    stride: Size


class TileAxes:
    """The domain as matrices. `read` is contiguous down them, and the result across them."""

    def __init__(self, reads: Reads, read: TransposedRead) -> None:
        self.reads, self.shape = reads, reads.domain.shape
        after = reads.axes.index(read.axis) + 1
        self.row_axes = reads.inner_run(reads.axes[:after])
        self.column_axes = reads.inner_run(reads.axes[after:])
        self._outer = [axis for axis in reads.axes if axis not in self.row_axes + self.column_axes]
        self.matrices, self.rows, self.columns = (
            count_of(self.shape, axes) for axes in (self._outer, self.row_axes, self.column_axes)
        )

    def point(self, matrix: Size, row: Size, column: Size) -> Index:
        """An element's index in the domain."""
        index = index_along(self.shape, self._outer, matrix)
        index = with_axes(index, self.shape, self.row_axes, row)
        return with_axes(index, self.shape, self.column_axes, column)


def find_transposed_reads(elements: Elements, reads: Reads) -> list[TransposedRead]:
    """The operands that are read transposed. All are contiguous along the same axis."""
    graph, axes, variables = reads.graph, reads.axes, reads.domain.index
    if len(axes) < 2 or reads.has_margins:
        return []
    used = [value for node in graph.nodes if not isinstance(node.op, View) for value in node.inputs]
    found = []
    for value in dict.fromkeys([*used, *graph.results]):
        if not reads.follows_domain(value):
            continue
        if address := elements.address(value, reads.index_of(value)):
            *strides, last = [stride_of(address[1], variables[axis]) for axis in axes]
            jumps = last not in (0, 1, -1)
            if last is not None and jumps and 1 in strides and None not in strides:
                found.append(TransposedRead(value, axes[strides.index(1)], last))
    return [read for read in found if read.axis == found[0].axis]
