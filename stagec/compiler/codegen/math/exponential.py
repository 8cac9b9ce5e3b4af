"""Exponentials, as exp(x) = 2**n * exp(r) with a whole n and |r| <= log(2) / 2."""

from __future__ import annotations

import math
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.extended import Pair, exact_sum, ordered_sum
from stagec.compiler.codegen.math.floats import (
    absolute,
    at_least,
    at_most,
    bits_of,
    horner,
    layout_of,
    polynomial,
)

LN2 = math.log(2)


class Reduced(NamedTuple):
    """x = n * log(2) + r, where r is the exact `head` plus a small tail that follows from n.

    The last bits of the integer `exponent` are n plus a bias.
    """

    exponent: Val
    n: Val
    head: Val

    def plus_tail(self, x: Val) -> Val:
        return x.builder.fma(self.n, -coefficients.LN2_PARTS[x.dtype][1], x)

    def rest(self) -> Val:
        """r, the sum of the head and the tail."""
        return self.plus_tail(self.head)

    def power(self) -> Val:
        """The float whose exponent field is `exponent`."""
        return (self.exponent << layout_of(self.n).fraction_bits).bitcast(self.n.dtype)

    def scale(self, x: Val) -> Val:
        """`x` times two floats whose exponent fields add up to `exponent`.

        Unlike a single power of two, they reach the subnormals and the infinities.
        """
        shift = layout_of(x).fraction_bits
        first = (self.exponent >> 1) << shift
        second = (self.exponent << shift) - first
        return x * first.bitcast(x.dtype) * second.bitcast(x.dtype)


def reduce(x: Val, bias: int) -> Reduced:
    """Takes the nearest multiple of log(2) out of an `x` that is within the exponential's range."""
    fma = x.builder.fma
    rounder = layout_of(x).rounder + bias
    shifted = fma(x, 1 / LN2, rounder)
    n = shifted - rounder
    return Reduced(bits_of(shifted), n, fma(n, -coefficients.LN2_PARTS[x.dtype][0], x))


def expm1_reduced(r: Val) -> Val:
    """exp(r) - 1 for |r| <= log(2) / 2."""
    return r.builder.fma(r * r, polynomial(r, coefficients.EXPM1), r)


def _exp_reduced(r: Val) -> Val:
    """exp(r) for |r| <= log(2) / 2, quicker and less exact than `1 + expm1_reduced(r)`."""
    return r.builder.fma(r, polynomial(r, coefficients.EXP), 1)


def _limits(x: Val) -> tuple[float, float]:
    """Arguments below which exp rounds to zero, and above which even half of it overflows."""
    layout = layout_of(x)
    return -(layout.bias + layout.fraction_bits) * LN2, (layout.bias + 3) * LN2


def exp(x: Val) -> Val:
    lowest, highest = _limits(x)
    # Arithmetic that underflows is slow on many CPUs, so lanes that vanish compute exp(0).
    vanishes = x < lowest
    reduced = reduce(vanishes.select(0, at_most(x, highest)), 2 * layout_of(x).bias)
    return vanishes.select(0, reduced.scale(_exp_reduced(reduced.rest())))


def exp_nonpositive(x: Val) -> Val:
    """A cheaper exp for x <= 0 or NaN. A result below the smallest normal may be zero."""
    # At the clamp the exponent field is 0, which makes the power of two a zero.
    return exp_in_range(at_least(x, -layout_of(x).bias * LN2))


def exp_up_to_one(x: Val) -> Val:
    """The same results as `exp` for x <= 0 or NaN, subnormal ones included, in fewer steps."""
    layout = layout_of(x)
    # The power of two is too large by as much as the polynomial is too small, so both are normal.
    headroom = layout.precision + 1
    reduced = reduce(at_least(x, -(layout.bias + headroom) * LN2), layout.bias + headroom)
    scaled = [term * 2.0**-headroom for term in (1, *coefficients.EXP[x.dtype])]
    return horner(reduced.rest(), scaled) * reduced.power()


def exp_in_range(x: Val) -> Val:
    """exp, where the result is known to be neither subnormal nor close to overflowing."""
    reduced = reduce(x, layout_of(x).bias)
    return _exp_reduced(reduced.rest()) * reduced.power()


def half_exp(x: Val) -> Val:
    """exp(x) / 2 for x >= 0, which is finite a little further than exp(x)."""
    reduced = reduce(at_most(x, _limits(x)[1]), 2 * layout_of(x).bias - 1)
    return reduced.scale(1 + expm1_reduced(reduced.rest()))


def exp_extended(x: Pair) -> Val:
    """The exp of a pair, so exact that a result that the dtype can hold comes out unchanged."""
    fma = x.high.builder.fma
    lowest, highest = _limits(x.high)
    clamped = at_least(at_most(x.high, highest), lowest - 1)
    reduced = reduce(clamped, 2 * layout_of(clamped).bias)
    r, r_error = exact_sum(reduced.head, reduced.plus_tail(clamped.eq(x.high).select(x.low, 0)))
    linear, linear_error = ordered_sum(r.like(1), r)
    errors = fma(r_error, linear, linear_error)
    return reduced.scale(linear + fma(r * r, polynomial(r, coefficients.EXPM1), errors))


def expm1(x: Val) -> Val:
    layout = layout_of(x)
    clamped = at_least(at_most(x, (layout.bias + 1.25) * LN2), -(layout.precision + 2) * LN2)
    # Half of the result is computed, because 2**n may overflow where the result does not.
    reduced = reduce(clamped, layout.bias - 1)
    half_power = reduced.power()
    half = x.builder.fma(half_power, expm1_reduced(reduced.rest()), half_power - 0.5)
    return (absolute(x) < 2.0**-layout.precision).select(x, half + half)
