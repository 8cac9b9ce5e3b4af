"""Keeps the sign of a zero through `where`, since ONNX Runtime's `Where` turns -0.0 into 0.0."""

from __future__ import annotations

from functools import cache

import numpy as np

from stagec.compiler.passes.patterns import operands_of
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.terms import Term

#: The sign of a zero does not matter to these, or only as their order of summing does.
_BLIND = (ops.Attention, ops.Conv2d, ops.LogSoftmax, ops.MatMul, ops.Softmax)
#: In these it can change only the sign of another zero.
_PASSING = frozenset({"add", "multiply", "negative", "subtract", "where"})


def keep_signed_zeros(entry: Graph) -> Graph:
    """Gives its sign back to each result of `where` whose zeros are told apart later."""
    showing = cache(_showing_signs)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if showing(rewriter.old).isdisjoint(node.outputs) or len(node.outputs) != 1:
            return None
        if not any(map(_may_be_negative_zero, operands_of(node.output, "where")[1:])):
            return None
        condition, x, y = rewriter.operands(node)
        sign = _off_zero(x).where(condition, _off_zero(y)).map("sign")
        return x.where(condition, y).map("abs") * sign

    has_any = any(node.op == ops.Elementwise("where") for node in entry.all_nodes())
    return rewrite(entry, rule, folds=False, shares=False) if has_any else entry


def _off_zero(x: Term) -> Term:
    """A number of the sign of `x`, which is never zero."""
    return x + x.like(1) / x


def _may_be_negative_zero(value: Value) -> bool:
    if value.dtype.is_float and isinstance(value.op, ops.Constant):
        array = value.op.evaluate()
        return bool((np.signbit(array) & (array == 0)).any())
    return value.dtype.is_float


def _showing_signs(graph: Graph) -> set[Value]:
    """The values in which the sign of a zero may reach a result."""
    showing = set(graph.results)
    for node in reversed(graph.nodes):
        is_hidden = _passes_on(node.op) and showing.isdisjoint(node.outputs)
        if not (is_hidden or isinstance(node.op, _BLIND)):
            showing.update(node.inputs)
    return showing


def _passes_on(op: Op) -> bool:
    is_arithmetic = isinstance(op, ops.Elementwise) and op.function in _PASSING
    return is_arithmetic or isinstance(op, View | ops.Cast | ops.MayRound)
