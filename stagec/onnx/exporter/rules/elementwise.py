"""The rule for each of `ir.ops.FUNCTIONS`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.terms import Term
from stagec.onnx.exporter import kernels
from stagec.onnx.exporter.rules import floats, integers, transcendental
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope

Function: TypeAlias = Callable[..., Term]


def _direct(op_type: str) -> Function:
    return lambda scope, *operands: scope.compute(op_type, *operands)


def _predicate(op_type: str) -> Function:
    def rule(scope: Scope, *operands: Term) -> Term:
        carried = [scope.carried(op_type, operand) for operand in operands]
        return scope.native(op_type, *carried, dtype=DType.bool)

    return rule


def _or_equal(op_type: str, strict: str) -> Function:
    def rule(scope: Scope, x: Term, y: Term) -> Term:
        if scope.has(op_type, DType.float32):
            return _predicate(op_type)(scope, x, y)
        return x.map(strict, y).map("bitwise_or", x.map("equal", y))

    return rule


def _extreme(op_type: str, wins: str) -> Function:
    def rule(scope: Scope, x: Term, y: Term) -> Term:
        if kernels.carrier(op_type, scope.opset, x.dtype):
            return scope.compute(op_type, x, y)
        return x.where(x.map(wins, y), y)

    return rule


def _bitwise(logical: str) -> Function:
    def rule(scope: Scope, *operands: Term) -> Term:
        if operands[0].dtype.is_bool:
            return scope.native(logical, *operands)
        if not scope.has(f"Bitwise{logical}", operands[0].dtype):
            raise NoFormError("bitwise functions of integers need opset 18")
        return scope.native(f"Bitwise{logical}", *operands)

    return rule


def _by_kind(for_floats: Function, for_integers: Function) -> Function:
    return lambda scope, x, y: (for_floats if x.dtype.is_float else for_integers)(scope, x, y)


def _where(scope: Scope, condition: Term, x: Term, y: Term) -> Term:
    sides = [scope.carried("Where", side) for side in (x, y)]
    return scope.native("Where", condition, *sides, dtype=sides[0].dtype).cast(x.dtype)


FUNCTIONS: dict[str, Function] = {
    "add": _direct("Add"),
    "subtract": _direct("Sub"),
    "multiply": _direct("Mul"),
    "divide": _direct("Div"),
    "floor_divide": _by_kind(floats.floor_divide, integers.floor_divide),
    "remainder": _by_kind(floats.remainder, integers.remainder),
    "pow": _by_kind(_direct("Pow"), integers.power),
    "maximum": _extreme("Max", "greater"),
    "minimum": _extreme("Min", "less"),
    "negative": _direct("Neg"),
    "abs": _direct("Abs"),
    "sign": _direct("Sign"),
    "floor": _direct("Floor"),
    "ceil": _direct("Ceil"),
    "trunc": lambda scope, x: x.map("abs").map("floor").map("copysign", x),
    "round": _direct("Round"),
    "sqrt": _direct("Sqrt"),
    "rsqrt": lambda scope, x: scope.compute("Reciprocal", x.map("sqrt")),
    "exp": _direct("Exp"),
    "log": _direct("Log"),
    "log2": lambda scope, x: (x.cast(DType.float64).map("log") / math.log(2)).cast(x.dtype),
    "log10": lambda scope, x: (x.cast(DType.float64).map("log") / math.log(10)).cast(x.dtype),
    "sin": _direct("Sin"),
    "cos": _direct("Cos"),
    "tanh": _direct("Tanh"),
    **transcendental.FUNCTIONS,
    "copysign": floats.copysign,
    "nextafter": floats.next_after,
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_xor": _bitwise("Xor"),
    "bitwise_invert": _bitwise("Not"),
    "bitwise_left_shift": integers.shift_left,
    "bitwise_right_shift": integers.shift_right,
    "equal": _predicate("Equal"),
    "not_equal": lambda scope, x, y: x.map("equal", y).map("bitwise_invert"),
    "less": _predicate("Less"),
    "less_equal": _or_equal("LessOrEqual", "less"),
    "greater": _predicate("Greater"),
    "greater_equal": _or_equal("GreaterOrEqual", "greater"),
    "isnan": _predicate("IsNaN"),
    "isinf": _predicate("IsInf"),
    "isfinite": lambda scope, x: x.map("abs").map("less", math.inf),
    "signbit": floats.sign_bit,
    "where": _where,
}


def _elementwise(scope: Scope, op: ops.Elementwise, *operands: Term) -> Term:
    """A function of 16-bit floats is computed in float32, and rounded once."""
    dtype = operands[-1].dtype
    if not dtype.is_half or op.function == "nextafter":
        return FUNCTIONS[op.function](scope, *operands)
    result = scope.make(op, *(operand.widen() for operand in operands))
    return result if op.facts.is_predicate else result.cast(dtype)


RULES: dict[type[Op], Rule] = {ops.Elementwise: _elementwise}
