"""Finds a softmax that was composed by hand."""

from __future__ import annotations

from stagec.compiler.passes.patterns import as_quotient, operands_of
from stagec.compiler.passes.rewrite import Rewriter
from stagec.ir import ops
from stagec.ir.graph import Node, Value
from stagec.ir.terms import Term


def softmax_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """`exp(x - max(x))` over its sum, along one axis."""
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    match as_quotient(node.output):
        case powers, total if exponents := operands_of(powers, "exp"):
            axis = _reduced_axis(total, "sum", powers)
            match operands_of(exponents[0], "subtract"):
                case x, peak if axis is not None and _reduced_axis(peak, "max", x) == axis:
                    return rewriter.term(x).apply(ops.Softmax(axis))
    return None


def _reduced_axis(value: Value, reducer: str, source: Value) -> int | None:
    """The axis, if `value` reduces just one of `source`."""
    match value.op:
        case ops.PartialReduce():
            return None
        case ops.Reduce(found, (axis,)) if found == reducer and value.operands == (source,):
            return axis
    return None
