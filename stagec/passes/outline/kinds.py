"""The kinds of op and of graph that outlining tells apart."""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value

CONTRACTIONS = (ops.MatMul, ops.Conv2d, ops.Attention, ops.StreamedAttention)
STORED = (ops.Weight, ops.Constant)
#: The ops that may end a run with an error, and so keep their place among the writes of buffers.
FALLIBLE = (ops.Indexed, ops.Attention, ops.Nested, ops.RunCheck, ops.Extension)
#: A body has to spare the compiler this many nodes.
LEAST_SAVING = 16


def may_repeat(graph: Graph) -> bool:
    """A quick test: whether the graph is large enough, and has two like contractions."""
    if len(graph.nodes) <= LEAST_SAVING:
        return False
    contractions = (node for node in graph.nodes if isinstance(node.op, CONTRACTIONS))
    types = [tuple([value.type.key for value in node.inputs]) for node in contractions]
    return len(set(types)) < len(types)


def is_stored(value: Value) -> bool:
    """Whether `value` is a weight or a constant."""
    return value.node is not None and isinstance(value.node.op, STORED)


def is_barrier(node: Node) -> bool:
    """Whether the node takes effect outside the graph. All such nodes keep their order."""
    return bool(node.op.written_operands) or isinstance(node.op, ops.RunCheck)
