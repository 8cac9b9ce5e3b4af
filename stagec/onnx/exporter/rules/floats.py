"""Exact functions of floats that ONNX lacks, built without access to their bits."""

from __future__ import annotations

import math

import ml_dtypes

from stagec.ir.terms import Term
from stagec.onnx.exporter.scope import Scope


def sign_bit(scope: Scope, x: Term) -> Term:
    """The reciprocal tells the zeros apart. No arithmetic tells the sign of a NaN."""
    return x.map("less", 0).map("bitwise_or", scope.compute("Reciprocal", x).map("less", 0))


def copysign(scope: Scope, x: Term, y: Term) -> Term:
    return x.map("abs") * x.like(-1).where(y.map("signbit"), 1)


def remainder(scope: Scope, x: Term, y: Term) -> Term:
    rest = scope.native("Mod", x, y, fmod=1)
    return (rest + y).where(_overshoots(rest, y), rest).map("copysign", y)


def floor_divide(scope: Scope, x: Term, y: Term) -> Term:
    """The quotient that goes with the exact remainder, rounded step by step as NumPy does."""
    rest, ratio = scope.native("Mod", x, y, fmod=1), x / y
    almost_whole = (x - rest) / y - _overshoots(rest, y).cast(x.dtype)
    below = almost_whole.map("floor")
    whole = below + (almost_whole - below).map("greater", 0.5).cast(x.dtype)
    return ratio.where(y.map("equal", 0), whole).map("copysign", ratio)


def _overshoots(rest: Term, y: Term) -> Term:
    """Whether a division towards zero that left `rest` has rounded up."""
    signs_differ = rest.map("less", 0).map("bitwise_xor", y.map("less", 0))
    return rest.map("not_equal", 0).map("bitwise_and", signs_differ)


def next_after(scope: Scope, x: Term, y: Term) -> Term:
    """Adds the least step, or else just over half of the last place, which rounds to all of it."""
    facts = ml_dtypes.finfo(x.dtype.dtype)
    epsilon, largest = float(facts.eps), float(facts.max)
    direction = x.like(1).where(x.map("less", y), -1)
    near = x + direction * float(facts.smallest_subnormal)
    # Scaling keeps the step of a small number from underflowing.
    scale = x.like(2 / epsilon).where(x.map("abs").map("less", 1), 1)
    scaled = x * scale
    far = (scaled + direction * (scaled.map("abs") * (epsilon / 2 * (1 + epsilon)))) / scale
    moved = far.where(near.map("equal", x), near)
    moved = x.like(largest).where(x.map("isinf"), moved)
    size = x.where(x.map("equal", y), moved).map("abs")
    is_negative = y.map("signbit").where(x.map("equal", 0), x.map("less", 0))
    is_undefined = x.map("isnan").map("bitwise_or", y.map("isnan"))
    return x.like(math.nan).where(is_undefined, size * x.like(-1).where(is_negative, 1))
