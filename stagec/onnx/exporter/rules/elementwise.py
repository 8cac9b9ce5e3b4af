"""Rules for casts and for the elementwise functions, which `FUNCTIONS` at the end lists.

ONNX's own op is used where it is exact. Others truncate, trap or are undefined for some operands,
and get guards. The functions of floats that ONNX lacks are built without access to their bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import ml_dtypes

from stagec.compiler.passes.patterns import scalar_of
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.onnx.exporter.dtypes import working_dtype
from stagec.onnx.exporter.rules import transcendental
from stagec.onnx.exporter.rules.control import loop
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope

#: `function(scope, *operands)` gives the output of one elementwise function.
Function: TypeAlias = Callable[..., Term]


def _cast(scope: Scope, op: ops.Cast, x: Term) -> Term:
    if x.dtype.is_float and op.dtype.is_integer:
        return _saturate(scope, x.widen(), op.dtype)
    if op.dtype is DType.bfloat16:
        rounds_twice = x.dtype is DType.float64 or (x.dtype.is_integer and x.dtype.bits >= 32)
    else:
        rounds_twice = x.dtype is DType.float64 and op.dtype is DType.float16
    if rounds_twice:
        return _round_once(scope, x.cast(DType.float64), op.dtype)
    return scope.native_cast(x, op.dtype)


def _saturate(scope: Scope, x: Term, dtype: DType) -> Term:
    """ONNX leaves NaN and the values out of range undefined."""
    too_low, too_high = x < dtype.lowest, x >= dtype.highest
    is_undefined = too_low | too_high | x.map("isnan")
    whole = scope.native_cast(x.like(0).where(is_undefined, x), dtype)
    capped = whole.like(dtype.highest).where(too_high, whole)
    return whole.like(dtype.lowest).where(too_low, capped)


def _round_once(scope: Scope, x: Term, dtype: DType) -> Term:
    """Runtimes round to float32 on the way, which can make a tie. So both sides of it are tried."""
    single = x.cast(DType.float32)
    near = single.cast(dtype)
    far = (single + (single - near.widen())).cast(dtype)
    far_error, near_error = (abs(x - side.cast(x.dtype)) for side in (far, near))
    return far.where(far_error < near_error, near)


def _signbit(scope: Scope, x: Term) -> Term:
    """The reciprocal tells the zeros apart. No arithmetic tells the sign of a NaN."""
    return (x < 0) | (scope.compute("Reciprocal", x) < 0)


def _copysign(scope: Scope, x: Term, y: Term) -> Term:
    return abs(x) * x.like(-1).where(y.map("signbit"), 1)


def _remainder_of_floats(scope: Scope, x: Term, y: Term) -> Term:
    rest = scope.native("Mod", x, y, fmod=1)
    return (rest + y).where(_overshoots(rest, y), rest).map("copysign", y)


def _floor_divide_floats(scope: Scope, x: Term, y: Term) -> Term:
    """The quotient that goes with the exact remainder, rounded step by step as NumPy does."""
    rest, ratio = scope.native("Mod", x, y, fmod=1), x / y
    almost_whole = (x - rest) / y - _overshoots(rest, y).cast(x.dtype)
    below = almost_whole.map("floor")
    whole = below + (almost_whole - below > 0.5).cast(x.dtype)
    return ratio.where(y.map("equal", 0), whole).map("copysign", ratio)


def _overshoots(rest: Term, y: Term) -> Term:
    """Whether a division towards zero that left `rest` has rounded up."""
    signs_differ = (rest < 0) ^ (y < 0)
    return rest.map("not_equal", 0) & signs_differ


def _nextafter(scope: Scope, x: Term, y: Term) -> Term:
    """Adds the least step, or else just over half of the last place, which rounds to all of it."""
    facts = ml_dtypes.finfo(x.dtype.dtype)
    epsilon, largest = float(facts.eps), float(facts.max)
    direction = x.like(1).where(x < y, -1)
    near = x + direction * float(facts.smallest_subnormal)
    # Scaling keeps the step of a small number from underflowing.
    scale = x.like(2 / epsilon).where(abs(x) < 1, 1)
    scaled = x * scale
    over_half_an_ulp = abs(scaled) * (epsilon / 2 * (1 + epsilon))
    far = (scaled + direction * over_half_an_ulp) / scale
    moved = far.where(near.map("equal", x), near)
    moved = x.like(largest).where(x.map("isinf"), moved)
    size = abs(x.where(x.map("equal", y), moved))
    is_negative = y.map("signbit").where(x.map("equal", 0), x < 0)
    is_undefined = x.map("isnan") | y.map("isnan")
    signed = size * x.like(-1).where(is_negative, 1)
    return x.like(math.nan).where(is_undefined, signed)


def _floor_divide_integers(scope: Scope, x: Term, y: Term) -> Term:
    """A division by zero gives 0, and the lowest integer divided by -1 wraps to itself."""
    divisor = _safe_divisor(y)
    quotient = scope.compute("Div", x, divisor)
    if x.dtype.is_signed:
        is_negative = (x < 0) ^ (y < 0)
        is_inexact = (quotient * divisor).map("not_equal", x)
        quotient -= (is_negative & is_inexact).cast(x.dtype)
    # A divisor that was replaced by 1 is 0 or -1, and so is also the right factor.
    return quotient if divisor is y else quotient.where(divisor.map("equal", y), x * y)


def _remainder_of_integers(scope: Scope, x: Term, y: Term) -> Term:
    return scope.compute("Mod", x, _safe_divisor(y))


def _safe_divisor(y: Term) -> Term:
    """`y`, with 1 for the divisors that can trap."""
    if scalar_of(y.value) not in (None, 0, -1):
        return y
    traps = y.map("equal", 0)
    if y.dtype.is_signed:
        traps |= y.map("equal", -1)
    return y.like(1).where(traps, y)


def _integer_power(scope: Scope, base: Term, exponent: Term) -> Term:
    """Squares and multiplies, since ONNX Runtime's `Pow` rounds through float64."""
    is_negative = exponent < 0
    rest = exponent.map("remainder", 2).where(is_negative, exponent)
    ones = base.like(1).broadcast(*Rules().broadcast(base.shape, exponent.shape))

    def test(inner: Scope, product: Term, square: Term, rest: Term) -> Term:
        return (rest > 0).reduce("max", *range(rest.rank)).reshape()

    def step(inner: Scope, product: Term, square: Term, rest: Term) -> list[Term]:
        is_odd = rest.map("remainder", 2).map("equal", 1)
        halved = inner.compute("Div", rest, rest.like(2))
        return [(product * square).where(is_odd, product), square * square, halved]

    product, *_ = loop(scope, test, step, [ones, base, rest])
    vanishes = is_negative & abs(base).map("not_equal", 1)
    return product.like(0).where(vanishes, product)


def _shift_right(scope: Scope, x: Term, count: Term) -> Term:
    """A negative number is inverted for the shift, which then fills it with ones."""
    if not x.dtype.is_signed:
        return _shift(scope, x, count, "RIGHT")
    is_negative = x < 0
    shifted = _shift(scope, (-1 - x).where(is_negative, x), count, "RIGHT")
    return (-1 - shifted).where(is_negative, shifted)


def _shift(scope: Scope, x: Term, count: Term, direction: str) -> Term:
    """A count that is negative, or as large as the width, leaves no bit."""
    unsigned = DType.uint64 if x.dtype.bits == 64 else DType.uint32
    count = count.cast(unsigned)
    fits = count < x.dtype.bits
    shifted = scope.native("BitShift", x.cast(unsigned), count.where(fits, 0), direction=direction)
    return shifted.cast(x.dtype).where(fits, 0)


def _direct(op_type: str) -> Function:
    return lambda scope, *operands: scope.compute(op_type, *operands)


def _predicate(op_type: str) -> Function:
    def rule(scope: Scope, *operands: Term) -> Term:
        inputs = [scope.cast_for(op_type, operand) for operand in operands]
        return scope.native(op_type, *inputs, dtype=DType.bool)

    return rule


def _or_equal(op_type: str, strict: str) -> Function:
    def rule(scope: Scope, x: Term, y: Term) -> Term:
        if scope.supports(op_type, DType.float32):
            return _predicate(op_type)(scope, x, y)
        return x.map(strict, y) | x.map("equal", y)

    return rule


def _extreme(op_type: str, wins: str) -> Function:
    def rule(scope: Scope, x: Term, y: Term) -> Term:
        if working_dtype(op_type, scope.opset, x.dtype):
            return scope.compute(op_type, x, y)
        return x.where(x.map(wins, y), y)

    return rule


def _bitwise(logical: str) -> Function:
    def rule(scope: Scope, *operands: Term) -> Term:
        if operands[0].dtype.is_bool:
            return scope.native(logical, *operands)
        if not scope.supports(f"Bitwise{logical}", operands[0].dtype):
            raise NoFormError("bitwise functions of integers need opset 18")
        return scope.native(f"Bitwise{logical}", *operands)

    return rule


def _by_kind(for_floats: Function, for_integers: Function) -> Function:
    return lambda scope, x, y: (for_floats if x.dtype.is_float else for_integers)(scope, x, y)


def _where(scope: Scope, condition: Term, x: Term, y: Term) -> Term:
    sides = [scope.cast_for("Where", side) for side in (x, y)]
    return scope.native("Where", condition, *sides, dtype=sides[0].dtype).cast(x.dtype)


FUNCTIONS: dict[str, Function] = {
    "add": _direct("Add"),
    "subtract": _direct("Sub"),
    "multiply": _direct("Mul"),
    "divide": _direct("Div"),
    "floor_divide": _by_kind(_floor_divide_floats, _floor_divide_integers),
    "remainder": _by_kind(_remainder_of_floats, _remainder_of_integers),
    "pow": _by_kind(_direct("Pow"), _integer_power),
    "maximum": _extreme("Max", "greater"),
    "minimum": _extreme("Min", "less"),
    "negative": _direct("Neg"),
    "abs": _direct("Abs"),
    "sign": _direct("Sign"),
    "floor": _direct("Floor"),
    "ceil": _direct("Ceil"),
    "trunc": lambda scope, x: abs(x).map("floor").map("copysign", x),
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
    "copysign": _copysign,
    "nextafter": _nextafter,
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_xor": _bitwise("Xor"),
    "bitwise_invert": _bitwise("Not"),
    "bitwise_left_shift": partial(_shift, direction="LEFT"),
    "bitwise_right_shift": _shift_right,
    "equal": _predicate("Equal"),
    "not_equal": lambda scope, x, y: ~x.map("equal", y),
    "less": _predicate("Less"),
    "less_equal": _or_equal("LessOrEqual", "less"),
    "greater": _predicate("Greater"),
    "greater_equal": _or_equal("GreaterOrEqual", "greater"),
    "isnan": _predicate("IsNaN"),
    "isinf": _predicate("IsInf"),
    "isfinite": lambda scope, x: abs(x) < math.inf,
    "signbit": _signbit,
    "where": _where,
}


def _elementwise(scope: Scope, op: ops.Elementwise, *operands: Term) -> Term:
    """A function of 16-bit floats is computed in float32, and rounded once."""
    dtype = operands[-1].dtype
    if not dtype.is_half or op.function == "nextafter":
        return FUNCTIONS[op.function](scope, *operands)
    result = scope.make(op, *(operand.widen() for operand in operands))
    return result if op.facts.is_predicate else result.cast(dtype)


RULES: dict[type[Op], Rule] = {ops.Cast: _cast, ops.Elementwise: _elementwise}
