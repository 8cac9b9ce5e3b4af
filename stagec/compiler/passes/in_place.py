"""Readies the graphs in a loop for updating its state in place, which the schedule then does.

That needs every read of a tensor to be over before the scatter into it begins.
"""

from __future__ import annotations

import copy

from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.types import BufferType


def reading_before_updates(step: Graph) -> Graph:
    """`step` with each of its updates put off until its operand has been read, if it can be."""
    readers, reordered = step.readers(), copy.copy(step)
    for scatter in state_updates(step):
        nodes = reordered.nodes
        start, end = nodes.index(scatter), max(map(nodes.index, readers[scatter.inputs[0]])) + 1
        waiting, free, made = [scatter], [], set(scatter.outputs)
        for node in nodes[start + 1 : end]:
            if made.isdisjoint(node.inputs):
                free.append(node)
            else:
                waiting.append(node)
                made.update(node.outputs)
        if all(map(_can_wait, waiting)):
            reordered.nodes = [*nodes[:start], *free, *waiting, *nodes[end:]]
    return reordered


def state_updates(step: Graph) -> list[Node]:
    """The scatters that lead from a parameter to a result, each chain in order."""
    found: list[Node] = []
    for value in step.results:
        chain = []
        while value.node is not None and isinstance(value.op, ops.Scatter):
            chain.append(value.node)
            value = value.operands[0]
        if value.node is None:
            found += reversed(chain)
    return found


def _can_wait(node: Node) -> bool:
    """Whether later nodes depend on `node` only through its outputs."""
    uses_buffer = any(isinstance(value.type, BufferType) for value in node.inputs)
    return not uses_buffer and not node.op.made_sizes
