"""The cache of compiled programs.

Every way of compiling looks for the program in memory, then on disk, and compiles it only if both
miss. A hit imports no MLIR. The function is still traced, because the key is made from its graph.
Both levels evict what was used longest ago.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.cache import disk, memory
from stagec.compiler.cache.disk import CacheWarning
from stagec.runtime.arrays import recycling

__all__ = ["CacheInfo", "CacheWarning", "clear", "info"]


class CacheInfo(NamedTuple):
    """How the cache has served this process, and what it holds."""

    #: The programs that this process found in memory or on disk.
    hits: int
    #: The programs that this process compiled.
    misses: int
    #: The size of the entries on disk.
    bytes: int
    #: The number of entries on disk.
    entries: int
    #: The number of programs in memory.
    programs: int


def info() -> CacheInfo:
    """The counts of hits and misses, and the size of both levels."""
    sizes = disk.entry_sizes()
    return CacheInfo(*memory.counts(), sum(sizes), len(sizes), memory.size())


def clear() -> None:
    """Empties both levels, and sets the counts to zero. Callables go on working.

    It also frees the working memory that waits for later runs.
    """
    memory.clear()
    disk.clear()
    recycling.free_arenas()
