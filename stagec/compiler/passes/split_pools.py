"""Pools along one axis after another, where large windows overlap.

A window of 5x5 then takes 10 terms for each result, and not 25.
"""

from __future__ import annotations

import math

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.terms import Term

#: Storing the results of one pass and loading them again takes about as long as this many terms.
_PASS_COST = 6


def split_pools(entry: Graph) -> Graph:
    """Replaces each pool that gains by it with a pool for each axis."""

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if not isinstance(node.op, ops.Pool) or not _gains(node):
            return None
        (x,) = rewriter.operands(node)
        for axis in range(len(node.op.window)):
            x = x.apply(_along(node.op, axis))
        return x

    return rewrite(entry, rule) if any(map(_gains, entry.all_nodes())) else entry


def _gains(node: Node) -> bool:
    op = node.op
    if not isinstance(op, ops.Pool) or (op.reducer == "sum" and node.output.dtype.is_half):
        return False  # A sum of 16 bits would be rounded after each pass.
    # A pass has more results than the pool, by the strides of the passes that follow it.
    costs = [
        (size + _PASS_COST) * math.prod(op.stride[axis + 1 :])
        for axis, size in enumerate(op.window)
    ]
    return sum(costs) < math.prod(op.window) + _PASS_COST


def _along(op: ops.Pool, axis: int) -> ops.Pool:
    """The part of `op` along one of its axes."""
    neutral = {"window": 1, "stride": 1, "dilation": 1, "before": 0, "after": 0}
    axes = range(len(op.window))
    return op.replace(
        **{
            name: tuple(op.attributes[name][axis] if other == axis else idle for other in axes)
            for name, idle in neutral.items()
        }
    )
