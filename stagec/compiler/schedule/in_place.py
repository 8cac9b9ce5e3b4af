"""Finds the scatters that may write the very memory that they update.

A loop that fills a tensor row by row would otherwise copy all of it twice for each row. The
scatter may stand in a body, a branch or an inner loop, which then works in place too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value


def updated_in_place(step: Graph) -> set[int]:
    """The positions of the results of a loop's step that may share memory with their parameter."""
    chains, pairs = _Chains(), enumerate(zip(step.parameters, step.results, strict=False))
    return {position for position, (old, new) in pairs if old in chains.earlier(new, step)}


def earlier_forms(graph: Graph) -> dict[Value, Value]:
    """The computed values that scatters go on to make into a result, each with that result."""
    chains = _Chains()
    return {
        value: result
        for result in graph.results
        if not dims.is_late(*result.shape)
        for value in chains.earlier(result, graph)
        if isinstance(value.op, ops.Kernel | ops.Call | ops.Cond | ops.While)
    }


def untouched_by_branches(graphs: Iterable[Graph]) -> Iterator[Node]:
    """The kernels by which a branch returns, as it was, what the other updates in place."""
    chains = _Chains()
    for node in (node for graph in graphs for node in graph.nodes):
        for position, value in enumerate(node.outputs if isinstance(node.op, ops.Cond) else ()):
            if chains.target_of(value) is not None:
                results = [(branch.results[position], branch) for branch in node.op.graphs]
                yield from (x.node for x, branch in results if x.node and _is_copy(x, branch))


class _Chains:
    """Follows values back through what updates them. It looks into each graph only once."""

    def __init__(self) -> None:
        self._readers = cache(Graph.readers)
        self._starts: dict[Value, int | None] = {}

    def earlier(self, value: Value, graph: Graph) -> list[Value]:
        """What a chain of updates has made into `value`, as far back as nothing else needs it."""
        chain = []
        while (old := self.target_of(value)) is not None and old not in graph.results:
            readers = self._readers(graph)[old]
            has_alias = not all(isinstance(node.op, ops.Nested) for node in readers)
            if has_alias or readers[-1] is not value.node:
                break
            chain.append(value := old)
        return chain

    def target_of(self, value: Value) -> Value | None:
        """The operand of its node whose memory `value` may have."""
        if (node := value.node) is None:
            return None
        position = node.outputs.index(value)
        match node.op:
            case ops.Kernel(body):
                operand = _scattered_into(body)
            case ops.While(step=step):
                is_updated = self._start(step.results[position], step) == position
                operand = position if is_updated else None
            case ops.Call(body):
                operand = self._start(body.results[position], body)
            case ops.Cond():
                operand = self._common_start(node.op.graphs, position)
            case _:
                return None
        if operand is None:
            return None
        target = node.inputs[operand]
        is_alike = isinstance(node.op, ops.Kernel) or target.type == value.type
        return target if is_alike and node.inputs.count(target) == 1 else None

    def _start(self, result: Value, graph: Graph) -> int | None:
        """The position of the parameter that updates make into `result`."""
        if result not in self._starts:
            first = [result, *self.earlier(result, graph)][-1]
            self._starts[result] = graph.parameters.index(first) if first.node is None else None
        return self._starts[result]

    def _common_start(self, branches: Sequence[Graph], position: int) -> int | None:
        """The same among the operands of a `Cond`. One of its branches may only copy."""
        results = [(branch.results[position], branch) for branch in branches]
        updated = {self._start(x, branch) for x, branch in results if not _is_copy(x, branch)}
        if len(updated) != 1 or (start := updated.pop()) is None:
            return None
        kept = [(x, branch) for x, branch in results if _is_copy(x, branch)]
        return start + 1 if all(x.operands[0] is g.parameters[start] for x, g in kept) else None


def _is_copy(value: Value, graph: Graph) -> bool:
    """Whether a kernel makes `value` as a plain copy of a parameter of `graph`."""
    if not isinstance(value.op, ops.Kernel) or len(value.op.body.nodes) != 1:
        return False
    is_reshape = isinstance(value.op.body.nodes[0].op, ops.Reshape)
    return is_reshape and value.operands[0] in graph.parameters


def _scattered_into(kernel: Graph) -> int | None:
    """The parameter that a kernel ends by scattering into, if it reads that for nothing else."""
    last = kernel.nodes[-1]
    if not isinstance(last.op, ops.Scatter) or (target := last.inputs[0]) not in kernel.parameters:
        return None
    is_only_read = kernel.readers()[target] == [last] and last.inputs.count(target) == 1
    return kernel.parameters.index(target) if is_only_read else None
