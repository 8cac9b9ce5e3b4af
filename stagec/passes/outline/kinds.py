"""The kinds of op that outlining tells apart."""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Node, Value

CONTRACTIONS = (ops.MatMul, ops.Conv2d, ops.Attention, ops.StreamedAttention)
STORED = (ops.Weight, ops.Constant)
#: The ops that may end a run with an error, and so keep their place among the writes of buffers.
FALLIBLE = (ops.Indexed, ops.Attention, ops.Nested, ops.RunCheck)


def is_stored(value: Value) -> bool:
    """Whether `value` is a weight or a constant."""
    return value.node is not None and isinstance(value.node.op, STORED)


def is_barrier(node: Node) -> bool:
    """Whether the node takes effect outside the graph. All such nodes keep their order."""
    return bool(node.op.written_operands) or isinstance(node.op, ops.RunCheck)
