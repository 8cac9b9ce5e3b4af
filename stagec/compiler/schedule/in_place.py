"""Finds the values of a loop that a step can update where they are.

A loop that fills a tensor row by row would otherwise copy all of it twice for each row.
"""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value


def updated_in_place(step: Graph) -> set[int]:
    """The positions of the results of a fused step that may share memory with their parameter."""
    readers = step.readers()
    return {
        position
        for position, (old, new) in enumerate(zip(step.parameters, step.results, strict=False))
        if new.node is not None
        and readers[old][-1:] == [new.node]
        and all(isinstance(node.op, ops.Kernel) for node in readers[old])  # None is an alias.
        and old not in step.results
        and _only_scatters_into(new.node, old)
    }


def _only_scatters_into(node: Node, target: Value) -> bool:
    """Whether the kernel ends in a scatter into `target`, and reads `target` for nothing else."""
    assert isinstance(node.op, ops.Kernel)
    body = node.op.body
    last, parameter = body.nodes[-1], body.parameters[node.inputs.index(target)]
    is_only_read = node.inputs.count(target) == 1 and body.readers()[parameter] == [last]
    return is_only_read and isinstance(last.op, ops.Scatter) and last.inputs[0] is parameter
