"""Division that rounds down and its remainder, powers, and the hypotenuse."""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import exponential
from stagec.compiler.codegen.math.floats import (
    Pair,
    at_least,
    at_most,
    bits_of,
    copysign,
    flip_sign,
    floor,
    is_finite,
    is_infinite,
    layout_of,
    multiply,
    nearest,
    split,
    sqrt,
)
from stagec.ir.dtypes import DType

# Constant exponents for which a few operations are exact enough.
_SHORTCUTS: dict[float, Callable[[Val], Val]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: x.eq(-math.inf).select(math.inf, abs(sqrt(x))),
}
# With an exponent beyond this, every float64 but 1 overflows or vanishes.
_HUGE_EXPONENT = 2.0**70


def floor_divide(x: Val, y: Val) -> Val:
    """An integer divided by zero gives 0, and the lowest one divided by -1 wraps to itself."""
    if x.dtype.is_float:
        return _float_floor_divide(x, y)
    divisor = _safe_divisor(y)
    quotient = x // divisor
    if x.dtype.is_signed:
        quotient = y.eq(-1).select(-x, quotient - _overshoots(x % divisor, y).to(x.dtype))
    return y.eq(0).select(0, quotient)


def remainder(x: Val, y: Val) -> Val:
    """It has the sign of the divisor. An integer modulo zero gives 0."""
    rest = _float_modulo(x, y) if x.dtype.is_float else x % _safe_divisor(y)
    rest = _overshoots(rest, y).select(rest + y, rest)
    return copysign(rest, y) if x.dtype.is_float else rest


def _safe_divisor(y: Val) -> Val:
    """`y`, with 1 for the divisors that can trap."""
    traps = y.eq(0) | y.eq(-1) if y.dtype.is_signed else y.eq(0)
    return traps.select(1, y)


def _overshoots(rest: Val, y: Val) -> Val:
    """Whether a division towards zero that left `rest` has rounded up."""
    return rest.ne(0) & (rest < 0).ne(y < 0)


def _float_floor_divide(x: Val, y: Val) -> Val:
    """The quotient that goes with the exact remainder, rounded step by step as NumPy does."""
    rest = _float_modulo(x, y)
    almost_whole = (x - rest) / y - _overshoots(rest, y).to(x.dtype)
    below = floor(almost_whole)
    whole = (almost_whole - below > 0.5).select(below + 1, below)
    ratio = x / y
    return y.eq(0).select(ratio, almost_whole.eq(0).select(copysign(x.like(0), ratio), whole))


def _float_modulo(x: Val, y: Val) -> Val:
    """C's fmod: the exact remainder of the division towards zero."""
    is_defined = is_finite(x) & (abs(y) > 0)
    divides = is_defined & is_finite(y)
    rest = _positive_modulo(divides.select(abs(x), 0), divides.select(abs(y), 1))
    return divides.select(copysign(rest, x), is_defined.select(x, math.nan))


def _positive_modulo(dividend: Val, divisor: Val) -> Val:
    """The remainder of finite positive floats. Of a short quotient, one fused step finds it."""
    b = dividend.builder
    if not b.target.has_fma:
        return _long_division(dividend, divisor)
    digits = floor(dividend / divisor)
    rest = b.fma(-digits, divisor, dividend)
    is_long = digits >= 2.0 ** layout_of(rest).fraction_bits
    return b.choose(
        is_long.any(),
        lambda: [_long_division(dividend, divisor)],
        lambda: [(rest < 0).select(rest + divisor, rest)],
    )[0]


def _long_division(dividend: Val, divisor: Val) -> Val:
    """The same for any quotient. That of each step is short, so the step is exact."""
    layout = layout_of(dividend)
    _, significand = exponential.split_exponent(divisor)
    step_bits = layout.precision // 2 - 3

    def subtract_multiple(carried: list[Val]) -> list[Val]:
        (rest,) = carried
        leading_power = (bits_of(rest) & layout.exponent_mask).bitcast(rest.dtype)
        shifted = at_least(leading_power * 2.0**-step_bits * significand, divisor)
        digits = floor(rest / shifted)
        high, low = split(shifted)
        rest = rest - digits * high - digits * low
        return [(rest < 0).select(rest + shifted, rest)]

    b = dividend.builder
    (rest,) = b.repeat([dividend], lambda rest: (rest[0] >= divisor).any(), subtract_multiple)
    return rest


def power(base: Val, exponent: Val) -> Val:
    if exponent.known is not None and exponent.known in _SHORTCUTS:
        return _SHORTCUTS[exponent.known](base)
    return _float_power(base, exponent) if base.dtype.is_float else _integer_power(base, exponent)


def _integer_power(base: Val, exponent: Val) -> Val:
    """Squares and multiplies. With a negative exponent, only 1 and -1 give anything but 0."""

    def take_bit(carried: list[Val]) -> list[Val]:
        product, square, bits = carried
        return [(bits & 1).ne(0).select(product * square, product), square * square, bits >> 1]

    is_negative = exponent < 0
    start = [base.like(1), base, bits_of(is_negative.select(exponent & 1, exponent))]
    product, _, _ = base.builder.repeat(start, lambda carried: carried[2].ne(0).any(), take_bit)
    if not base.dtype.is_signed:
        return product
    return (is_negative & base.ne(1) & base.ne(-1)).select(0, product)


def _float_power(base: Val, exponent: Val) -> Val:
    """C's pow, with its special cases."""
    magnitude = abs(base)
    result = _positive_power(magnitude, exponent)
    is_whole = nearest(exponent).eq(exponent)
    half = exponent * 0.5
    is_odd = is_whole & nearest(half).ne(half)
    result = is_odd.select(flip_sign(result, base), result)
    result = ((base < 0) & is_finite(base) & ~is_whole).select(math.nan, result)
    is_one = exponent.eq(0) | base.eq(1) | (magnitude.eq(1) & is_infinite(exponent))
    return is_one.select(1, result)


def _positive_power(base: Val, exponent: Val) -> Val:
    """exp(exponent * log(base)), in a higher precision because exp magnifies the errors."""
    if base.dtype is DType.float32:
        # The limits are chosen among float32s, which take half as many registers.
        limits = exponential.with_limits(base, base.like(0)).to(DType.float64)
        wide = exponential.wide_log2(base) + limits
        return exponential.wide_exp2(exponent.to(DType.float64) * wide)
    logarithm = exponential.log_extended(base)
    limited = Pair(exponential.with_limits(base, logarithm.high), logarithm.low)
    bounded = at_least(at_most(exponent, _HUGE_EXPONENT), -_HUGE_EXPONENT)
    return exponential.exp_extended(multiply(limited, Pair(bounded, base.like(0))))


def hypot(x: Val, y: Val) -> Val:
    """An infinite side gives infinity, even if the other is NaN."""
    if x.dtype is DType.float32:
        length = _length(x.to(DType.float64), y.to(DType.float64)).to(x.dtype)
    else:
        length = _scaled_length(x, y)
    return (is_infinite(x) | is_infinite(y)).select(math.inf, length)


def _length(x: Val, y: Val) -> Val:
    return sqrt(x.builder.fma(x, x, y * y))


def _scaled_length(x: Val, y: Val) -> Val:
    """Scales float64 sides by a power of two where their squares would leave the range."""
    longer = at_least(abs(x), abs(y))
    enlarged = (longer < 2.0**-400).select(2.0**600, x.like(1))
    scale = (longer > 2.0**400).select(2.0**-600, enlarged)
    return _length(x * scale, y * scale) / scale
