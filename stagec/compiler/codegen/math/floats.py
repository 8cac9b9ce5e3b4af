"""The small operations on floats that the functions are made of.

These are bit fields and signs, polynomials, rounding to whole numbers, and arithmetic on pairs of
floats, which together have about twice the precision of one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dtypes import DType

#: A predicate of `arith.cmpf`.
_UNORDERED = "14"
_UNSIGNED = {dtype.bits: dtype for dtype in DType if dtype.kind == "unsigned"}
_SIGNED = {dtype.bits: dtype for dtype in DType if dtype.is_signed}


class Layout:
    """The fields of a binary floating-point format."""

    def __init__(self, fraction_bits: int, bias: int) -> None:
        self.fraction_bits, self.precision, self.bias = fraction_bits, fraction_bits + 1, bias
        self.smallest_normal = 2.0 ** (1 - bias)
        self.fraction_mask = (1 << fraction_bits) - 1
        self.exponent_mask = (2 * bias + 1) << fraction_bits
        #: Adding this to a small number rounds it to an integer, held in the sum's last bits.
        self.rounder = 1.5 * 2.0**fraction_bits


_LAYOUTS = {DType.float32: Layout(23, 127), DType.float64: Layout(52, 1023)}


def layout_of(x: Val) -> Layout:
    return _LAYOUTS[x.dtype]


def bits_of(x: Val) -> Val:
    """The bits of `x` as an unsigned integer."""
    return x.bitcast(_UNSIGNED[x.dtype.bits])


def sqrt(x: Val) -> Val:
    return x.unary("math.sqrt")


def copysign(magnitude: Val, sign: Val) -> Val:
    return sign.builder.pure("math.copysign", [magnitude, sign], sign.dtype, sign.lanes)


def flip_sign(x: Val, by: Val) -> Val:
    """`x`, negated where the sign bit of `by` is set. It is cheaper than `copysign`."""
    sign = bits_of(by) & (1 << (by.dtype.bits - 1))
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def sign_bit(x: Val) -> Val:
    return x.bitcast(_SIGNED[x.dtype.bits]) < 0


def is_nan(x: Val) -> Val:
    return x.ne(x)


def either_is_nan(x: Val, y: Val) -> Val:
    x, y = x.builder.unify(x, y)
    return x.builder.pure("arith.cmpf", [x, y], DType.bool, x.lanes, predicate=_UNORDERED)


def is_infinite(x: Val) -> Val:
    return abs(x).eq(math.inf)


def is_finite(x: Val) -> Val:
    return abs(x) < math.inf


def at_most(x: Val, limit: Val | float) -> Val:
    """`x`, or `limit` if that is less. It keeps a NaN `x` and is cheaper than `Val.minimum`."""
    return (x > limit).select(limit, x)


def at_least(x: Val, limit: Val | float) -> Val:
    """`x`, or `limit` if that is greater. It keeps a NaN `x` and is cheaper than `Val.maximum`."""
    return (x < limit).select(limit, x)


def polynomial(x: Val, table: Mapping[DType, Sequence[float]]) -> Val:
    """The polynomial that a table of `coefficients` has for the dtype of `x`."""
    return horner(x, table[x.dtype])


def horner(x: Val, coefficients: Sequence[float]) -> Val:
    """The polynomial with these coefficients, constant term first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def odd_series(x: Val, table: Mapping[DType, Sequence[float]]) -> Val:
    """x + x**3 * P(x**2). The sign of a zero is lost."""
    square = x * x
    return x.builder.fma(x * square, polynomial(square, table), x)


# Every CPU with fused multiply-add has instructions that round to whole numbers. On the others LLVM
# might call the C library, so there the rounding of an addition does the work.


def nearest(x: Val) -> Val:
    """Ties go to the even number."""
    if x.builder.target.has_fma:
        return x.unary("math.roundeven")
    magnitude, all_whole = abs(x), 2.0 ** layout_of(x).fraction_bits
    return (magnitude < all_whole).select(copysign(magnitude + all_whole - all_whole, x), x)


def floor(x: Val) -> Val:
    if x.builder.target.has_fma:
        return x.unary("math.floor")
    whole = nearest(x)
    return (whole > x).select(whole - 1, whole)


def ceil(x: Val) -> Val:
    return x.unary("math.ceil") if x.builder.target.has_fma else -floor(-x)


def trunc(x: Val) -> Val:
    return x.unary("math.trunc") if x.builder.target.has_fma else copysign(floor(abs(x)), x)


class Pair(NamedTuple):
    """The number `high + low`, where `low` is of the size of a rounding error of `high`."""

    high: Val
    low: Val

    def rounded(self) -> Val:
        return self.high + self.low


def exact_sum(a: Val, b: Val) -> Pair:
    """`a + b` and its rounding error."""
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def ordered_sum(larger: Val, smaller: Val) -> Pair:
    """`exact_sum` in fewer steps, if the first is zero or the greater in magnitude."""
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def split(x: Val) -> tuple[Val, Val]:
    """Two floats that add up to `x`, each with half of its significant bits."""
    dropped = (layout_of(x).precision + 1) // 2
    high = ((bits_of(x) >> dropped) << dropped).bitcast(x.dtype)
    return high, x - high


def exact_product(a: Val, b: Val) -> Pair:
    """`a * b` and its rounding error."""
    product = a * b
    if a.builder.target.has_fma:
        return Pair(product, a.builder.fma(a, b, -product))
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return Pair(product, error)


def multiply(a: Pair, b: Pair) -> Pair:
    fma = a.high.builder.fma
    high, error = exact_product(a.high, b.high)
    return Pair(high, fma(a.high, b.low, fma(a.low, b.high, error)))
