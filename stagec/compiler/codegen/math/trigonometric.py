"""sin, cos and tan, from the sine and the cosine of an angle within an eighth of a turn.

They work in float64, where a float32 result needs only the shorter polynomials.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.angle_reduction import reduce_angle
from stagec.compiler.codegen.math.floats import absolute, bits_of, flip_sign, horner
from stagec.ir.dtypes import DType


def sin(x: Val) -> Val:
    return flip_sign(_in_quadrant(*_first_octant(x)).to(x.dtype), x)


def cos(x: Val) -> Val:
    sine, cosine, quadrant = _first_octant(x)
    return _in_quadrant(sine, cosine, quadrant + 1).to(x.dtype)


def tan(x: Val) -> Val:
    sine, cosine, quadrant = _first_octant(x)
    is_odd = (quadrant & 1).ne(0)
    ratio = is_odd.select(-cosine, sine) / is_odd.select(sine, cosine)
    return flip_sign(ratio.to(x.dtype), x)


def _first_octant(x: Val) -> tuple[Val, Val, Val]:
    """sin(r), cos(r) and the last bits of n, where |x| = n * pi / 2 + r."""
    fma = x.builder.fma
    r, quadrant = reduce_angle(absolute(x).to(DType.float64))
    square = r * r
    sine = fma(r * square, horner(square, coefficients.SIN[x.dtype]), r)
    cosine = fma(square, horner(square, coefficients.COS[x.dtype]), 1)
    return sine, cosine, quadrant


def _in_quadrant(sine: Val, cosine: Val, quadrant: Val) -> Val:
    """The sine of the angle that lies `quadrant` quarter turns further."""
    value = (quadrant & 1).ne(0).select(cosine, sine)
    return (bits_of(value) ^ ((quadrant & 2) << 62)).bitcast(value.dtype)
