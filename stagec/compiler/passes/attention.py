"""Finds attention that was composed of two matmuls and a softmax, and makes it one op."""

from __future__ import annotations

from stagec.compiler.passes.patterns import behind, either_order, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter
from stagec.ir import ops
from stagec.ir.graph import Node, Value
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules

_MOST_SCORE_STEPS = 10

#: An elementwise node, and the position of the scores among its operands.
_Step = tuple[Node, int]


def attention_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """`softmax(steps(q @ keys)) @ v`, where nothing else reads the scores or the softmax.

    Reshapes on the way may join and split the leading axes, such as those of batch and heads.
    """
    if not isinstance(node.op, ops.MatMul):
        return None
    left, right = node.inputs
    if _is_transposed(right) and rewriter.use_count(right) == 1:
        # Diffusion models write `v.mT @ weights.mT`, since their channels come first.
        y = _attention(rewriter, right.operands[0], rewriter.term(left).transpose())
        if y is not None:
            return y.transpose()
    return _attention(rewriter, left, rewriter.term(right))


def _is_transposed(value: Value) -> bool:
    last = len(value.shape) - 1
    return value.op == ops.Permute((*range(last - 1), last, last - 1))


def _attention(rewriter: Rewriter, left: Value, v: Term) -> Term | None:
    """The product of `left` and the values, if `left` holds the weights of an attention."""
    rounded = _before_regrouping(rewriter, left)
    given = _before_regrouping(rewriter, behind(rounded, ops.MayRound))
    weights = _before_zeroing(rewriter, given) or given
    is_softmax = weights.op == ops.Softmax(len(weights.shape) - 1)
    is_private = all(rewriter.use_count(x) == 1 for x in (left, rounded, given))
    if not is_softmax or weights.dtype.is_half or not is_private:
        return None
    found = _trace_scores(rewriter, *_before_shifting(rewriter, weights.operands[0]))
    if found is None:
        return None
    product, steps = found
    is_regrouped = left.shape != product.shape
    if is_regrouped and not _has_same_matrices(left, v.value, product):
        return None

    # A matmul with an accumulator may have narrower operands.
    q, keys = (_scaled_early(rewriter, x).cast(weights.dtype) for x in product.operands)
    rewriter.name_replacement("attention")
    values = _regrouped(v.cast(weights.dtype), left, product)
    extras = [
        _regrouped(rewriter.term(x), step.output, product)
        for step, position in steps
        for x in step.inputs[:position] + step.inputs[position + 1 :]
    ]
    spelled = tuple(ops.ScoreStep.spell(step.op.name, position) for step, position in steps)
    op = ops.StreamedAttention(spelled, causal=False, has_length=False, empty_rows_are_zero=False)
    y = q.apply(op, keys, values, *extras)
    if isinstance(rounded.op, ops.MayRound):  # A kernel rounds weights only if it rounds results.
        y = y.apply(ops.MayRound())
    if weights is not given:
        # A softmax is NaN in a whole row or nowhere in it. Such a row is to give `0 @ v`. Any other
        # NaN comes from a column of `v` that is not finite, where `0 @ v` is NaN too.
        y = (values * 0).reduce("sum", -2).where(y.map("isnan"), y)
    return y.reshape(*left.shape[:-1], v.shape[-1]) if is_regrouped else y


def _has_same_matrices(weights: Value, v: Value, product: Value) -> bool:
    """Whether `weights @ v` multiplies one matrix for each of `product`, and of as many rows."""
    leading = weights.shape[:-2]
    adds_axes = Rules().broadcast(leading, v.shape[:-2]) != leading
    return weights.shape[-2] == product.shape[-2] and not adds_axes


def _regrouped(x: Term, scores: Value, product: Value) -> Term:
    """`x`, which broadcasts against the leading axes of `scores`, for those of `product`."""
    kept = 2 if scores.shape[-2:] == product.shape[-2:] else 1
    if scores.shape == product.shape or x.rank <= kept:
        return x
    last = x.shape[-kept:]
    return x.broadcast(*scores.shape[:-kept], *last).reshape(*product.shape[:-kept], *last)


def _regroups(value: Value) -> bool:
    """Whether a reshape that keeps the last axis makes `value`."""
    return isinstance(value.op, ops.Reshape) and value.shape[-1:] == value.operands[0].shape[-1:]


def _before_regrouping(rewriter: Rewriter, value: Value) -> Value:
    return value.operands[0] if _regroups(value) and rewriter.use_count(value) == 1 else value


def _before_zeroing(rewriter: Rewriter, value: Value) -> Value | None:
    """`x` for `where(isnan(x), 0, x)`, with which PyTorch's exporters guard fully masked rows."""
    match operands_of(value, "where"):
        case test, zero, x if operands_of(test, "isnan") == (x,) and scalar_of(zero) == 0:
            is_private = rewriter.use_count(test) == 1 and rewriter.use_count(x) == 2
            return x if is_private and x.type == value.type else None
    return None


def _before_shifting(rewriter: Rewriter, scores: Value) -> tuple[Value, int]:
    """`x` for `x - max(x)`, which a softmax does anyway, and how often the formula uses it."""
    match operands_of(scores, "subtract"):
        case x, peak if isinstance(peak.op, ops.Reduce) and peak.operands == (x,):
            is_peak = peak.op.reducer == "max" and peak.op.axes == (len(x.shape) - 1,)
            if is_peak and rewriter.use_count(peak) == rewriter.use_count(scores) == 1:
                return x, 2
    return scores, 1


def _trace_scores(
    rewriter: Rewriter, scores: Value, uses: int = 1, steps_left: int = _MOST_SCORE_STEPS
) -> tuple[Value, tuple[_Step, ...]] | None:
    """The matmul behind `scores`, and the elementwise steps between."""
    if scores.node is None or rewriter.use_count(scores) != uses:
        return None
    if isinstance(scores.op, ops.MatMul):
        return scores, ()
    if _regroups(scores):
        return _trace_scores(rewriter, scores.operands[0], 1, steps_left)
    if isinstance(scores.op, ops.Elementwise) and steps_left:
        for position, operand in enumerate(scores.operands):
            is_alike = operand.type == scores.type
            if is_alike and (found := _trace_scores(rewriter, operand, 1, steps_left - 1)):
                product, steps = found
                return product, (*steps, (scores.node, position))
    return None


def _scaled_early(rewriter: Rewriter, value: Value) -> Term:
    """`value`, with its scaling by a number moved ahead of the views before that.

    A matmul that makes the keys would otherwise end in the scaling, and store them transposed.
    """
    for x, factor in either_order(value, "multiply"):
        if factor.shape or rewriter.use_count(value) != 1:
            continue
        views: list[ops.Permute | ops.Reshape | ops.Broadcast] = []
        while isinstance(x.op, ops.Permute | ops.Reshape | ops.Broadcast):
            views.append(x.op)
            (x,) = x.operands
        rewriter.name_replacement("multiply")
        scaled = rewriter.term(x) * rewriter.term(factor)
        for view in reversed(views):
            scaled = scaled.apply(view)
        return scaled
    return rewriter.term(value)
