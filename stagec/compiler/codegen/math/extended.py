"""Arithmetic on pairs of floats, which together have about twice the precision of one."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.floats import bits_of, layout_of


class Pair(NamedTuple):
    """The number `high + low`, where `low` is of the size of a rounding error of `high`."""

    high: Val
    low: Val

    def rounded(self) -> Val:
        return self.high + self.low


def constant_pair(model: Val, parts: tuple[float, float]) -> Pair:
    """A constant, in the type of `model`."""
    return Pair(model.like(parts[0]), model.like(parts[1]))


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
    return Pair(
        product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    )


def multiply(a: Pair, b: Pair) -> Pair:
    fma = a.high.builder.fma
    high, error = exact_product(a.high, b.high)
    return Pair(high, fma(a.high, b.low, fma(a.low, b.high, error)))
