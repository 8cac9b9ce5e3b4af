"""Exponentials and logarithms, and the hyperbolic functions that are made of them.

exp(x) is 2**n * exp(r), with a whole n and |r| <= log(2) / 2.

log(x) is n * log(2) + log(1 + f), with sqrt(1/2) <= 1 + f < sqrt(2). With s = f / (2 + f),
log(1 + f) is log((1 + s) / (1 - s)), whose series is odd and short.
"""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.floats import (
    Pair,
    at_least,
    at_most,
    bits_of,
    exact_product,
    exact_sum,
    flip_sign,
    horner,
    is_finite,
    layout_of,
    multiply,
    odd_series,
    ordered_sum,
    polynomial,
    sqrt,
)
from stagec.ir.dtypes import DType

LN2 = math.log(2)
# Two to this power overflows a float32, and its inverse vanishes.
_BEYOND_FLOAT32 = 160


class Reduced:
    """x = n * log(2) + r, for an x within the exponential's range.

    r is the exact `head` plus a small tail that follows from n. The last bits of the integer
    `exponent` are n plus `bias`.
    """

    def __init__(self, x: Val, bias: int) -> None:
        rounder = layout_of(x).rounder + bias
        shifted = x.builder.fma(x, 1 / LN2, rounder)
        self.n, self.exponent = shifted - rounder, bits_of(shifted)
        self.head = x.builder.fma(self.n, -coefficients.LN2_PARTS[x.dtype][0], x)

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
    reduced = Reduced(vanishes.select(0, at_most(x, highest)), 2 * layout_of(x).bias)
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
    reduced = Reduced(at_least(x, -(layout.bias + headroom) * LN2), layout.bias + headroom)
    scaled = [term * 2.0**-headroom for term in (1, *coefficients.EXP[x.dtype])]
    return horner(reduced.rest(), scaled) * reduced.power()


def exp_in_range(x: Val) -> Val:
    """exp, where the result is known to be neither subnormal nor close to overflowing."""
    reduced = Reduced(x, layout_of(x).bias)
    return _exp_reduced(reduced.rest()) * reduced.power()


def _half_exp(x: Val) -> Val:
    """exp(x) / 2 for x >= 0, which is finite a little further than exp(x)."""
    reduced = Reduced(at_most(x, _limits(x)[1]), 2 * layout_of(x).bias - 1)
    return reduced.scale(1 + expm1_reduced(reduced.rest()))


def exp_extended(x: Pair) -> Val:
    """The exp of a pair, so exact that a result that the dtype can hold comes out unchanged."""
    fma = x.high.builder.fma
    lowest, highest = _limits(x.high)
    clamped = at_least(at_most(x.high, highest), lowest - 1)
    reduced = Reduced(clamped, 2 * layout_of(clamped).bias)
    r, r_error = exact_sum(reduced.head, reduced.plus_tail(clamped.eq(x.high).select(x.low, 0)))
    linear, linear_error = ordered_sum(r.like(1), r)
    errors = fma(r_error, linear, linear_error)
    return reduced.scale(linear + fma(r * r, polynomial(r, coefficients.EXPM1), errors))


def expm1(x: Val) -> Val:
    layout = layout_of(x)
    clamped = at_least(at_most(x, (layout.bias + 1.25) * LN2), -(layout.precision + 2) * LN2)
    # Half of the result is computed, because 2**n may overflow where the result does not.
    reduced = Reduced(clamped, layout.bias - 1)
    half_power = reduced.power()
    half = x.builder.fma(half_power, expm1_reduced(reduced.rest()), half_power - 0.5)
    return (abs(x) < 2.0**-layout.precision).select(x, half + half)


def split_exponent(x: Val) -> tuple[Val, Val]:
    """n and m, where a positive finite x is 2**n * m and sqrt(1/2) <= m < sqrt(2)."""
    layout = layout_of(x)
    one = layout.bias << layout.fraction_bits
    root_half = one - round((2 - math.sqrt(2)) * 2**layout.fraction_bits)
    is_subnormal = x < layout.smallest_normal
    normal = is_subnormal.select(x * 2.0**layout.precision, x)
    # The offset carries into the exponent field just where the significand reaches sqrt(2).
    bits = bits_of(normal) + (one - root_half)
    field = (bits >> layout.fraction_bits).to(DType.int32).to(x.dtype)
    bias = is_subnormal.select(layout.bias + layout.precision, x.like(layout.bias))
    return field - bias, ((bits & layout.fraction_mask) + root_half).bitcast(x.dtype)


def _log_reduced(m: Val) -> Val:
    return _log1p_reduced(m - 1, m + 1)


def _log1p_reduced(f: Val, f_plus_two: Val) -> Val:
    fma = f.builder.fma
    s = f / f_plus_two
    square = s * s
    # 2 * s is f - s * f. That leaves the rounding error of s in the smaller term only.
    return fma(s, fma(square, polynomial(square, coefficients.LOG), -f), f)


def with_limits(x: Val, logarithm: Val) -> Val:
    """`logarithm` where `x` is positive and finite, and what any logarithm gives elsewhere."""
    outside = x.eq(0).select(-math.inf, x.like(math.nan))
    return (x > 0).select(x.eq(math.inf).select(x, logarithm), outside)


def log(x: Val) -> Val:
    n, m = split_exponent(x)
    return with_limits(x, x.builder.fma(n, LN2, _log_reduced(m)))


def log2(x: Val) -> Val:
    n, m = split_exponent(x)
    return with_limits(x, x.builder.fma(_log_reduced(m), 1 / LN2, n))


def log10(x: Val) -> Val:
    """It works in a higher precision, so that the powers of ten give whole numbers."""
    if x.dtype is DType.float32:
        return with_limits(x, (wide_log2(x) * math.log10(2)).to(x.dtype))
    product = multiply(log_extended(x), Pair(*map(x.like, coefficients.LOG10_E)))
    return with_limits(x, product.rounded())


def log1p(x: Val) -> Val:
    total = 1 + x
    n, m = split_exponent(total)
    lost = (x - (total - 1)) / total
    logarithm = with_limits(total, x.builder.fma(n, LN2, _log_reduced(m) + lost))
    return x.eq(0).select(x, logarithm)


def wide_log2(x: Val) -> Val:
    """The logarithm of a positive finite float32, as a float64 with about 37 correct bits."""
    n, m = (part.to(DType.float64) for part in split_exponent(x))
    s = (m - 1) / (m + 1)
    return x.builder.fma(s, horner(s * s, coefficients.WIDE_LOG2), n)


def wide_exp2(x: Val) -> Val:
    """2**x for a float64 `x`, rounded to float32."""
    layout = layout_of(x)
    clamped = at_least(at_most(x, _BEYOND_FLOAT32), -_BEYOND_FLOAT32)
    rounder = layout.rounder + layout.bias
    shifted = clamped + rounder
    power = (bits_of(shifted) << layout.fraction_bits).bitcast(x.dtype)
    fraction = horner(clamped - (shifted - rounder), (1, *coefficients.WIDE_EXP2))
    return (fraction * power).to(DType.float32)


def log_extended(x: Val) -> Pair:
    """The logarithm of a positive finite float64, to about 64 bits."""
    fma = x.builder.fma
    n, m = split_exponent(x)
    f = m - 1
    divisor = ordered_sum(x.like(2), f)
    s = f / divisor.high
    product = exact_product(s, divisor.high)
    s_error = (f - product.high - product.low - s * divisor.low) / divisor.high

    square = exact_product(s, s)
    cube = multiply(square, Pair(s, x.like(0)))
    series = square.high * polynomial(square.high, coefficients.LOG_EXTENDED)
    factor = ordered_sum(x.like(coefficients.TWO_THIRDS[0]), series)
    higher = multiply(cube, Pair(factor.high, factor.low + coefficients.TWO_THIRDS[1]))
    slope = 2 * fma(square.high, square.high + 1, 1)

    ln2_high, ln2_low = coefficients.LN2_PARTS[x.dtype]
    reduced = ordered_sum(s + s, higher.high)
    total = ordered_sum(n * ln2_high, reduced.high)
    errors = fma(s_error, slope, higher.low) + reduced.low + total.low
    return ordered_sum(total.high, fma(n, ln2_low, errors))


def logaddexp(x: Val, y: Val) -> Val:
    """log(exp(x) + exp(y)). Where the sum is close to 1, a float64's error is absolute."""
    if 0 in (x.known, y.known):
        return _softplus(y if x.known == 0 else x)
    larger, smaller = x.maximum(y), at_most(x, y)
    if x.dtype is DType.float32:
        wide = larger.to(DType.float64)
        total = wide + _log1p_up_to_one(exp_nonpositive(smaller.to(DType.float64) - wide))
    else:
        total = larger + log1p(exp_extended(exact_sum(smaller, -larger)))
    return is_finite(larger).select(total.to(x.dtype), larger)


def _softplus(x: Val) -> Val:
    """log(exp(x) + 1). Its terms cannot cancel, so it needs no higher precision."""
    return at_least(x, 0) + _log1p_up_to_one(exp_up_to_one(-abs(x)))


def _log1p_up_to_one(x: Val) -> Val:
    """log1p for 0 <= x <= 1, in fewer steps."""
    is_large = x > math.sqrt(2) - 1
    f = is_large.select(0.5 * x - 0.5, x)
    return _log1p_reduced(f, f + 2) + is_large.select(LN2, x.like(0))


def sinh(x: Val) -> Val:
    magnitude = abs(x)
    half = _half_exp(magnitude)
    near_zero = odd_series(magnitude, coefficients.SINH)
    return flip_sign((magnitude < 1).select(near_zero, half - 0.25 / half), x)


def cosh(x: Val) -> Val:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Val) -> Val:
    """e / (e + 2), where e = expm1(2 * |x|)."""
    layout = layout_of(x)
    magnitude = abs(x)
    reduced = Reduced(at_most(magnitude + magnitude, (layout.precision + 3) * LN2), layout.bias)
    power = reduced.power()
    e = x.builder.fma(power, expm1_reduced(reduced.rest()), power - 1)
    return flip_sign(x.builder.quotient(e, e + 2), x)


def asinh(x: Val) -> Val:
    magnitude = abs(x)
    square = magnitude * magnitude
    return flip_sign(_inverse_hyperbolic(magnitude, magnitude + square / (1 + sqrt(1 + square))), x)


def acosh(x: Val) -> Val:
    excess = x - 1
    root = sqrt(x.builder.fma(excess, excess, excess + excess))
    return (x < 1).select(math.nan, _inverse_hyperbolic(x, excess + root))


def atanh(x: Val) -> Val:
    magnitude = abs(x)
    return flip_sign(0.5 * log1p((magnitude + magnitude) / (1 - magnitude)), x)


def _inverse_hyperbolic(x: Val, argument: Val) -> Val:
    """log1p(argument). For a huge `x` that is log(2 * x), and `argument` may have overflowed."""
    is_huge = x > 2.0 ** layout_of(x).precision
    return log1p(is_huge.select(x, argument)) + is_huge.select(LN2, x.like(0))
