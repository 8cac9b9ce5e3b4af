"""The kinds of op and of graph that outlining tells apart."""

from __future__ import annotations

from collections import Counter

from stagec.compiler.passes.patterns import is_parameter
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value

CONTRACTIONS = (ops.MatMul, ops.Conv2d, ops.Attention, ops.StreamedAttention)
STORED = (ops.Weight, ops.Constant)
#: The ops that may end a run with an error, and so keep their place among the writes of buffers.
FALLIBLE = (ops.Indexed, ops.Attention, ops.Nested, ops.RunCheck, ops.Extension)
#: A body has to spare the compiler this many nodes.
LEAST_SAVING = 16
#: Blocks without a contraction would fuse with each other, so only a long run of them is shared.
FEWEST_LIGHT_SITES = 12


def may_repeat(graph: Graph) -> bool:
    """A quick test: whether the graph is large enough, and has like contractions or weights."""
    if len(graph.nodes) <= LEAST_SAVING:
        return False
    weights = Counter(node.output.type for node in graph.nodes if is_parameter(node.op))
    return has_like_contractions(graph) or max(weights.values(), default=0) >= FEWEST_LIGHT_SITES


def has_like_contractions(graph: Graph) -> bool:
    contractions = (node for node in graph.nodes if isinstance(node.op, CONTRACTIONS))
    types = [tuple([value.type._key for value in node.inputs]) for node in contractions]
    return len(set(types)) < len(types)


def is_stored(value: Value) -> bool:
    """Whether `value` is a weight or a constant."""
    return value.node is not None and isinstance(value.node.op, STORED)


def is_barrier(node: Node) -> bool:
    """Whether the node takes effect outside the graph. All such nodes keep their order."""
    return bool(node.op.written_operands) or isinstance(node.op, ops.RunCheck)
