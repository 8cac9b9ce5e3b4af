"""Readies the step of a loop for updating its state in place, which the schedule then does.

That needs every read of a tensor to be over before the scatter into it begins.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.types import BufferType


def update_deadlines(step: Graph, inherits: Callable[[Node, Value], bool]) -> dict[Value, int]:
    """For a value read from the state: the position of the scatter before which it must be used.

    It is to the tensors that the step could update in place what `load_deadlines` is to buffers.
    """
    positions = {node: position for position, node in enumerate(step.nodes)}
    deadlines = {scatter.inputs[0]: positions[scatter] for scatter in _updates(step)}
    for node, position in positions.items():
        pending = [x for x in node.inputs if deadlines.get(x, 0) > position and inherits(node, x)]
        if pending:
            deadlines.update(dict.fromkeys(node.outputs, min(deadlines[x] for x in pending)))
    return deadlines


def reading_before_updates(step: Graph) -> Graph:
    """`step` with each such scatter put off until its operand has been read, if it can be."""
    readers, reordered = step.readers(), copy.copy(step)
    for scatter in _updates(step):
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


def _updates(step: Graph) -> list[Node]:
    """The scatters that lead from a tensor of the state to its next value, each chain in order."""
    found: list[Node] = []
    for parameter, value in zip(step.parameters, step.results, strict=False):
        chain = []
        while value.node is not None and isinstance(value.op, ops.Scatter):
            chain.append(value.node)
            value = value.operands[0]
        if value is parameter:
            found += reversed(chain)
    return found


def _can_wait(node: Node) -> bool:
    """Whether later nodes depend on `node` only through its outputs."""
    uses_buffer = any(isinstance(value.type, BufferType) for value in node.inputs)
    return not uses_buffer and not node.op.made_sizes
