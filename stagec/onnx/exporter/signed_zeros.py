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

#: The sign of a zero changes these no more than a different order of summing would.
_IGNORE_SIGNS = (
    ops.Attention,
    ops.Convolution,
    ops.LogSoftmax,
    ops.MatMul,
    ops.Softmax,
    ops.TransposedConvolution,
)
#: In these it can change only the sign of another zero.
_PROPAGATE_SIGNS = frozenset({"add", "multiply", "negative", "subtract", "where"})


def keep_signed_zeros(entry: Graph) -> Graph:
    """Restores the sign of each result of `where` in which the sign of a zero can matter later."""
    visible = cache(_values_with_visible_signs)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        if visible(rewriter.old).isdisjoint(node.outputs) or len(node.outputs) != 1:
            return None
        choices = operands_of(node.output, "where")[1:]
        if not any(map(_may_be_negative_zero, choices)):
            return None
        condition, x, y = rewriter.operands(node)
        sign = _nonzero(x).where(condition, _nonzero(y)).map("sign")
        return abs(x.where(condition, y)) * sign

    has_any = any(node.op == ops.Elementwise("where") for node in entry.all_nodes())
    return rewrite(entry, rule, folds=False, shares=False) if has_any else entry


def _nonzero(x: Term) -> Term:
    """A number of the sign of `x`, which is never zero."""
    return x + x.like(1) / x


def _may_be_negative_zero(value: Value) -> bool:
    if value.dtype.is_float and isinstance(value.op, ops.Constant):
        array = value.op.evaluate()
        return bool((np.signbit(array) & (array == 0)).any())
    return value.dtype.is_float


def _values_with_visible_signs(graph: Graph) -> set[Value]:
    """The values in which the sign of a zero may reach a result."""
    visible = set(graph.results)
    for node in reversed(graph.nodes):
        is_hidden = _propagates_signs(node.op) and visible.isdisjoint(node.outputs)
        if not (is_hidden or isinstance(node.op, _IGNORE_SIGNS)):
            visible.update(node.inputs)
    return visible


def _propagates_signs(op: Op) -> bool:
    is_arithmetic = isinstance(op, ops.Elementwise) and op.function in _PROPAGATE_SIGNS
    return is_arithmetic or isinstance(op, View | ops.Cast | ops.MayRound)
