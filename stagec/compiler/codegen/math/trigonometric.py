"""The trigonometric functions and their inverses.

sin, cos and tan take the nearest multiple of pi / 2 out of the angle, and use the sine and cosine
of the rest. They work in float64, where a float32 result needs only the shorter polynomials. A
float32 sin or cos takes out a multiple of pi instead, and needs just one polynomial. The inverses
use a series near zero, and symmetries elsewhere.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.floats import (
    Pair,
    bits_of,
    exact_sum,
    flip_sign,
    horner,
    layout_of,
    multiply,
    odd_series,
    sign_bit,
    sqrt,
)
from stagec.ir.dtypes import DType

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder

# Below this, the number of quarter turns times a short part of pi / 2 is exact.
_HUGE = 2.0**20


def sin(x: Val) -> Val:
    if x.dtype is DType.float32:
        return flip_sign(_single_sine(abs(x), quarter_turns=0), x)
    return flip_sign(_in_quadrant(*_first_octant(x)).to(x.dtype), x)


def cos(x: Val) -> Val:
    if x.dtype is DType.float32:
        return _single_sine(abs(x), quarter_turns=1)
    sine, cosine, quadrant = _first_octant(x)
    return _in_quadrant(sine, cosine, quadrant + 1).to(x.dtype)


def tan(x: Val) -> Val:
    sine, cosine, quadrant = _first_octant(x)
    is_odd = (quadrant & 1).ne(0)
    ratio = is_odd.select(-cosine, sine) / is_odd.select(sine, cosine)
    return flip_sign(ratio.to(x.dtype), x)


def _single_sine(x: Val, quarter_turns: int) -> Val:
    """The sine of the angle that lies `quarter_turns` beyond a float32 `x` >= 0."""
    b, wide = x.builder, x.to(DType.float64)
    rounder, (first, *later) = layout_of(wide).rounder, coefficients.HALF_PI_PARTS
    if quarter_turns:
        shifted = b.fma(wide, 1 / math.pi, quarter_turns / 2) + rounder
        half_turns = shifted - rounder - quarter_turns / 2
    else:
        shifted = b.fma(wide, 1 / math.pi, rounder)
        half_turns = shifted - rounder
    rest = b.fma(half_turns, -2 * sum(later), b.fma(half_turns, -2 * first, wide))
    angle = (bits_of(rest) ^ (bits_of(shifted) << 63)).bitcast(rest.dtype)

    def with_huge_lanes() -> list[Val]:
        r, quadrant = _reduce_huge(wide)
        exact = _in_quadrant(r, math.pi / 2 - abs(r), quadrant + quarter_turns)
        return [_is_huge(x).select(exact, angle)]

    (angle,) = b.choose(_is_huge(x).any(), with_huge_lanes, lambda: [angle])
    square = angle * angle
    return b.fma(angle * square, horner(square, coefficients.WIDE_SIN), angle).to(x.dtype)


def _first_octant(x: Val) -> tuple[Val, Val, Val]:
    """sin(r), cos(r) and the last bits of n, where |x| = n * pi / 2 + r."""
    fma = x.builder.fma
    r, quadrant = _reduce_angle(abs(x).to(DType.float64))
    square = r * r
    sine = fma(r * square, horner(square, coefficients.SIN[x.dtype]), r)
    cosine = fma(square, horner(square, coefficients.COS[x.dtype]), 1)
    return sine, cosine, quadrant


def _in_quadrant(sine: Val, cosine: Val, quadrant: Val) -> Val:
    """The sine of the angle that lies `quadrant` quarter turns further."""
    value = (quadrant & 1).ne(0).select(cosine, sine)
    sign_flip = (quadrant & 2) << 62  # Half a turn negates it.
    return (bits_of(value) ^ sign_flip).bitcast(value.dtype)


def _reduce_angle(x: Val) -> tuple[Val, Val]:
    """r and a uint64 that ends in the bits of n, where x = n * pi / 2 + r and x is not negative.

    |r| is at most pi / 4, and r is NaN unless `x` is finite.
    """
    is_huge, moderate = _is_huge(x), _reduce_moderate(x)

    def with_huge_lanes() -> list[Val]:
        return [is_huge.select(*pair) for pair in zip(_reduce_huge(x), moderate, strict=True)]

    rest, turns = x.builder.choose(is_huge.any(), with_huge_lanes, lambda: moderate)
    return rest, turns


def _is_huge(x: Val) -> Val:
    return (x >= _HUGE) & (x < math.inf)


def _reduce_huge(x: Val) -> tuple[Val, Val]:
    """`_reduce_angle` for the lanes that are huge."""
    b = x.builder
    angles, quadrants = b.stack(DType.float64, x.lanes), b.stack(DType.uint64, x.lanes)
    angles.store(_is_huge(x).select(x, _HUGE))
    b.call_routine("stagec_reduce_huge_angles", _reduce_huge_angles, angles, quadrants, x.lanes)
    return angles.load(x.lanes), quadrants.load(x.lanes)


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
        half_pi = Pair(*map(fraction.high.like, coefficients.HALF_PI))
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

    def window(i: int) -> Val:
        """The 64 bits of the table from bit `start + 64 * i` on. No shift may be by 64."""
        return (words[word + i] << shift) | (words[word + (i + 1)] >> 1 >> (63 - shift))

    first, second, third = map(window, range(3))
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
    middle_bits = ((bits_of(upper) & (2**11 - 1)) << 42) | (lower >> 22)
    middle = middle_bits.to(DType.float64) * 2.0**-104
    bottom = (lower & (2**22 - 1)).to(DType.float64) * 2.0**-126
    high, error = exact_sum(top, middle)
    return exact_sum(high, error + bottom)


def asin(x: Val) -> Val:
    is_steep, angle = _arcsine_parts(x)
    return flip_sign(is_steep.select(math.pi / 2 - (angle + angle), angle), x)


def acos(x: Val) -> Val:
    is_steep, angle = _arcsine_parts(x)
    steep = (x < 0).select(math.pi - (angle + angle), angle + angle)
    return is_steep.select(steep, math.pi / 2 - flip_sign(angle, x))


def _arcsine_parts(x: Val) -> tuple[Val, Val]:
    """Whether |x| > 1/2, and an angle: half of acos(|x|) if so, and asin(|x|) if not."""
    magnitude = abs(x)
    is_steep = magnitude > 0.5
    sine = is_steep.select(sqrt(0.5 - 0.5 * magnitude), magnitude)
    return is_steep, odd_series(sine, coefficients.ASIN)


def atan(x: Val) -> Val:
    return flip_sign(_first_quadrant(abs(x), x.like(1)), x)


def atan2(y: Val, x: Val) -> Val:
    rise, run = abs(y), abs(x)
    # Two zeros or two infinities have no ratio.
    diagonal = rise.eq(0).select(0, x.like(math.pi / 4))
    angle = rise.eq(run).select(diagonal, _first_quadrant(rise, run))
    return flip_sign(sign_bit(x).select(math.pi - angle, angle), y)


def _first_quadrant(rise: Val, run: Val) -> Val:
    """atan(rise / run), where neither is negative."""
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    angle = odd_series(ratio, coefficients.ATAN)
    return is_steep.select(math.pi / 2 - angle, angle)
