"""Finds layer norms and RMS norms that were composed by hand."""

from __future__ import annotations

from stagec.compiler.passes.patterns import as_quotient, either_order, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter
from stagec.ir import ops
from stagec.ir.graph import Node, Value
from stagec.ir.terms import Term


def norm_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """With 16-bit floats the rounding of each step is part of what the user wrote, and stays."""
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    for y, spread in _over_root(node.output):
        if (found := _mean_square(y, spread)) is not None:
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


def _mean_square(y: Value, spread: Value) -> tuple[float, int] | None:
    """`eps` and the number of axes, if `spread` is `mean(y * y) + eps`."""
    for mean, constant in either_order(spread, "add"):
        found, eps = _averaged(mean), scalar_of(constant)
        is_square = found is not None and _is_square(found[0], y, found[1])
        if found and is_square and eps is not None and mean.type == spread.type:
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
