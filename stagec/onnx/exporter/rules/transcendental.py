"""Formulas for the functions that ONNX lacks, or that ONNX Runtime has only in float32.

Each is evaluated in float64, in a form that neither cancels nor overflows early.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.ir.dtypes import DType
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.scope import Scope

#: Above this, 1 is lost when it is added to a square.
_HUGE = 2.0**28
#: Where `erf` changes from its series to a continued fraction, and the terms that each needs.
_ERF_SPLIT, _SERIES_TERMS, _FRACTION_TERMS = 2, 32, 28


def _rule(formula: Callable[..., Term], op_type: str | None = None) -> Callable[..., Term]:
    """The ONNX op, if there is one for the operands' dtype, and otherwise `formula`."""

    def rule(scope: Scope, *operands: Term) -> Term:
        dtype = operands[0].dtype
        if op_type and scope.supports(op_type, dtype):
            return scope.native(op_type, *operands)
        return formula(*(operand.cast(DType.float64) for operand in operands)).cast(dtype)

    return rule


def _log1p(x: Term) -> Term:
    """The quotient makes up for the rounding of `1 + x`."""
    total = x + 1
    is_inner = total.map("not_equal", 1) & (x < math.inf)
    return (total.map("log") * (x / (total - 1))).where(is_inner, x)


def _expm1(x: Term) -> Term:
    half = (x * 0.5).map("tanh")
    return (x.map("exp") - 1).where(abs(x) > 1, half * 2 / (1 - half))


def _atan(x: Term) -> Term:
    """Refines the float32 angle. Its error is so small that it equals its own tangent."""
    x = x.map("minimum", 1e30).map("maximum", -1e30)
    angle = x.cast(DType.float32).map("atan").cast(x.dtype)
    sin, cos = angle.map("sin"), angle.map("cos")
    return (angle + (x * cos - sin) / (cos + x * sin)).map("copysign", x)


def _atan2(y: Term, x: Term) -> Term:
    height, width = abs(y), abs(x)
    # Two zeros or two infinities have no quotient.
    slope = height.map("sign").where(height.map("equal", width), height / width)
    angle = slope.map("atan")
    return (math.pi - angle).where(x.map("signbit"), angle).map("copysign", y)


def _complement(x: Term) -> Term:
    """`sqrt(1 - x * x)`."""
    return ((1 - x) * (x + 1)).map("sqrt")


def _half_exp(x: Term) -> Term:
    """`exp(x) / 2`, which is finite for longer than `exp(x)` is."""
    root = (x * 0.5).map("exp")
    return root * 0.5 * root


def _sinh(x: Term) -> Term:
    size = abs(x)
    return (_half_exp(size) * -(size * -2).map("expm1")).map("copysign", x)


def _asinh(x: Term) -> Term:
    size = abs(x)
    near = (size + size * size / ((size * size + 1).map("sqrt") + 1)).map("log1p")
    return _log_of_double(size, near).map("copysign", x)


def _acosh(x: Term) -> Term:
    excess = x - 1
    return _log_of_double(x, (excess + excess.map("sqrt") * (x + 1).map("sqrt")).map("log1p"))


def _log_of_double(x: Term, unless_huge: Term) -> Term:
    return (x.map("log") + math.log(2)).where(x > _HUGE, unless_huge)


def _atanh(x: Term) -> Term:
    size = abs(x)
    return ((size * 2 / (1 - size)).map("log1p") * 0.5).map("copysign", x)


def _hypot(x: Term, y: Term) -> Term:
    x, y = abs(x), abs(y)
    long, short = x.map("maximum", y), x.map("minimum", y)
    ratio = short.like(1).where(long.map("equal", short), short / long)
    is_infinite = x.map("isinf") | y.map("isinf")
    return x.like(math.inf).where(is_infinite, long * (ratio * ratio + 1).map("sqrt"))


def _logaddexp(x: Term, y: Term) -> Term:
    gap = x.like(0).where(x.map("equal", y), abs(x - y))
    return x.map("maximum", y) + (-gap).map("exp").map("log1p")


def _erf_parts(x: Term) -> tuple[Term, Term, Term]:
    """Whether `x` is small; its `erf` if so; and otherwise the `erfc` of its magnitude."""
    size = abs(x).map("minimum", 30)
    doubled = size * size * 2
    bell = size * (doubled * -0.5).map("exp") * (2 / math.sqrt(math.pi))
    series, fraction = x.like(1), x.like(0)
    for n in range(_SERIES_TERMS, 0, -1):
        series = series * doubled / (2 * n + 1) + 1
    for n in range(_FRACTION_TERMS, 0, -1):
        fraction = (2 * n - 1) * 2 * n / (doubled + (4 * n + 1) - fraction)
    small = (bell * series).map("copysign", x)
    return size < _ERF_SPLIT, small, bell / (doubled + 1 - fraction)


def _erf(x: Term) -> Term:
    is_small, small, tail = _erf_parts(x)
    return small.where(is_small, 1 - tail).map("copysign", x)


def _erfc(x: Term) -> Term:
    is_small, small, tail = _erf_parts(x)
    return (1 - small).where(is_small, (2 - tail).where(x < 0, tail))


FUNCTIONS = {
    "expm1": _rule(_expm1),
    "log1p": _rule(_log1p),
    "log2": _rule(lambda x: x.map("log") / math.log(2)),
    "log10": _rule(lambda x: x.map("log") / math.log(10)),
    "tan": _rule(lambda x: x.map("sin") / x.map("cos"), "Tan"),
    "asin": _rule(lambda x: x.map("atan2", _complement(x)), "Asin"),
    "acos": _rule(lambda x: _complement(x).map("atan2", x), "Acos"),
    "atan": _rule(_atan, "Atan"),
    "atan2": _rule(_atan2),
    "sinh": _rule(_sinh, "Sinh"),
    "cosh": _rule(lambda x: _half_exp(x) + _half_exp(-x), "Cosh"),
    "asinh": _rule(_asinh, "Asinh"),
    "acosh": _rule(_acosh, "Acosh"),
    "atanh": _rule(_atanh, "Atanh"),
    "erf": _rule(_erf, "Erf"),
    "erfc": _rule(_erfc),
    "normal_cdf": _rule(lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5),
    "hypot": _rule(_hypot),
    "logaddexp": _rule(_logaddexp),
}
