"""Rules for casts and for the elementwise functions, which `FUNCTIONS` at the end lists.

ONNX's own op is used where it is exact. Others truncate, trap or are undefined for some operands,
and get guards. The functions of floats that ONNX lacks are built without access to their bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import ml_dtypes

from stagec.compiler.passes.patterns import scalar_of
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.random import threefry
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.onnx.exporter.dtypes import working_dtype
from stagec.onnx.exporter.rules import transcendental
from stagec.onnx.exporter.rules.control import loop
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope
from stagec.onnx.protos import elem_type_of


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
    """Runtimes cast through float32, which may land on a tie and then round the wrong way.

    So this takes the nearer to `x` of the two results on either side of that float32.
    """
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


def _remainder(scope: Scope, x: Term, y: Term) -> Term:
    if not x.dtype.is_float:
        return scope.compute("Mod", x, _safe_divisor(y))
    rest = scope.native("Mod", x, y, fmod=1)
    return (rest + y).where(_overshoots(rest, y), rest).map("copysign", y)


def _floor_divide(scope: Scope, x: Term, y: Term) -> Term:
    """The quotient that goes with the exact remainder, rounded step by step as NumPy does."""
    if not x.dtype.is_float:
        return _floor_divide_integers(scope, x, y)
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
    """Adds the least subnormal. If that is lost, it adds just over half an ulp, to round up."""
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
    # Where the divisor was replaced, `y` is 0 or -1, and the quotient is `x * y`.
    return quotient if divisor is y else quotient.where(divisor.map("equal", y), x * y)


def _safe_divisor(y: Term) -> Term:
    """`y`, with 1 for the divisors that can trap."""
    if scalar_of(y.value) not in (None, 0, -1):
        return y
    traps = y.map("equal", 0)
    if y.dtype.is_signed:
        traps |= y.map("equal", -1)
    return y.like(1).where(traps, y)


def _power(scope: Scope, base: Term, exponent: Term) -> Term:
    """Integers are squared and multiplied, since ONNX Runtime's `Pow` rounds through float64."""
    if base.dtype.is_float:
        return scope.compute("Pow", base, exponent)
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
    if (known := scalar_of(count.value)) is not None and 0 <= known < x.dtype.bits:
        operands = x.cast(unsigned), count.cast(unsigned)
        return scope.native("BitShift", *operands, direction=direction).cast(x.dtype)
    count = count.cast(unsigned)
    fits = count < x.dtype.bits
    shifted = scope.native("BitShift", x.cast(unsigned), count.where(fits, 0), direction=direction)
    return shifted.cast(x.dtype).where(fits, 0)


def _compare(op_type: str, scope: Scope, *operands: Term) -> Term:
    inputs = [scope.cast_for(op_type, operand) for operand in operands]
    return scope.native(op_type, *inputs, dtype=DType.bool)


def _or_equal(op_type: str, strict: str, scope: Scope, x: Term, y: Term) -> Term:
    if scope.supports(op_type, DType.float32):
        return _compare(op_type, scope, x, y)
    return x.map(strict, y) | x.map("equal", y)


def _extreme(op_type: str, wins: str, scope: Scope, x: Term, y: Term) -> Term:
    if working_dtype(op_type, scope.opset, x.dtype):
        return scope.compute(op_type, x, y)
    return x.where(x.map(wins, y), y)


def _bitwise(logical: str, scope: Scope, *operands: Term) -> Term:
    if operands[0].dtype.is_bool:
        return scope.native(logical, *operands)
    if not scope.supports(f"Bitwise{logical}", operands[0].dtype):
        raise NoFormError("bitwise functions of integers need opset 18")
    return scope.native(f"Bitwise{logical}", *operands)


def _where(scope: Scope, condition: Term, x: Term, y: Term) -> Term:
    sides = [scope.cast_for("Where", side) for side in (x, y)]
    return scope.native("Where", condition, *sides, dtype=sides[0].dtype).cast(x.dtype)


#: `function(scope, *operands)` gives the output of one elementwise function. A str is an ONNX op
#: that computes just that.
FUNCTIONS: dict[str, Callable[..., Term] | str] = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    **{name: name.title() for name in ("abs", "sign", "floor", "ceil", "round", "sqrt")},
    **{name: name.title() for name in ("exp", "log", "sin", "cos", "tanh")},
    **transcendental.FUNCTIONS,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _power,
    "maximum": partial(_extreme, "Max", "greater"),
    "minimum": partial(_extreme, "Min", "less"),
    "trunc": lambda scope, x: abs(x).map("floor").map("copysign", x),
    "rsqrt": lambda scope, x: scope.compute("Reciprocal", x.map("sqrt")),
    "copysign": _copysign,
    "nextafter": _nextafter,
    "bitwise_and": partial(_bitwise, "And"),
    "bitwise_or": partial(_bitwise, "Or"),
    "bitwise_xor": partial(_bitwise, "Xor"),
    "bitwise_invert": partial(_bitwise, "Not"),
    "bitwise_left_shift": partial(_shift, direction="LEFT"),
    "bitwise_right_shift": _shift_right,
    "equal": partial(_compare, "Equal"),
    "not_equal": lambda scope, x, y: ~x.map("equal", y),
    "less": partial(_compare, "Less"),
    "less_equal": partial(_or_equal, "LessOrEqual", "less"),
    "greater": partial(_compare, "Greater"),
    "greater_equal": partial(_or_equal, "GreaterOrEqual", "greater"),
    "isnan": partial(_compare, "IsNaN"),
    "isinf": partial(_compare, "IsInf"),
    "isfinite": lambda scope, x: abs(x) < math.inf,
    "signbit": _signbit,
    "where": _where,
}


def _elementwise(scope: Scope, op: ops.Elementwise, *operands: Term) -> Term:
    """A function of 16-bit floats is computed in float32, and rounded once."""
    dtype = operands[-1].dtype
    if not dtype.is_half or op.function == "nextafter":
        rule = FUNCTIONS[op.function]
        return scope.compute(rule, *operands) if isinstance(rule, str) else rule(scope, *operands)
    result = scope.make(op, *(operand.widen() for operand in operands))
    return result if op.facts.is_predicate else result.cast(dtype)


def _threefry(scope: Scope, op: ops.Threefry, *words: Term) -> Term:
    encrypted: tuple[Term, Term] = threefry(*words)
    return (encrypted[0].cast(DType.uint64) << 32) | encrypted[1].cast(DType.uint64)


def _bit_cast(scope: Scope, op: ops.BitCast, x: Term) -> Term:
    if scope.opset < 26:
        raise NoFormError("it needs opset 26")
    return scope.native("BitCast", x, dtype=op.dtype, to=elem_type_of(op.dtype))


RULES: dict[type[Op], Rule] = {
    ops.BitCast: _bit_cast,
    ops.Cast: _cast,
    ops.Elementwise: _elementwise,
    ops.Threefry: _threefry,
}
