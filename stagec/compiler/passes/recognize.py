"""Finds softmax, GELU, norms and attention that were composed by hand, and makes each one op.

Formulas on 16-bit floats stay as they are, since the rounding of each step is part of what the user
wrote.
"""

from __future__ import annotations

import math
from functools import cache

from stagec.compiler.passes.attention import attention_rule
from stagec.compiler.passes.images import follows_convolution, leading_to_convolutions
from stagec.compiler.passes.patterns import as_quotient, either_order, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter, rewrite, rewrite_if_any
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.terms import Term

#: The coefficient of each power of a variable.
Polynomial = dict[int, float]
_SLOPE = math.sqrt(2 / math.pi)
#: For the function in each form of GELU: the op, and the function's argument.
_FORMS: dict[str, tuple[ops.Gelu, Polynomial]] = {
    "tanh": (ops.Gelu("tanh"), {1: _SLOPE, 3: 0.044715 * _SLOPE}),
    "erf": (ops.Gelu("none"), {1: math.sqrt(0.5)}),
}
#: Constants that differ by no more than their rounding to float32 are the same.
_ROUNDING = 2e-7
_MOST_POLYNOMIAL_DEPTH = 6
#: From here on the gate of Mish rounds to 1, even in float64.
_OPEN_GATE = 20


def recognize(entry: Graph) -> Graph:
    """Finds softmax, GELU, the norms and Mish, and then attention around a softmax."""

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        return formula_rule(rewriter, node) or _mish_gate(rewriter, node)

    return _with_instance_norms(rewrite(rewrite(entry, rule), attention_rule))


def _with_instance_norms(entry: Graph) -> Graph:
    """A layer norm of each channel's pixels is an instance norm, which keeps the channels last."""
    leading = cache(leading_to_convolutions)

    def rule(rewriter: Rewriter, node: Node) -> Term | None:
        op = node.op
        if not isinstance(op, ops.LayerNorm) or len(node.inputs) > 1:
            return None
        (x,) = node.inputs
        if op.axis_count != len(x.shape) - 2:
            return None
        is_image = follows_convolution(x) or node.output in leading(rewriter.old)
        return rewriter.term(x).apply(ops.InstanceNorm(op.eps)) if is_image else None

    return rewrite_if_any(entry, ops.LayerNorm, rule)


def formula_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """A softmax, a GELU or a norm in place of the last node of its formula."""
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    return _softmax(rewriter, node) or _gelu(rewriter, node) or _norm(rewriter, node)


def _softmax(rewriter: Rewriter, node: Node) -> Term | None:
    """`exp(x - max(x))` over its sum, along one axis."""
    match as_quotient(node.output):
        case powers, total if exponents := operands_of(powers, "exp"):
            axis = _reduced_axis(total, "sum", powers)
            match operands_of(exponents[0], "subtract"):
                case x, peak if axis is not None and _reduced_axis(peak, "max", x) == axis:
                    return rewriter.term(x).apply(ops.Softmax(axis))
    return None


def _reduced_axis(value: Value, reducer: str, source: Value) -> int | None:
    """The axis, if `value` reduces `source` along just one."""
    if not isinstance(op := value.op, ops.Reduce) or isinstance(op, ops.PartialReduce):
        return None
    is_match = op.reducer == reducer and len(op.axes) == 1 and value.operands == (source,)
    return op.axes[0] if is_match else None


def _gelu(rewriter: Rewriter, node: Node) -> Term | None:
    """`0.5 * x * (1 + curve(u))`, with its factors and the terms of `u` in any order.

    Only in float32, since float64 would show that the user's constants are rounded unlike ours.
    """
    if node.output.dtype is not DType.float32:
        return None
    others = [factor for factor in _factors(node.output) if _number(factor) != 0.5]
    if len(others) != 2:
        return None
    for x, gate in (others, others[::-1]):
        if (op := _gated_by(gate, x)) is not None:
            return rewriter.term(x).apply(op)
    return None


def _gated_by(gate: Value, x: Value) -> ops.Gelu | None:
    """The form of GELU, if `gate` is its `1 + curve(u)` for this `x`."""
    for one, curve in either_order(gate, "add"):
        if _number(one) == 1 and isinstance(curve.op, ops.Elementwise):
            op, wanted = _FORMS.get(curve.op.function, (None, {}))
            if op and _is_close(_polynomial(curve.operands[0], x), wanted):
                return op
    return None


def _is_close(found: Polynomial, wanted: Polynomial) -> bool:
    return found.keys() == wanted.keys() and all(
        math.isclose(found[power], wanted[power], rel_tol=_ROUNDING) for power in wanted
    )


def _number(value: Value) -> float | None:
    return None if value.shape else scalar_of(value)


def _factors(value: Value) -> list[Value]:
    """The factors of `0.5 * a * b`, however it is ordered and bracketed."""
    for product, single in either_order(value, "multiply"):
        inner = operands_of(product, "multiply")
        if inner and 0.5 in map(_number, (*inner, single)):
            return [*inner, single]
    return []


def _polynomial(value: Value, x: Value, depth: int = _MOST_POLYNOMIAL_DEPTH) -> Polynomial:
    """`value` as a polynomial in `x`. It is empty if `value` is none."""
    if value is x:
        return {1: 1.0}
    if (number := _number(value)) is not None:
        return {0: number}
    function = value.op.function if isinstance(value.op, ops.Elementwise) else None
    if function not in ("add", "multiply", "divide") or depth == 0:
        return {}
    left, right = (_polynomial(operand, x, depth - 1) for operand in value.operands)
    if function == "divide":
        divisor = _number(value.operands[1])
        return {power: a / divisor for power, a in left.items()} if divisor else {}
    if function == "add":
        terms = [*left.items(), *right.items()] if left and right else []
    else:
        terms = [(i + j, a * b) for i, a in left.items() for j, b in right.items()]
    return {power: sum(a for i, a in terms if i == power) for power, _ in terms}


def _mish_gate(rewriter: Rewriter, node: Node) -> Term | None:
    """`tanh(logaddexp(x, 0))`, which is `n / (n + 2)` for `n = exp(x) * (exp(x) + 2)`."""
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    for softplus in operands_of(node.output, "tanh"):
        for x, zero in either_order(softplus, "logaddexp"):
            if _number(zero) == 0:
                power = rewriter.term(x).map("minimum", _OPEN_GATE).map("exp")
                n = power * (power + 2)
                return n / (n + 2)
    return None


def _norm(rewriter: Rewriter, node: Node) -> Term | None:
    """`y / sqrt(mean(y * y) + eps)`, which is a layer norm if `y` is centered."""
    for y, variance in _over_root(node.output):
        if (found := _mean_square(y, variance)) is not None:
            eps, count = found
            if (x := _centered(y, count)) is not None and rewriter.use_count(y) == 3:
                return rewriter.term(x).apply(ops.LayerNorm(eps, count))
            return rewriter.term(y).apply(ops.RmsNorm(eps, count))
    return _with_one_division(rewriter, node.output)


def _over_root(value: Value) -> list[tuple[Value, Value]]:
    """`(y, s)` for `y / sqrt(s)` and for `y * rsqrt(s)`."""
    match as_quotient(value):
        case y, root if squares := operands_of(root, "sqrt"):
            return [(y, squares[0])]
    pairs = either_order(value, "multiply")
    return [(y, squares[0]) for y, root in pairs if (squares := operands_of(root, "rsqrt"))]


def _averaged(value: Value) -> tuple[Value, int] | None:
    """The operand of a mean over its last axes, and their number."""
    if not isinstance(value.op, ops.Mean):
        return None
    count, rank = len(value.op.axes), len(value.shape)
    is_trailing = count and sorted(value.op.axes) == [*range(rank - count, rank)]
    return (value.operands[0], count) if is_trailing else None


def _mean_square(y: Value, variance: Value) -> tuple[float, int] | None:
    """`eps` and the number of axes, if `variance` is `mean(y * y) + eps`."""
    for mean, constant in either_order(variance, "add"):
        found, eps = _averaged(mean), scalar_of(constant)
        is_square = found is not None and _is_square(found[0], y, found[1])
        if found and is_square and eps is not None and mean.type == variance.type:
            return eps, found[1]
    return None


def _is_square(value: Value, y: Value, count: int) -> bool:
    """Whether `value` is `y * y`. `F.var` first takes the mean off a centered `y` once more."""
    match operands_of(value, "multiply"):
        case left, right if left is right:
            return left is y or (_centered(left, count) is y and _centered(y, count) is not None)
    return False


def _centered(value: Value, count: int) -> Value | None:
    """`x`, if `value` is `x - mean(x)` over the last `count` axes."""
    match operands_of(value, "subtract"):
        case x, mean if _averaged(mean) == (x, count):
            return x
    return None


def _with_one_division(rewriter: Rewriter, value: Value) -> Term | None:
    """Any other `y / sqrt(statistic)` as a product, which takes one division for each row."""
    match operands_of(value, "divide"):
        case y, root if root.shape != value.shape and (squares := operands_of(root, "sqrt")):
            if _is_statistic(squares[0], 3):
                return rewriter.term(y) * rewriter.term(squares[0]).map("rsqrt")
    return None


def _is_statistic(value: Value, depth: int) -> bool:
    if isinstance(value.op, ops.Mean | ops.Reduce):
        return True
    is_step = depth > 0 and isinstance(value.op, ops.Elementwise)
    return is_step and any(_is_statistic(operand, depth - 1) for operand in value.operands)
