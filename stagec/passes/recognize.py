"""Finds softmax and attention that were composed by hand.

Norms and activations expand into the ops that a user would write, and fuse alike. The few whose
usual spelling is slower are in `formulas`.
"""

from __future__ import annotations

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.terms import Term
from stagec.passes.folding import operands_of, scalar_of
from stagec.passes.formulas import quicker_formula
from stagec.passes.rewrite import Rewriter, rewrite

_MOST_SCORE_STEPS = 8


def recognize(entry: Graph) -> Graph:
    """Turns hand-composed softmax into one op, and then attention around it."""
    return rewrite(rewrite(entry, formula_rule), attention_rule)


def formula_rule(rewriter: Rewriter, node: Node) -> Term | None:
    return _softmax(rewriter, node) or quicker_formula(rewriter, node)


def _reduced_axis(value: Value, reducer: str, source: Value) -> int | None:
    """The axis, if `value` reduces just one of `source`."""
    match value.op:
        case ops.PartialReduce():
            return None
        case ops.Reduce(found, (axis,)) if found == reducer and value.operands == (source,):
            return axis
    return None


def _as_quotient(value: Value) -> tuple[Value, ...]:
    """`(a, b)` for `a / b` and for `a * (1 / b)`."""
    factors = operands_of(value, "multiply")
    for a, other in zip(factors, reversed(factors), strict=True):
        match operands_of(other, "divide"):
            case one, b if scalar_of(one) == 1 and not one.shape:
                return a, b
    return operands_of(value, "divide")


def _softmax(rewriter: Rewriter, node: Node) -> Term | None:
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    match _as_quotient(node.output):
        case powers, total if exponents := operands_of(powers, "exp"):
            axis = _reduced_axis(total, "sum", powers)
            match operands_of(exponents[0], "subtract"):
                case x, peak if axis is not None and _reduced_axis(peak, "max", x) == axis:
                    return rewriter.term(x).apply(ops.Softmax(axis))
    return None


def attention_rule(rewriter: Rewriter, node: Node) -> Term | None:
    if not isinstance(node.op, ops.MatMul):
        return None
    weights, v = node.inputs
    is_softmax = weights.op == ops.Softmax(len(weights.shape) - 1)
    # With 16-bit floats, the rounding of scores and weights is part of what the user wrote.
    if not is_softmax or weights.dtype.is_half or not rewriter.has_one_use(weights):
        return None
    found = _trace_scores(rewriter, weights.operands[0], _MOST_SCORE_STEPS)
    if found is None:
        return None
    product, steps, extras = found
    op = ops.StreamedAttention(steps, causal=False, has_length=False, empty_rows_are_zero=False)
    q, *others = map(rewriter.term, (*product.operands, v, *extras))
    return q.apply(op, *others)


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
