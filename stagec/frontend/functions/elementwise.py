"""Arithmetic and the other functions that map elements to elements. Operands broadcast.

Most differ only in their name and in the rule that chooses their dtype, so `unary` and `binary`
make them from those. The others are written out below.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeGuard

from stagec.errors import InvalidValueError
from stagec.frontend.functions.casts import convert, emit_rounded, promoted_floats, to_tensor
from stagec.frontend.functions.views import unchanged
from stagec.frontend.operands import (
    Operand,
    TensorLike,
    WeakExpression,
    as_operand,
    dtype_of,
    kind_rank,
)
from stagec.frontend.promotion import are_plain_floats, as_operands, fits, floating, result_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS, Elementwise

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]

_OPS = {function: Elementwise(function) for function in FUNCTIONS}
#: These can cancel the leading digits of large operands, so that the last digits matter.
_CANCELLING = frozenset({"add", "subtract", "floor_divide", "remainder", "sin", "cos", "tan"})
#: What these mean for bools, as in NumPy.
_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


def unary(name: str, rule: Callable[..., Tensor], doc: str) -> Callable[[TensorLike], Tensor]:
    """The function of F that gives `rule(name, x)`."""

    def function(x: TensorLike, /) -> Tensor:
        return rule(name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return replayed(function)


def binary(
    name: str, rule: Callable[..., Tensor], doc: str
) -> Callable[[TensorLike, TensorLike], Tensor]:
    """The function of F that gives `rule(name, x1, x2)`."""

    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        return rule(name, x1, x2)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return replayed(function)


def apply(function: str, *values: Any) -> Tensor:
    """One of `FUNCTIONS`, in the dtype to which `values` are promoted."""
    if are_plain_floats(values):
        return emit(_OPS[function], *values)
    operands = as_operands(*values)
    dtype = result_dtype(operands)
    op = _OPS[_ON_BOOLS.get(function, function) if dtype.is_bool else function]
    return emit_rounded(op, operands, dtype, can_cancel=function in _CANCELLING)


def _on_floats(function: str, *values: Any) -> Tensor:
    """Like `apply`, for a function whose values are floats. Integers and bools give float32."""
    if are_plain_floats(values):
        return emit(_OPS[function], *values)
    operands = as_operands(*values)
    dtype = floating(result_dtype(operands))
    return emit_rounded(_OPS[function], operands, dtype, can_cancel=function in _CANCELLING)


def _rounding(function: str, x: TensorLike) -> Tensor:
    """Like `apply`, for a function that leaves integers and bools as they are."""
    operand = as_operand(x)
    return apply(function, operand) if dtype_of(operand).is_float else positive(operand)


add = binary("add", apply, "`x1 + x2`; for bools, their `or`.")
subtract = binary("subtract", apply, "`x1 - x2`.")
multiply = binary("multiply", apply, "`x1 * x2`; for bools, their `and`.")
divide = binary("divide", _on_floats, "`x1 / x2`. Integers give float32.")
remainder = binary("remainder", apply, "`x1 % x2`, with the sign of `x2`. An integer % 0 is 0.")
negative = unary("negative", apply, "`-x`.")
sign = unary("sign", apply, "-1, 0 or 1, and NaN for NaN.")
copysign = binary("copysign", _on_floats, "The magnitude of `x1` with the sign of `x2`.")

floor = unary("floor", _rounding, "`x` rounded down.")
ceil = unary("ceil", _rounding, "`x` rounded up.")
trunc = unary("trunc", _rounding, "`x` rounded towards zero.")
round = unary("round", _rounding, "The nearest whole number, and for a half the even one.")

bitwise_and = binary("bitwise_and", apply, "`x1 & x2`.")
bitwise_or = binary("bitwise_or", apply, "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", apply, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", apply, "`~x`.")
bitwise_left_shift = binary("bitwise_left_shift", apply, "`x1 << x2`.")
bitwise_right_shift = binary("bitwise_right_shift", apply, "`x1 >> x2`, which keeps the sign.")

sqrt = unary("sqrt", _on_floats, "The square root.")
rsqrt = unary("rsqrt", _on_floats, "`1 / sqrt(x)`.")
hypot = binary("hypot", _on_floats, "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
exp = unary("exp", _on_floats, "`e ** x`.")
expm1 = unary("expm1", _on_floats, "`exp(x) - 1`, accurate near 0.")
log = unary("log", _on_floats, "The natural logarithm.")
log1p = unary("log1p", _on_floats, "`log(1 + x)`, accurate near 0.")
log2 = unary("log2", _on_floats, "The logarithm to base 2.")
log10 = unary("log10", _on_floats, "The logarithm to base 10.")
erf = unary("erf", _on_floats, "The error function.")

sin = unary("sin", _on_floats, "The sine of an angle in radians.")
cos = unary("cos", _on_floats, "The cosine of an angle in radians.")
tan = unary("tan", _on_floats, "The tangent of an angle in radians.")
asin = unary("asin", _on_floats, "The inverse sine.")
acos = unary("acos", _on_floats, "The inverse cosine.")
atan = unary("atan", _on_floats, "The inverse tangent.")
atan2 = binary("atan2", _on_floats, "The angle of the point `(x2, x1)`.")
sinh = unary("sinh", _on_floats, "The hyperbolic sine.")
cosh = unary("cosh", _on_floats, "The hyperbolic cosine.")
tanh = unary("tanh", _on_floats, "The hyperbolic tangent.")
asinh = unary("asinh", _on_floats, "The inverse hyperbolic sine.")
acosh = unary("acosh", _on_floats, "The inverse hyperbolic cosine.")
atanh = unary("atanh", _on_floats, "The inverse hyperbolic tangent.")


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way.

    Where the result is close to zero, its error in float64 is about 1e-16, as in NumPy.
    """
    return _on_floats("logaddexp", x1, x2)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    return emit(_OPS["nextafter"], *promoted_floats(x1, x2))


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`, rounded down. An integer divided by zero gives 0."""
    dividend, divisor = as_operands(x1, x2)
    dtype = result_dtype([dividend, divisor])
    if isinstance(divisor, Dim) and dtype.bits < 64 and not fits(divisor, dtype):
        # The quotient fits, however large the size is.
        return convert(apply("floor_divide", convert(dividend, DType.int64), divisor), dtype)
    return apply("floor_divide", dividend, divisor)


@replayed
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`. Squares and cubes are computed by multiplying.

    An integer to a negative Python int raises `InvalidValueError`. To a negative power that is held
    in a tensor, it gives the exact power rounded towards zero.
    """
    base, exponent = as_operands(x1, x2)
    dtype = result_dtype([base, exponent])
    if isinstance(exponent, int | float):
        if exponent < 0 and not dtype.is_float:
            raise InvalidValueError(
                f"an integer has no integer power {exponent}; write the exponent as a float"
            )
        # A scalar that changes its dtype is left to `apply`, which keeps its unrounded value.
        if exponent in (2, 3) and isinstance(base, Tensor) and (base.shape or base.dtype is dtype):
            if exponent == 2:
                return square(convert(base, dtype))
            wide = convert(convert(base, dtype), dtype.widened)
            return convert(multiply(square(wide), wide), dtype)
    elif isinstance(exponent, WeakExpression) and not dtype.is_float:
        exponent.assume_within(0, math.inf)
    return apply("pow", base, exponent)


def square(x: TensorLike, /) -> Tensor:
    """`x * x`."""
    operand = _as_it_is_now(x)
    return multiply(operand, operand)


def _as_it_is_now(x: TensorLike) -> Operand:
    """`x` for a function that reads it several times, so that a buffer is loaded once."""
    operand = as_operand(x)
    return unchanged(operand) if isinstance(operand, Tensor) else operand


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


def positive(x: TensorLike, /) -> Tensor:
    """`+x`."""
    return unchanged(to_tensor(x))


def real(x: TensorLike, /) -> Tensor:
    """`x` itself, since no dtype is complex."""
    return to_tensor(x)


def conj(x: TensorLike, /) -> Tensor:
    """`x`, since no dtype is complex."""
    return positive(x)


def abs(x: TensorLike, /) -> Tensor:
    """The magnitude of `x`."""
    operand = as_operand(x)
    return positive(operand) if dtype_of(operand).is_bool else apply("abs", operand)


def _is_size(value: object) -> TypeGuard[Size]:
    return isinstance(value, int | Dim) and not isinstance(value, bool)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The larger of each pair, or NaN if either is. Two sizes give a size."""
    if _is_size(x1) and _is_size(x2):
        return dims.maximum(x1, x2)
    return apply("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The smaller of each pair, or NaN if either is. Two sizes give a size."""
    if _is_size(x1) and _is_size(x2):
        return dims.minimum(x1, x2)
    return apply("minimum", x1, x2)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between the bounds that are given.

    It keeps its dtype for bounds of its kind. An integer bound need not fit in that dtype.
    """
    result = _as_it_is_now(x)
    dtype = dtype_of(result)
    for function, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            limit = _clip_bound(dtype, as_operand(bound, dtype), is_lower=function == "maximum")
            result = apply(function, result, limit)
    found = dtype_of(result)
    return convert(result, dtype if kind_rank(found) == kind_rank(dtype) else found)


def _clip_bound(dtype: DType, bound: Operand, *, is_lower: bool) -> Any:
    """A bound that every value of an integer `dtype` satisfies becomes the dtype's own limit."""
    if fits(bound, dtype):
        return bound
    limit = int(dtype.lowest if is_lower else dtype.highest)
    if not isinstance(bound, int) and limit > DType.int64.highest:
        return bound
    if isinstance(bound, WeakExpression):
        is_past_limit = bound < limit if is_lower else bound > limit
        return bound + (limit - bound) * is_past_limit  # Unlike `where`, this stays a weak scalar.
    return (maximum if is_lower else minimum)(bound, limit)
