"""Elementwise functions whose values are floats. Integers and bools give float32."""

from __future__ import annotations

from stagec.frontend.functions.casts import promoted_floats
from stagec.frontend.functions.elementwise import apply_to_floats
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir.ops import Elementwise

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "nextafter",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]


@replayed
def sqrt(x: TensorLike, /) -> Tensor:
    """The square root."""
    return apply_to_floats("sqrt", x)


@replayed
def rsqrt(x: TensorLike, /) -> Tensor:
    """`1 / sqrt(x)`."""
    return apply_to_floats("rsqrt", x)


@replayed
def exp(x: TensorLike, /) -> Tensor:
    """`e ** x`."""
    return apply_to_floats("exp", x)


def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return apply_to_floats("expm1", x)


def log(x: TensorLike, /) -> Tensor:
    """The natural logarithm."""
    return apply_to_floats("log", x)


def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return apply_to_floats("log1p", x)


def log2(x: TensorLike, /) -> Tensor:
    """The logarithm to base 2."""
    return apply_to_floats("log2", x)


def log10(x: TensorLike, /) -> Tensor:
    """The logarithm to base 10."""
    return apply_to_floats("log10", x)


def sin(x: TensorLike, /) -> Tensor:
    """The sine of an angle in radians."""
    return apply_to_floats("sin", x)


def cos(x: TensorLike, /) -> Tensor:
    """The cosine of an angle in radians."""
    return apply_to_floats("cos", x)


def tan(x: TensorLike, /) -> Tensor:
    """The tangent of an angle in radians."""
    return apply_to_floats("tan", x)


def asin(x: TensorLike, /) -> Tensor:
    """The inverse sine."""
    return apply_to_floats("asin", x)


def acos(x: TensorLike, /) -> Tensor:
    """The inverse cosine."""
    return apply_to_floats("acos", x)


def atan(x: TensorLike, /) -> Tensor:
    """The inverse tangent."""
    return apply_to_floats("atan", x)


def sinh(x: TensorLike, /) -> Tensor:
    """The hyperbolic sine."""
    return apply_to_floats("sinh", x)


def cosh(x: TensorLike, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply_to_floats("cosh", x)


@replayed
def tanh(x: TensorLike, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply_to_floats("tanh", x)


def asinh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply_to_floats("asinh", x)


def acosh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply_to_floats("acosh", x)


def atanh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply_to_floats("atanh", x)


@replayed
def erf(x: TensorLike, /) -> Tensor:
    """The error function."""
    return apply_to_floats("erf", x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point `(x2, x1)`."""
    return apply_to_floats("atan2", x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return apply_to_floats("hypot", x1, x2)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way.

    Where the result is close to zero, its error in float64 is about 1e-16, as in NumPy.
    """
    return apply_to_floats("logaddexp", x1, x2)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply_to_floats("copysign", x1, x2)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    return emit(Elementwise("nextafter"), *promoted_floats(x1, x2))
