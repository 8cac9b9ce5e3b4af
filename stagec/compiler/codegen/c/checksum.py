"""The checksum of a weights file, which is as fast as the memory that it reads.

Each lane takes in one word of each stripe, and then the lanes are taken into one. A step can be
undone if either its word or the state before it is known. So a change within one word always
changes the checksum.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.builder import WORDS, CBuilder, CUnit
from stagec.ir.dtypes import DType

#: The symbol of `int64_t checksum(const void *data, int64_t nbytes)`, for whole stripes.
CHECKSUM = "stagec_checksum"
STRIPE_BYTES = 128
_LANES = STRIPE_BYTES // 8
#: A CPU's own prefetching stops at the end of each page.
_AHEAD_BYTES = 1024
#: They are even, so that adding a half's product to that half multiplies it by an odd number.
_FACTORS = 0x9E3779B8, 0x6A09E666


def emit_checksum(unit: CUnit) -> None:
    """Defines `CHECKSUM`. It gives the same on every target."""
    unit.routine(CHECKSUM, [WORDS, DType.int64], _checksum, exported=True)


def _checksum(b: CBuilder, data: Ptr, nbytes: Val) -> Val:
    words = data.cast(DType.uint64)

    def step(start: Val, carried: list[Val]) -> list[Val]:
        (words + (start + _AHEAD_BYTES // 8)).prefetch_run(_LANES)
        return [_take_in(carried[0], (words + start).load(_LANES))]

    first = b.vector(range(1, _LANES + 1), DType.uint64)
    (lanes,) = b.fold(0, nbytes // 8, [first], step, _LANES)
    return lanes.fold(_take_in)


def _take_in(state: Val, word: Val) -> Val:
    """It multiplies only halves, as every CPU has a vector instruction for that."""
    x = state ^ word
    for factor in _FACTORS:
        x += (x & 0xFFFFFFFF) * factor
        x = (x << 32) | (x >> 32)
    return x
