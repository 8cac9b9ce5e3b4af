"""Turns sorted keys back into elements.

A key tells all about its element, except for the sign of a zero and the bits of a NaN. If a row has
any of those, its zeros and its NaNs are copied from the original elements, in their order there.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.sorting.entries import key_of
from stagec.compiler.codegen.cpu.sorting.merge_sort import all_bits
from stagec.compiler.codegen.math import conversions
from stagec.ir.dtypes import DType


def value_of(key: Val, dtype: DType, descending: bool) -> Val:
    """The inverse of `key_of`."""
    key = ~key if descending else key
    if dtype.is_float:
        return (key < 0).select(key ^ key.dtype.highest, key).bitcast(dtype.widened)
    return (key ^ key.dtype.lowest if dtype.highest > key.dtype.highest else key).to(dtype)


def is_lost_in_key(x: Val) -> Val:
    """Whether the float `x` is a negative zero or a NaN."""
    bits = x.bitcast(DType.int64 if x.dtype is DType.float64 else DType.int32)
    return bits.eq(bits.dtype.lowest) | x.ne(x)


def places_to_restore(keys: Ptr, count: Val, dtype: DType, descending: bool) -> list[Val]:
    """Where the zeros and where the NaNs begin among `count` sorted keys."""
    b = keys.builder

    def first_place(number: float) -> Val:
        key = key_of(b.constant(number, dtype.widened), descending)

        def halve(state: list[Val]) -> list[Val]:
            start, length = state
            half = length >> 1
            return [start + ((length - half) & all_bits(keys[start + half] < key)), half]

        return b.repeat([b.index(0), count], lambda state: state[1] > 0, halve)[0]

    return [first_place(0.0), first_place(float("nan"))]


def restore(originals: Ptr, count: Val, result: Ptr, places: list[Val]) -> list[Val]:
    """Copies the zeros and the NaNs among `originals` to their `places`. Gives the next ones."""
    b = count.builder

    def copy(at: Val, places: list[Val]) -> list[Val]:
        stored = originals[at]
        x = conversions.from_storage(stored)
        is_zero, is_nan = x.eq(0), x.ne(x)
        with b.when(is_zero | is_nan):
            result[is_zero.select(*places)] = stored
        return [places[0] + is_zero.to(DType.int64), places[1] + is_nan.to(DType.int64)]

    return b.fold(0, count, places, copy)
