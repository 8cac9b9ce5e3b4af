"""Rounding to whole numbers.

Every CPU with fused multiply-add has instructions for it. On the others LLVM might call the C
library, so there the rounding of an addition does the work.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.floats import absolute, copysign, layout_of


def nearest(x: Val) -> Val:
    """Ties go to the even number."""
    if x.builder.target.has_fma:
        return x.unary("math.roundeven")
    magnitude, all_whole = absolute(x), 2.0 ** layout_of(x).fraction_bits
    return (magnitude < all_whole).select(copysign(magnitude + all_whole - all_whole, x), x)


def floor(x: Val) -> Val:
    if x.builder.target.has_fma:
        return x.unary("math.floor")
    whole = nearest(x)
    return (whole > x).select(whole - 1, whole)


def ceil(x: Val) -> Val:
    return x.unary("math.ceil") if x.builder.target.has_fma else -floor(-x)


def trunc(x: Val) -> Val:
    return x.unary("math.trunc") if x.builder.target.has_fma else copysign(floor(absolute(x)), x)
