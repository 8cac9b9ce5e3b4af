"""Finds the formulas that have a quicker form: the tanh GELU, and a norm's division."""

from __future__ import annotations

import math

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.terms import Term
from stagec.passes.folding import operands_of, scalar_of
from stagec.passes.rewrite import Rewriter

#: The coefficient of each power of a variable.
Polynomial = dict[int, float]

_GELU_ARGUMENT = {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}
#: Constants that differ by no more than their rounding to float32 are the same.
_ROUNDING = 2e-7
_MOST_DEPTH = 6


def quicker_formula(rewriter: Rewriter, node: Node) -> Term | None:
    """With 16-bit floats the rounding of each step is part of what the user wrote, and stays."""
    if not isinstance(node.op, ops.Elementwise) or node.output.dtype.is_half:
        return None
    # A float64 result would show the difference between the user's constants and ours.
    is_single = node.output.dtype is DType.float32
    gelu = _tanh_gelu(rewriter, node.output) if is_single else None
    return gelu or _scaled_norm(rewriter, node.output)


def _scaled_norm(rewriter: Rewriter, value: Value) -> Term | None:
    """`y / sqrt(statistic)` as a product, which takes one division for each row."""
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


def _tanh_gelu(rewriter: Rewriter, value: Value) -> Term | None:
    """`0.5 * x * (1 + tanh(u))`, with its factors and the terms of `u` in any order."""
    others = [factor for factor in _factors(value) if _number(factor) != 0.5]
    for x, gate in zip(others, reversed(others), strict=True) if len(others) == 2 else ():
        terms = operands_of(gate, "add")
        for one, curve in zip(terms, reversed(terms), strict=True):
            arguments = operands_of(curve, "tanh") if _number(one) == 1 else ()
            if arguments and _is_gelu_argument(_polynomial(arguments[0], x, _MOST_DEPTH)):
                return rewriter.term(x).apply(ops.Gelu("tanh"))
    return None


def _number(value: Value) -> float | None:
    return None if value.shape else scalar_of(value)


def _factors(value: Value) -> list[Value]:
    """The factors of `0.5 * a * b`, however it is ordered and bracketed."""
    pair = operands_of(value, "multiply")
    for product, single in zip(pair, reversed(pair), strict=True):
        inner = operands_of(product, "multiply")
        if inner and 0.5 in map(_number, (*inner, single)):
            return [*inner, single]
    return []


def _polynomial(value: Value, x: Value, depth: int) -> Polynomial | None:
    if value is x:
        return {1: 1.0}
    if (number := _number(value)) is not None:
        return {0: number}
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


def _is_gelu_argument(found: Polynomial | None) -> bool:
    if found is None or found.keys() != _GELU_ARGUMENT.keys():
        return False
    return all(math.isclose(found[k], c, rel_tol=_ROUNDING) for k, c in _GELU_ARGUMENT.items())
