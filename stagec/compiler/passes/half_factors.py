"""Gives matmuls their operands as 16-bit floats, which is what tensor cores take."""

from __future__ import annotations

from stagec.compiler.passes.patterns import scalar_of
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.terms import Term


def round_factors(entry: Graph) -> Graph:
    """Rounds to float16 wherever the program allows it."""
    return rewrite(entry, _round)


def _round(rewriter: Rewriter, node: Node) -> Term | None:
    if not isinstance(node.op, ops.MayRound):
        return None
    return rewriter.term(node.inputs[0]).cast(DType.float16).cast(node.output.dtype)


def widen_last(entry: Graph) -> Graph:
    """Moves the casts that widen a matmul's operands past views and padding, up to the matmul."""
    return rewrite(entry, _widen_last)


def _widen_last(rewriter: Rewriter, node: Node) -> Term | None:
    if not isinstance(node.op, ops.MatMul):
        return None
    left, right = (_narrow(rewriter, value) for value in node.inputs)
    if left is None or right is None:
        return None
    return left.widen() @ right.widen()


def _narrow(rewriter: Rewriter, value: Value) -> Term | None:
    """`value` as the 16-bit floats that it was widened from, if it was."""
    moves: list[Node] = []
    while value.node is not None and _only_moves(value.node):
        moves.append(value.node)
        value = value.operands[0]
    if value.op != ops.Cast(DType.float32) or not value.operands[0].dtype.is_half:
        return None
    term = rewriter.term(value.operands[0])
    for move in reversed(moves):
        term = term.apply(move.op, *(fill.cast(term.dtype) for fill in rewriter.operands(move)[1:]))
    return term


def _only_moves(node: Node) -> bool:
    is_zero_padding = isinstance(node.op, ops.Pad) and scalar_of(node.inputs[1]) == 0
    return is_zero_padding or isinstance(node.op, View)
