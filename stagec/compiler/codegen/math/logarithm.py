"""Logarithms, as log(x) = n * log(2) + log(1 + f) with sqrt(1/2) <= 1 + f < sqrt(2).

With s = f / (2 + f), log(1 + f) is log((1 + s) / (1 - s)), whose series is odd and short.
"""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.exponential import LN2, exp_extended
from stagec.compiler.codegen.math.extended import (
    Pair,
    constant_pair,
    exact_product,
    exact_sum,
    multiply,
    ordered_sum,
)
from stagec.compiler.codegen.math.floats import (
    at_most,
    bits_of,
    in_float64,
    is_finite,
    layout_of,
    polynomial,
)
from stagec.ir.dtypes import DType


def decompose(x: Val) -> tuple[Val, Val]:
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
    fma = m.builder.fma
    f = m - 1
    s = f / (m + 1)
    square = s * s
    # 2 * s is f - s * f. That leaves the rounding error of s in the smaller term only.
    return fma(s, fma(square, polynomial(square, coefficients.LOG), -f), f)


def with_limits(x: Val, logarithm: Val) -> Val:
    """`logarithm` where `x` is positive and finite, and what any logarithm gives elsewhere."""
    outside = x.eq(0).select(-math.inf, x.like(math.nan))
    return (x > 0).select(x.eq(math.inf).select(x, logarithm), outside)


def log(x: Val) -> Val:
    n, m = decompose(x)
    return with_limits(x, x.builder.fma(n, LN2, _log_reduced(m)))


def log2(x: Val) -> Val:
    n, m = decompose(x)
    return with_limits(x, x.builder.fma(_log_reduced(m), 1 / LN2, n))


def log10(x: Val) -> Val:
    """It works in a higher precision, so that the powers of ten give whole numbers."""
    if x.dtype is DType.float32:
        return (log(x.to(DType.float64)) * coefficients.LOG10_E[0]).to(x.dtype)
    product = multiply(log_extended(x), constant_pair(x, coefficients.LOG10_E))
    return with_limits(x, product.rounded())


def log1p(x: Val) -> Val:
    total = 1 + x
    n, m = decompose(total)
    lost = (x - (total - 1)) / total
    logarithm = with_limits(total, x.builder.fma(n, LN2, _log_reduced(m) + lost))
    return x.eq(0).select(x, logarithm)


def log_extended(x: Val) -> Pair:
    """The logarithm of a positive finite float64, to about 64 bits."""
    fma = x.builder.fma
    n, m = decompose(x)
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


@in_float64
def logaddexp(x: Val, y: Val) -> Val:
    """log(exp(x) + exp(y)). Where the sum is close to 1, a float64's error is absolute."""
    larger = x.maximum(y)
    ratio = exp_extended(exact_sum(at_most(x, y), -larger))
    return is_finite(larger).select(larger + log1p(ratio), larger)
