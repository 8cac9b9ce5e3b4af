"""Division that rounds down, and its remainder, which has the sign of the divisor."""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.extended import split
from stagec.compiler.codegen.math.floats import (
    absolute,
    at_least,
    bits_of,
    copysign,
    is_finite,
    layout_of,
)
from stagec.compiler.codegen.math.logarithm import decompose
from stagec.compiler.codegen.math.rounding import floor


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
    """An integer modulo zero gives 0."""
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
    is_defined = is_finite(x) & (absolute(y) > 0)
    divides = is_defined & is_finite(y)
    rest = _long_division(divides.select(absolute(x), 0), divides.select(absolute(y), 1))
    return divides.select(copysign(rest, x), is_defined.select(x, math.nan))


def _long_division(dividend: Val, divisor: Val) -> Val:
    """The remainder of finite positive floats. Each step's quotient is short, so it is exact."""
    layout = layout_of(dividend)
    _, significand = decompose(divisor)
    step_bits = layout.precision // 2 - 3

    def subtract_multiple(carried: list[Val]) -> list[Val]:
        (rest,) = carried
        leading_power = (bits_of(rest) & layout.exponent_mask).bitcast(rest.dtype)
        shifted = at_least(leading_power * 2.0**-step_bits * significand, divisor)
        digits = floor(rest / shifted)
        high, low = split(shifted)
        rest = rest - digits * high - digits * low
        return [(rest < 0).select(rest + shifted, rest)]

    (rest,) = dividend.builder.repeat(
        [dividend], lambda carried: (carried[0] >= divisor).any(), subtract_multiple
    )
    return rest
