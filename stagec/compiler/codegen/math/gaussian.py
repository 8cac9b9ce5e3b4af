"""The error functions, and the normal distribution function that GELU is made of."""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.exponential import LN2, Reduced, exp_in_range, expm1_reduced
from stagec.compiler.codegen.math.floats import (
    at_most,
    bits_of,
    exact_product,
    flip_sign,
    horner,
    layout_of,
    polynomial,
    sign_bit,
)
from stagec.ir.dtypes import DType

# The arguments from which erf rounds to 1, and erfc to 0. The polynomials are fitted up to them.
_ERF_LIMIT = {DType.float32: 4, DType.float64: 6}
_ERFC_LIMIT = {DType.float32: 10.1, DType.float64: 27.3}
# erfc is computed 2**_HEADROOM times too large, so that only its last step can be subnormal.
_HEADROOM = 64


def erf(x: Val) -> Val:
    magnitude = at_most(abs(x), _ERF_LIMIT[x.dtype])
    series = polynomial(magnitude * magnitude, coefficients.ERF_NEAR)
    near = x.builder.fma(magnitude, series, magnitude)
    far = 1 - exp_in_range(polynomial(magnitude - 1, coefficients.ERF_FAR))
    return flip_sign((magnitude < 1).select(near, far), x)


def erfc(x: Val) -> Val:
    """exp(-x**2) over a divisor that is almost linear in |x|, mirrored for a negative `x`."""
    fma, quotient = x.builder.fma, x.builder.quotient
    # Arithmetic that underflows is slow on many CPUs, so lanes that vanish compute erfc(0).
    vanishes = abs(x) > _ERFC_LIMIT[x.dtype]
    magnitude = vanishes.select(0, abs(x))

    # The exponential would magnify the square's rounding error a hundredfold.
    exponent = exact_product(magnitude, -magnitude)
    reduced = Reduced(exponent.high, layout_of(x).bias + _HEADROOM)
    gaussian = 1 + expm1_reduced(reduced.head + reduced.plus_tail(exponent.low))

    q = quotient(magnitude, magnitude + 2)
    bend = fma(q, polynomial(q - 0.5, coefficients.ERFC), 1)
    divisor = fma(magnitude, coefficients.ROOT_PI, bend)
    tail = vanishes.select(0, quotient(gaussian, divisor) * reduced.power() * 2.0**-_HEADROOM)
    return (x < 0).select(2 - tail, tail)


def normal_cdf(x: Val) -> Val:
    """The chance that a standard normal variable is below `x`.

    Far below zero, its relative error grows as that of a rounded argument would: with x**2.
    """
    if x.dtype is not DType.float32:
        return 0.5 * erfc(x * -math.sqrt(0.5))
    tail = _normal_tail(abs(x))
    return sign_bit(x).select(tail, 1 - tail)


def _normal_tail(x: Val) -> Val:
    """The chance of more than a float32 `x` >= 0: the Gaussian, times a quotient of polynomials."""
    b, layout = x.builder, layout_of(x)
    # The power of two is too large by as much as the quotient is too small, so both are normal.
    # At the clamp its exponent field is 0, which makes it a zero.
    headroom, rate = layout.precision, -0.5 / LN2
    x = at_most(x, math.sqrt((layout.bias + headroom) / -rate))
    slope, rounder = x * rate, layout.rounder + layout.bias + headroom
    shifted = b.fma(slope, x, rounder)
    power = (bits_of(shifted) << layout.fraction_bits).bitcast(x.dtype)
    rest = b.fma(slope, x, rounder - shifted)
    above = horner(x, [term * 2.0**-headroom for term in coefficients.NORMAL_TAIL_ABOVE])
    ratio = b.quotient(above, horner(x, coefficients.NORMAL_TAIL_BELOW))
    return b.fma(ratio, rest * polynomial(rest, coefficients.EXP2), ratio) * power
