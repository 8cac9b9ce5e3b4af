"""Arithmetic and the other functions that map elements to elements. Operands broadcast."""

from __future__ import annotations

import math
from typing import Any, TypeGuard

from stagec.errors import InvalidValueError
from stagec.frontend.functions.casts import convert, emit_on_floats, emit_rounded, to_tensor
from stagec.frontend.functions.views import unchanged
from stagec.frontend.operands import (
    Operand,
    TensorLike,
    WeakExpression,
    as_operand,
    dtype_of,
    kind_rank,
)
from stagec.frontend.promotion import are_plain_floats, as_operands, fits, result_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS, Elementwise

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "divide",
    "floor",
    "floor_divide",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "square",
    "subtract",
    "trunc",
]

_OPS = {function: Elementwise(function) for function in FUNCTIONS}
#: The result of these may rest on the last digits of large operands.
_CANCELLING = frozenset({"add", "subtract", "floor_divide", "remainder", "sin", "cos", "tan"})
_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}


def apply(function: str, *values: Any) -> Tensor:
    """One of `FUNCTIONS`, in the dtype to which `values` are promoted."""
    if are_plain_floats(values):
        return emit(_OPS[function], *values)
    operands = as_operands(*values)
    dtype = result_dtype(operands)
    op = _OPS[_ON_BOOLS.get(function, function) if dtype.is_bool else function]
    return emit_rounded(op, operands, dtype, can_cancel=function in _CANCELLING)


def apply_to_floats(function: str, *values: Any) -> Tensor:
    """One of `FUNCTIONS`, in the float dtype to which `values` are promoted."""
    return emit_on_floats(_OPS[function], *values, can_cancel=function in _CANCELLING)


@replayed
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`; for bools, their `or`."""
    return apply("add", x1, x2)


@replayed
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`."""
    return apply("subtract", x1, x2)


@replayed
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`; for bools, their `and`."""
    return apply("multiply", x1, x2)


@replayed
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`. Integers give float32."""
    return apply_to_floats("divide", x1, x2)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`, rounded down. An integer divided by zero gives 0."""
    dividend, divisor = as_operands(x1, x2)
    dtype = result_dtype([dividend, divisor])
    if isinstance(divisor, Dim) and dtype.bits < 64 and not fits(divisor, dtype):
        # The quotient fits, however large the size is.
        return convert(apply("floor_divide", convert(dividend, DType.int64), divisor), dtype)
    return apply("floor_divide", dividend, divisor)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`. An integer divided by zero leaves 0."""
    return apply("remainder", x1, x2)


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


@replayed
def negative(x: TensorLike, /) -> Tensor:
    """`-x`."""
    return apply("negative", x)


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


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return apply("sign", x)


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
    if min is not None:
        result = apply("maximum", result, _clip_bound(dtype, as_operand(min, dtype), is_lower=True))
    if max is not None:
        result = apply(
            "minimum", result, _clip_bound(dtype, as_operand(max, dtype), is_lower=False)
        )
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
        return bound + (limit - bound) * is_past_limit  # A choice that stays weak.
    return (maximum if is_lower else minimum)(bound, limit)


def _to_whole_number(function: str, x: TensorLike) -> Tensor:
    operand = as_operand(x)
    return apply(function, operand) if dtype_of(operand).is_float else positive(operand)


def floor(x: TensorLike, /) -> Tensor:
    """`x` rounded down."""
    return _to_whole_number("floor", x)


def ceil(x: TensorLike, /) -> Tensor:
    """`x` rounded up."""
    return _to_whole_number("ceil", x)


def trunc(x: TensorLike, /) -> Tensor:
    """`x` rounded towards zero."""
    return _to_whole_number("trunc", x)


def round(x: TensorLike, /) -> Tensor:
    """`x` rounded to the nearest whole number, and halves to the even one."""
    return _to_whole_number("round", x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`."""
    return apply("bitwise_and", x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`."""
    return apply("bitwise_or", x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply("bitwise_xor", x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`."""
    return apply("bitwise_invert", x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`."""
    return apply("bitwise_left_shift", x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign."""
    return apply("bitwise_right_shift", x1, x2)
