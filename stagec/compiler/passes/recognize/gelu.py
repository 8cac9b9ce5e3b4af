"""Finds a GELU that was composed by hand."""

from __future__ import annotations

import math

from stagec.compiler.passes.patterns import either_order, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.terms import Term

#: The coefficient of each power of a variable.
Polynomial = dict[int, float]

_SLOPE = math.sqrt(2 / math.pi)
#: For each curve: the op, and the curve's argument.
_FORMS: dict[str, tuple[ops.Gelu, Polynomial]] = {
    "tanh": (ops.Gelu("tanh"), {1: _SLOPE, 3: 0.044715 * _SLOPE}),
    "erf": (ops.Gelu("none"), {1: math.sqrt(0.5)}),
}
#: Constants that differ by no more than their rounding to float32 are the same.
_ROUNDING = 2e-7
_MOST_DEPTH = 6


def gelu_rule(rewriter: Rewriter, node: Node) -> Term | None:
    """`0.5 * x * (1 + curve(u))`, with its factors and the terms of `u` in any order.

    With 16-bit floats the rounding of each step is part of what the user wrote, and a float64
    result would show the difference between the user's constants and ours.
    """
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype is not DType.float32:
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
        if _number(one) != 1:
            continue
        for function, (op, wanted) in _FORMS.items():
            arguments = operands_of(curve, function)
            if arguments and _is_close(_polynomial(arguments[0], x, _MOST_DEPTH), wanted):
                return op
    return None


def _number(value: Value) -> float | None:
    return None if value.shape else scalar_of(value)


def _factors(value: Value) -> list[Value]:
    """The factors of `0.5 * a * b`, however it is ordered and bracketed."""
    for product, single in either_order(value, "multiply"):
        inner = operands_of(product, "multiply")
        if inner and 0.5 in map(_number, (*inner, single)):
            return [*inner, single]
    return []


def _polynomial(value: Value, x: Value, depth: int) -> Polynomial | None:
    if value is x:
        return {1: 1.0}
    if (number := _number(value)) is not None:
        return {0: number}
    match operands_of(value, "divide"):
        case dividend, divisor if depth and (number := _number(divisor)):
            found = _polynomial(dividend, x, depth - 1)
            return found and {power: coefficient / number for power, coefficient in found.items()}
    operands = operands_of(value, "add") or operands_of(value, "multiply")
    if not operands or depth == 0:
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in operands)
    if left is None or right is None:
        return None
    terms = [*left.items(), *right.items()]
    if operands_of(value, "multiply"):
        terms = [(i + j, a * b) for i, a in left.items() for j, b in right.items()]
    result: Polynomial = {}
    for power, coefficient in terms:
        result[power] = result.get(power, 0) + coefficient
    return result


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[k], c, rel_tol=_ROUNDING) for k, c in wanted.items())
