"""Turns Python numbers and nested sequences into arrays."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError, StagecError
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.limits import MAX_RANK
from stagec.ir.ops import Cast
from stagec.runtime.arrays.host import dense, dense_copy
from stagec.runtime.arrays.memory import allocating


def copy_of_array(array: Array, dtype: DType | None) -> Array:
    """A copy, converted as `astype` converts."""
    if dtype is None or dtype is as_dtype(array.dtype):
        return dense_copy(array)
    with allocating(array.size * dtype.itemsize, f"a tensor of {array.size} elements"):
        return dense(np.asarray(Cast(dtype).evaluate(dense(array))))


def array_of_numbers(data: Any, dtype: DType | None) -> Array:
    """The array for a number or for nested sequences. Python floats default to float32."""
    try:
        with allocating(_least_bytes(data), "a tensor of these numbers"):
            array = np.array(data, order="C")
        objects = array.flat if array.dtype.kind == "O" else ()
        if array.dtype.kind in "USc" or not all(isinstance(x, int | float) for x in objects):
            raise InvalidTypeError(f"a tensor is made of real numbers, not of {data!r:.80}")
        if dtype is None and array.dtype == np.float64 and not _holds_arrays(data):
            dtype = DType.float32
        if dtype is None or (dtype.is_float and array.dtype.kind != "O"):
            return copy_of_array(array, dtype)
        with np.errstate(over="ignore"):
            return np.array(data, dtype.dtype, order="C")
    except StagecError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidValueError(f"{reprlib.repr(data)} does not make a tensor: {error}") from None


def innermost_entries(data: object, depth: int = 0) -> Iterator[object]:
    """What nested lists and tuples hold."""
    if not isinstance(data, list | tuple):
        yield data
    elif depth == MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, but these sequences nest deeper")
    else:
        for entry in data:
            yield from innermost_entries(entry, depth + 1)


def _least_bytes(data: object) -> int:
    """A lower bound on the size of the array for `data`, judged by its first entries.

    A range, or a list that repeats its rows, is small itself but may stand for a huge array.
    """
    count = 1
    for _ in range(MAX_RANK):
        if not isinstance(data, list | tuple | range) or not data:
            break
        count, data = count * len(data), data[0]
    return count * (np.asarray(data).nbytes if isinstance(data, int | float | np.ndarray) else 1)


def _holds_arrays(data: object) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_arrays, data))
    return hasattr(data, "__array__")


def scalar_argument(number: Any, dtype: DType, role: str) -> Array:
    """A Python number that a call passes for a scalar of `dtype`, which must be of its kind."""
    is_of_kind = dtype.is_bool if type(number) is bool else dtype.is_float
    if not is_of_kind and not (type(number) is int and dtype.is_integer):
        raise InvalidTypeError(f"{role} was staged as {dtype}[], but the call passes {number!r}")
    try:
        if dtype.is_integer:
            return np.array(number, dtype.dtype)
        return array_of_numbers(number, dtype)
    except (InvalidTypeError, InvalidValueError, OverflowError):
        raise InvalidValueError(f"{role} is {number!r}, which does not fit in {dtype}") from None
