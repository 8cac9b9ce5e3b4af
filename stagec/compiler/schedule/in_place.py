"""Finds the scatters that may write the very memory that they update.

A loop that fills a tensor row by row would otherwise copy all of it twice for each row.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value


def updated_in_place(step: Graph) -> set[int]:
    """The positions of the results of a loop's step that may share memory with their parameter."""
    readers = step.readers()
    pairs = enumerate(zip(step.parameters, step.results, strict=False))
    return {position for position, (old, new) in pairs if old in _earlier(new, step, readers)}


def earlier_forms(graph: Graph) -> dict[Value, Value]:
    """The outputs of kernels that scatters go on to make into a result, each with that result."""
    readers = graph.readers()
    sized = [result for result in graph.results if not dims.is_late(*result.shape)]
    chains = {result: _earlier(result, graph, readers) for result in sized}
    return {
        value: result
        for result, chain in chains.items()
        for value in chain
        if isinstance(value.op, ops.Kernel)
    }


def _earlier(value: Value, graph: Graph, readers: Mapping[Value, Sequence[Node]]) -> list[Value]:
    """What a chain of scatters has made into `value`, as far back as nothing else needs it."""
    chain = []
    while (old := _target_of(value.node)) is not None and old not in graph.results:
        has_alias = not all(isinstance(node.op, ops.Kernel) for node in readers[old])
        if has_alias or readers[old][-1] is not value.node:
            break
        chain.append(value := old)
    return chain


def _target_of(node: Node | None) -> Value | None:
    """The operand that a kernel ends by scattering into, if it reads that for nothing else."""
    if node is None or not isinstance(node.op, ops.Kernel):
        return None
    body = node.op.body
    last = body.nodes[-1]
    if not isinstance(last.op, ops.Scatter) or last.inputs[0] not in body.parameters:
        return None
    target = node.inputs[body.parameters.index(last.inputs[0])]
    is_only_read = node.inputs.count(target) == 1 and body.readers()[last.inputs[0]] == [last]
    return target if is_only_read and last.inputs.count(last.inputs[0]) == 1 else None
