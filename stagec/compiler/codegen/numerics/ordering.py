"""The order of a stable sort, for every target."""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dtypes import DType

#: An integer key, then the position that breaks ties and so keeps order.
Entry = tuple[Val, Val]


def ordered_key(x: Val, dtype: DType = DType.int64) -> Val:
    """A signed integer that orders as `x` does, with both zeros equal and NaN above everything.

    `dtype` is int64, or int32 if `x` is no wider.
    """
    if x.dtype.is_float:
        bits = (x.to(DType.float64 if dtype.bits == 64 else DType.float32) + 0.0).bitcast(dtype)
        key = (bits < 0).select(bits ^ dtype.highest, bits)
        return x.ne(x).select(key.like(dtype.highest), key)
    key = x.to(dtype)
    return key ^ dtype.lowest if x.dtype.highest > dtype.highest else key


def precedes(first: Entry, second: Entry) -> Val:
    return (first[0] < second[0]) | (first[0].eq(second[0]) & (first[1] < second[1]))
