"""The error function and its complement."""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import coefficients
from stagec.compiler.codegen.math.exponential import exp_in_range, expm1_reduced, reduce
from stagec.compiler.codegen.math.extended import exact_product
from stagec.compiler.codegen.math.floats import absolute, at_most, flip_sign, layout_of, polynomial
from stagec.ir.dtypes import DType

# The arguments from which erf rounds to 1, and erfc to 0. The polynomials are fitted up to them.
_ERF_LIMIT = {DType.float32: 4, DType.float64: 6}
_ERFC_LIMIT = {DType.float32: 10.1, DType.float64: 27.3}
# erfc is computed 2**_HEADROOM times too large, so that only its last step can be subnormal.
_HEADROOM = 64


def erf(x: Val) -> Val:
    magnitude = at_most(absolute(x), _ERF_LIMIT[x.dtype])
    series = polynomial(magnitude * magnitude, coefficients.ERF_NEAR)
    near = x.builder.fma(magnitude, series, magnitude)
    far = 1 - exp_in_range(polynomial(magnitude - 1, coefficients.ERF_FAR))
    return flip_sign((magnitude < 1).select(near, far), x)


def erfc(x: Val) -> Val:
    """exp(-x**2) over a divisor that is almost linear in |x|, mirrored for a negative `x`."""
    fma, quotient = x.builder.fma, x.builder.quotient
    # Arithmetic that underflows is slow on many CPUs, so lanes that vanish compute erfc(0).
    vanishes = absolute(x) > _ERFC_LIMIT[x.dtype]
    magnitude = vanishes.select(0, absolute(x))

    # The exponential would magnify the square's rounding error a hundredfold.
    exponent = exact_product(magnitude, -magnitude)
    reduced = reduce(exponent.high, layout_of(x).bias + _HEADROOM)
    gaussian = 1 + expm1_reduced(reduced.head + reduced.plus_tail(exponent.low))

    q = quotient(magnitude, magnitude + 2)
    bend = fma(q, polynomial(q - 0.5, coefficients.ERFC), 1)
    divisor = fma(magnitude, coefficients.ROOT_PI, bend)
    tail = vanishes.select(0, quotient(gaussian, divisor) * reduced.power() * 2.0**-_HEADROOM)
    return (x < 0).select(2 - tail, tail)
