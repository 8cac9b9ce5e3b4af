"""Takes the nearest multiple of pi / 2 out of a float64 of any size, without losing precision."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.extended import Pair, constant_pair, exact_sum, multiply
from stagec.compiler.codegen.math.floats import bits_of, layout_of
from stagec.ir.dtypes import DType

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.core import Builder

# Below this, the number of quarter turns times a short part of pi / 2 is exact.
_HUGE = 2.0**20


def reduce_angle(x: Val) -> tuple[Val, Val]:
    """r and a uint64 that ends in the bits of n, where x = n * pi / 2 + r and x is not negative.

    |r| is at most pi / 4, and r is NaN unless `x` is finite.
    """
    b = x.builder
    r, quadrant = _reduce_moderate(x)
    is_huge = (x >= _HUGE) & (x < math.inf)

    def with_huge_lanes() -> list[Val]:
        angles, quadrants = b.stack(DType.float64, x.lanes), b.stack(DType.uint64, x.lanes)
        parameters = PointerTo(DType.float64), PointerTo(DType.uint64), DType.int64
        routine = b.unit.routine("stagec_reduce_huge_angles", parameters, _reduce_huge_angles)
        angles.store(is_huge.select(x, _HUGE))
        b.call(routine, angles, quadrants, x.lanes)
        return [
            is_huge.select(angles.load(x.lanes), r),
            is_huge.select(quadrants.load(x.lanes), quadrant),
        ]

    rest, turns = b.choose(is_huge.any(), with_huge_lanes, lambda: [r, quadrant])
    return rest, turns


def _reduce_moderate(x: Val) -> tuple[Val, Val]:
    """Subtracts the multiple part by part (the method of Cody and Waite)."""
    fma, rounder = x.builder.fma, layout_of(x).rounder
    shifted = fma(x, 2 / math.pi, rounder)
    n = shifted - rounder
    first, second, third, fourth = coefficients.HALF_PI_PARTS
    coarse = exact_sum(fma(n, -first, x), n * -second)
    fine = exact_sum(coarse.high, n * -third)
    return fine.high + fma(n, -fourth, coarse.low + fine.low), bits_of(shifted)


def _reduce_huge_angles(b: Builder, angles: Ptr, quadrants: Ptr, count: Val) -> None:
    """Reduces `count` angles in place, in integer arithmetic (the method of Payne and Hanek)."""
    words = b.stack(DType.uint64, len(coefficients.TWO_OVER_PI_WORDS))
    words.store(b.vector(coefficients.TWO_OVER_PI_WORDS, DType.uint64))
    with b.loop(0, count) as lane:
        upper, lower = _quarter_turns(angles[lane], words)
        quadrant = (upper + 2**61) >> 62
        fraction = _to_pair((upper - (quadrant << 62)).bitcast(DType.int64), lower)
        half_pi = constant_pair(fraction.high, coefficients.HALF_PI)
        angles[lane] = multiply(fraction, half_pi).rounded()
        quadrants[lane] = quadrant


def _quarter_turns(x: Val, words: Ptr) -> tuple[Val, Val]:
    """x * 2 / pi modulo 4, as two words with 126 bits after the point."""
    layout, bits = layout_of(x), bits_of(x)
    significand = (bits & layout.fraction_mask) | (1 << layout.fraction_bits)
    exponent = (bits >> layout.fraction_bits) - (layout.bias + layout.fraction_bits)
    # Earlier bits of 2 / pi only add whole turns. The table's first word precedes the point.
    start = exponent + (64 - 2)
    word, shift = start >> 6, start & 63
    first, second, third = (
        (words[word + i] << shift) | (words[word + (i + 1)] >> 1 >> (63 - shift)) for i in range(3)
    )
    middle = significand * second
    lower = middle + _upper_product(significand, third)
    carry = (lower < middle).to(DType.uint64)
    return significand * first + _upper_product(significand, second) + carry, lower


def _upper_product(a: Val, b: Val) -> Val:
    """The upper 64 bits of the product of two uint64s."""
    mask = 2**32 - 1
    a_high, a_low, b_high, b_low = a >> 32, a & mask, b >> 32, b & mask
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _to_pair(upper: Val, lower: Val) -> Pair:
    """A signed number of two words with 126 bits after the point, from three exact pieces."""
    top = (upper >> 11).to(DType.float64) * 2.0**-51
    middle = (((bits_of(upper) & (2**11 - 1)) << 42) | (lower >> 22)).to(DType.float64) * 2.0**-104
    bottom = (lower & (2**22 - 1)).to(DType.float64) * 2.0**-126
    high, error = exact_sum(top, middle)
    return exact_sum(high, error + bottom)
