"""What a kernel reads at each point of its domain, worked out before any loop is chosen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from stagec.compiler.schedule.accesses import (
    Domain,
    cost_of,
    stride_of,
    variables_in,
    written_shape,
)
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, flatten_index


class Reads:
    """The indices of a kernel's values, over the variables of its `domain`."""

    def __init__(self, kernel: Graph) -> None:
        root = self.root = kernel.nodes[-1]
        self.domain = Domain(written_shape(root))
        #: The axes that need a loop.
        self.axes = [axis for axis, size in enumerate(self.domain.shape) if size != 1]
        #: Whether a point of the domain may lie outside an operand, under a pad or a concat.
        self.has_margins = any(isinstance(n.op, ops.Pad | ops.Concat) for n in kernel.nodes)
        self.indices: dict[Value, dict[Index, None]] = defaultdict(dict)
        #: The offsets of all loads.
        self.offsets: list[Size] = []
        #: The positions that ops compute with or compare, which are best left whole.
        self.positions: list[Size] = []
        self.cost = sum(map(cost_of, kernel.nodes)) + len(kernel.parameters) + 1
        #: The reductions' results and what is made of nothing else, each with those reductions.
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
                self.positions.append(index[axis])
            case ops.Pad(before, after):
                self.positions += [
                    at for at, *pad in zip(index, before, after, strict=True) if pad != [0, 0]
                ]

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
        """The most trailing `axes` that one loop can cover with every access still even."""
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
                if stride is None or next_stride != dims.multiply(stride, shape[run[0]]):
                    return run
            run.insert(0, outer)
        return run


def _find_statistics(kernel: Graph) -> dict[Value, frozenset[Node]]:
    """A statistic may also have operands of one element, behind which lie further reductions."""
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
