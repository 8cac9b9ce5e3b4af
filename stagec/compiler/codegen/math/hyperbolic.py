"""Hyperbolic functions and their inverses, from exponentials and logarithms."""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.exponential import LN2, expm1_reduced, half_exp, reduce
from stagec.compiler.codegen.math.floats import (
    absolute,
    at_most,
    flip_sign,
    layout_of,
    odd_series,
    sqrt,
)
from stagec.compiler.codegen.math.logarithm import log1p


def sinh(x: Val) -> Val:
    magnitude = absolute(x)
    half = half_exp(magnitude)
    near_zero = odd_series(magnitude, coefficients.SINH)
    return flip_sign((magnitude < 1).select(near_zero, half - 0.25 / half), x)


def cosh(x: Val) -> Val:
    half = half_exp(absolute(x))
    return half + 0.25 / half


def tanh(x: Val) -> Val:
    """e / (e + 2), where e = expm1(2 * |x|)."""
    layout = layout_of(x)
    magnitude = absolute(x)
    reduced = reduce(at_most(magnitude + magnitude, (layout.precision + 3) * LN2), layout.bias)
    power = reduced.power()
    e = x.builder.fma(power, expm1_reduced(reduced.rest()), power - 1)
    return flip_sign(x.builder.quotient(e, e + 2), x)


def asinh(x: Val) -> Val:
    magnitude = absolute(x)
    square = magnitude * magnitude
    return flip_sign(_area(magnitude, magnitude + square / (1 + sqrt(1 + square))), x)


def acosh(x: Val) -> Val:
    excess = x - 1
    root = sqrt(x.builder.fma(excess, excess, excess + excess))
    return (x < 1).select(math.nan, _area(x, excess + root))


def atanh(x: Val) -> Val:
    magnitude = absolute(x)
    return flip_sign(0.5 * log1p((magnitude + magnitude) / (1 - magnitude)), x)


def _area(x: Val, argument: Val) -> Val:
    """log1p(argument). For a huge `x` that is log(2 * x), and `argument` may have overflowed."""
    is_huge = x > 2.0 ** layout_of(x).precision
    return log1p(is_huge.select(x, argument)) + is_huge.select(LN2, x.like(0))
