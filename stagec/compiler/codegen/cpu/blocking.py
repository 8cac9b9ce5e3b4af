"""The shapes of register tiles and of cache blocks, for each level of vectors.

This is the only place that states them. The caches are those that are common at a level, and are
not detected, so that a program is the same on every CPU of its level.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.ir.dtypes import DType
from stagec.runtime.target import VECTOR_LEVELS, CpuTarget

#: A tile keeps the address of each row in a general register, and x86-64 has no more to spare.
#: More rows would also evict each other from a set of the first cache, if their stride is 4 KiB.
MOST_ROWS = 8
#: A longer chain of float32 additions would lose accuracy, whatever the cache holds.
_MOST_DEPTH = 384
#: The depth of a block is a multiple of every size of int4's groups, and its rows of every height.
_DEPTH_UNIT, _ROWS_UNIT = 128, 48
_MOST_BLOCK_ROWS = 240


class Blocking(NamedTuple):
    """How a level's registers and caches are used."""

    vector_bytes: int
    #: The vector registers that hold sums. The others hold a row of a panel, and a factor.
    sums: int
    #: The steps of depth in one turn of a tile's loop.
    unroll: int
    #: Whether an instruction takes its factor from any lane, so that one load serves a whole turn.
    multiplies_by_lane: bool
    #: The bytes of a core's first and second cache.
    first_cache: int
    second_cache: int

    def tile_height(self, vectors: int) -> int:
        """The rows of a tile whose panel is so many `vectors` wide."""
        return min(self.sums // vectors, MOST_ROWS)

    @property
    def depth(self) -> int:
        """The terms of a block. So much of a panel fills up to 3/4 of the first cache."""
        fitting = self.first_cache * 3 // 4 // (2 * self.vector_bytes)
        return min(fitting - fitting % _DEPTH_UNIT, _MOST_DEPTH)

    @property
    def rows(self) -> int:
        """The rows of a block. They take up to half the second cache while the panels pass by."""
        fitting = self.second_cache // 2 // (self.depth * DType.float32.itemsize)
        return min(fitting - fitting % _ROWS_UNIT, _MOST_BLOCK_ROWS)


_KIB = 1024
_BLOCKINGS = {
    VECTOR_LEVELS["baseline"]: Blocking(16, 8, 4, False, 32 * _KIB, 256 * _KIB),
    VECTOR_LEVELS["neon"]: Blocking(16, 16, 4, True, 64 * _KIB, 512 * _KIB),
    VECTOR_LEVELS["avx2"]: Blocking(32, 12, 4, False, 32 * _KIB, 512 * _KIB),
    VECTOR_LEVELS["avx512"]: Blocking(64, 24, 2, False, 48 * _KIB, 1024 * _KIB),
}


def blocking_for(target: CpuTarget) -> Blocking:
    return _BLOCKINGS[target.vector_bytes, target.vector_registers]
