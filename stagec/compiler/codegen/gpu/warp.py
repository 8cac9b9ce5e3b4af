"""Exchanges among the threads of a warp. All 32 of them must reach each one together."""

from __future__ import annotations

from typing import Literal

from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.math.floats import bits_of
from stagec.ir.dtypes import DType

WARP = 32


def shuffle(x: Val, kind: Literal["bfly", "up", "idx"], by: int) -> Val:
    """The `x` of another thread, for any dtype and any number of lanes.

    That thread is this one's number xor `by` ("bfly"), `by` lower ("up"), or `by` itself ("idx").
    Where there is none, a thread gets its own `x`.
    """
    b = x.builder
    if x.lanes > 1:
        return b.join([shuffle(x.lane(i), kind, by) for i in range(x.lanes)])
    amount, everyone = b.constant(by, DType.int32), b.constant(-1, DType.int32)
    bound = b.constant(0 if kind == "up" else WARP - 1, DType.int32)

    def exchange(word: Val) -> Val:
        attributes = {"kind": f"#nvvm<shfl_kind {kind}>"}
        operation = b.emit(
            "nvvm.shfl.sync", [everyone, word, amount, bound], [word.ir.type], attributes
        )
        return word.alike(operation.result, b.scope)

    if x.dtype.is_bool:
        return exchange(x.to(DType.uint32)).ne(0)
    bits = bits_of(x)
    received = exchange(bits.to(DType.uint32)).to(bits.dtype)
    if x.dtype.bits == 64:
        received |= exchange((bits >> 32).to(DType.uint32)).to(bits.dtype) << 32
    return received.bitcast(x.dtype)


def reduce(x: Val, combine: Combine, threads: int = WARP, spacing: int = 1) -> Val:
    """Folds `x` over each group of `threads` that lie `spacing` apart. Both are powers of two.

    `combine` must commute. Every thread of a group then gets the same result.
    """
    while threads > 1:
        threads //= 2
        x = combine(x, shuffle(x, "bfly", threads * spacing))
    return x
