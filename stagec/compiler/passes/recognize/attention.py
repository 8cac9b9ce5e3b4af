"""Finds attention that was composed by hand, around a softmax that is one op."""

from __future__ import annotations

from stagec.compiler.passes.patterns import behind, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter
from stagec.ir import ops
from stagec.ir.graph import Node, Value
from stagec.ir.terms import Term

_MOST_SCORE_STEPS = 8


def attention_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """`softmax(steps(q @ keys)) @ v`, where nothing else reads the scores or the softmax."""
    if not isinstance(node.op, ops.MatMul):
        return None
    left, v = node.inputs
    given = behind(left, ops.MayRound)
    weights = _before_zeroing(rewriter, given) or given
    is_softmax = weights.op == ops.Softmax(len(weights.shape) - 1)
    # With 16-bit floats, the rounding of scores and weights is part of what the user wrote.
    if not is_softmax or weights.dtype.is_half or not all(map(rewriter.has_one_use, (left, given))):
        return None
    found = _trace_scores(rewriter, weights.operands[0], _MOST_SCORE_STEPS)
    if found is None:
        return None
    product, steps, extras = found
    op = ops.StreamedAttention(steps, causal=False, has_length=False, empty_rows_are_zero=False)
    q, *others = map(rewriter.term, (*product.operands, v, *extras))
    y = q.apply(op, *others)
    if given is not left:  # A kernel rounds the weights only if its result is rounded too.
        y = y.apply(ops.MayRound())
    if weights is given:
        return y
    # A softmax is NaN in a whole row or nowhere in it. Such a row is to give `0 @ v`. Any other
    # NaN comes from a column of `v` that is not finite, where `0 @ v` is NaN too.
    return (rewriter.term(v) * 0).reduce("sum", -2).where(y.map("isnan"), y)


def _before_zeroing(rewriter: Rewriter, value: Value) -> Value | None:
    """`x` for `where(isnan(x), 0, x)`, with which PyTorch's exporters guard fully masked rows."""
    match operands_of(value, "where"):
        case test, zero, x if operands_of(test, "isnan") == (x,) and scalar_of(zero) == 0:
            is_private = rewriter.has_one_use(test) and rewriter.use_count(x) == 2
            return x if is_private and x.type == value.type else None
    return None


def _trace_scores(
    rewriter: Rewriter, scores: Value, steps_left: int
) -> tuple[Value, tuple[str, ...], tuple[Value, ...]] | None:
    """The matmul behind `scores`, the elementwise steps between, and their other operands."""
    if not rewriter.has_one_use(scores):
        return None
    if isinstance(scores.op, ops.MatMul):
        return scores, (), ()
    if isinstance(scores.op, ops.Elementwise) and steps_left:
        for position, operand in enumerate(scores.operands):
            if operand.type == scores.type and (
                found := _trace_scores(rewriter, operand, steps_left - 1)
            ):
                product, steps, extras = found
                others = scores.operands[:position] + scores.operands[position + 1 :]
                step = ops.ScoreStep.spell(scores.op.function, position)
                return product, (*steps, step), extras + others
    return None
