"""Chooses how a CPU lists positions: by a walk along the runs, or along the bits of a mask."""

from __future__ import annotations

from stagec.compiler.passes.rewrite import Rewriter, rewrite_if_any
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.terms import Term


def choose_listings(entry: Graph) -> Graph:
    """A `TruePositions`, and the count that gives its size, come to read one packed mask."""
    masks = {x.inputs[0] for x in entry.all_nodes() if isinstance(x.op, ops.TruePositions)}

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if isinstance(node.op, ops.RunNumbers):
            return rewriter.term(node.inputs[0]).apply(ops.ListRuns(node.op.count))
        if isinstance(node.op, ops.TruePositions):
            (mask,) = rewriter.operands(node)
            return mask.apply(ops.PackMask()).apply(ops.SetBits(node.op.count, mask.shape[0]))
        if (counted := _counted(node)) is not None and counted in masks:
            bits = rewriter.term(counted).apply(ops.PackMask())
            return bits.part(1, ops.PackMask.WORDS, 1).reduce("sum", 0).reshape(1)
        return None

    return rewrite_if_any(entry, ops.TruePositions | ops.RunNumbers, rule)


def _counted(node: Node) -> Value | None:
    """The vector that `node` sums up as int64, if it does so."""
    is_count = node.op == ops.Reduce("sum", (0,)) and node.inputs[0].op == ops.Cast(DType.int64)
    return node.inputs[0].operands[0] if is_count else None
