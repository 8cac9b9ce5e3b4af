"""asin, acos, atan and atan2: a series near zero, and symmetries for the rest."""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.floats import absolute, flip_sign, odd_series, sign_bit, sqrt


def asin(x: Val) -> Val:
    is_steep, angle = _arcsine_parts(x)
    return flip_sign(is_steep.select(math.pi / 2 - (angle + angle), angle), x)


def acos(x: Val) -> Val:
    is_steep, angle = _arcsine_parts(x)
    steep = (x < 0).select(math.pi - (angle + angle), angle + angle)
    return is_steep.select(steep, math.pi / 2 - flip_sign(angle, x))


def _arcsine_parts(x: Val) -> tuple[Val, Val]:
    """Whether |x| > 1/2, and an angle: half of acos(|x|) if so, and asin(|x|) if not."""
    magnitude = absolute(x)
    is_steep = magnitude > 0.5
    sine = is_steep.select(sqrt(0.5 - 0.5 * magnitude), magnitude)
    return is_steep, odd_series(sine, coefficients.ASIN)


def atan(x: Val) -> Val:
    return flip_sign(_first_quadrant(absolute(x), x.like(1)), x)


def atan2(y: Val, x: Val) -> Val:
    rise, run = absolute(y), absolute(x)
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
