"""Arithmetic and the other functions that map elements to elements. Operands broadcast."""

from __future__ import annotations

import math
from typing import Any

from stagec.errors import InvalidValueError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.recordings import replayed
from stagec.frontend.tracing.trace import emit
from stagec.functional.promotion import (
    TensorLike,
    WeakExpression,
    as_operand,
    convert,
    fits,
    kind_rank,
    promoted,
    promoted_floats,
    result_dtype,
    to_tensor,
    unchanged,
)
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.ops import Elementwise


def apply(function: str, *values: object) -> Tensor:
    """One of `FUNCTIONS`, in the dtype in which `values` meet."""
    return emit(Elementwise(function), *promoted(*values))


def apply_to_floats(function: str, *values: object) -> Tensor:
    """One of `FUNCTIONS`, in the float dtype in which `values` meet."""
    return emit(Elementwise(function), *promoted_floats(*values))


def _apply_unwrapped(function: str, *values: object) -> Tensor:
    """As `apply`, but a dim that may exceed the dtype is not wrapped around beforehand."""
    operands = [as_operand(value) for value in values]
    dtype = result_dtype(operands)
    if dtype is DType.uint64 or all(isinstance(x, int) or fits(x, dtype) for x in operands):
        return apply(function, *operands)
    return convert(apply(function, *(convert(x, DType.int64) for x in operands)), dtype)


@replayed
def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`; for bools, their `or`."""
    left, right = promoted(x1, x2)
    return emit(Elementwise("bitwise_or" if left.dtype.is_bool else "add"), left, right)


@replayed
def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`."""
    return apply("subtract", x1, x2)


@replayed
def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`; for bools, their `and`."""
    left, right = promoted(x1, x2)
    return emit(Elementwise("bitwise_and" if left.dtype.is_bool else "multiply"), left, right)


@replayed
def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`. Integers give float32."""
    return apply_to_floats("divide", x1, x2)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`. An integer divided by zero gives 0."""
    return _apply_unwrapped("floor_divide", x1, x2)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`. An integer divided by zero leaves 0."""
    return _apply_unwrapped("remainder", x1, x2)


@replayed
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`. Squares and cubes are multiplications."""
    base, exponent = as_operand(x1), as_operand(x2)
    dtype = result_dtype([base, exponent])
    if isinstance(exponent, int | float):
        if exponent < 0 and not dtype.is_float:
            raise InvalidValueError(
                f"an integer has no integer power {exponent}; write the exponent as a float"
            )
        if exponent == 2:
            return square(convert(base, dtype))
        if exponent == 3:
            wide = convert(convert(base, dtype), dtype.widened)
            return convert(multiply(square(wide), wide), dtype)
    elif isinstance(exponent, WeakExpression) and not dtype.is_float:
        exponent.assume_within(0, math.inf)
    return _apply_unwrapped("pow", base, exponent)


def square(x: TensorLike, /) -> Tensor:
    """`x * x`."""
    tensor = unchanged(to_tensor(x))
    return multiply(tensor, tensor)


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
    """`x`, since no dtype is complex."""
    return positive(x)


def conj(x: TensorLike, /) -> Tensor:
    """`x`, since no dtype is complex."""
    return positive(x)


def abs(x: TensorLike, /) -> Tensor:
    """The magnitude of `x`."""
    tensor = to_tensor(x)
    return unchanged(tensor) if tensor.dtype.is_bool else apply("abs", tensor)


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return apply("sign", x)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The larger of each pair, or NaN if either is. Two sizes give a size."""
    if isinstance(x1, int | Dim) and isinstance(x2, int | Dim) and bool not in map(type, (x1, x2)):
        return dims.maximum(x1, x2)
    return _apply_unwrapped("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Any:
    """The smaller of each pair, or NaN if either is. Two sizes give a size."""
    if isinstance(x1, int | Dim) and isinstance(x2, int | Dim) and bool not in map(type, (x1, x2)):
        return dims.minimum(x1, x2)
    return _apply_unwrapped("minimum", x1, x2)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between the bounds that are given. It keeps its dtype for bounds of its kind."""
    result = tensor = unchanged(to_tensor(x))
    dtype = tensor.dtype
    if min is not None and not (isinstance(min, int) and min < dtype.lowest):
        result = maximum(result, min)
    if max is not None and not (isinstance(max, int) and max > dtype.highest > 1):
        result = minimum(result, max)
    return convert(result, dtype) if kind_rank(result.dtype) == kind_rank(dtype) else result


def _to_whole_number(function: str, x: TensorLike) -> Tensor:
    tensor = to_tensor(x)
    return apply(function, tensor) if tensor.dtype.is_float else unchanged(tensor)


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
    return _apply_unwrapped("bitwise_left_shift", x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign."""
    return _apply_unwrapped("bitwise_right_shift", x1, x2)
