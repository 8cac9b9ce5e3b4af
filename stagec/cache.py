"""The cache of compiled programs, in memory and on disk."""

from __future__ import annotations

from typing import NamedTuple

# `fingerprint` notes the state of the sources when it is imported, so that must happen now.
from stagec.compiler.cache import disk, fingerprint, memory  # noqa: F401
from stagec.compiler.cache.disk import CacheWarning

__all__ = ["CacheInfo", "CacheWarning", "clear", "info"]


class CacheInfo(NamedTuple):
    """What `info` gives."""

    #: The programs that this process found in memory or on disk, and those that it compiled.
    hits: int
    misses: int
    #: The size and the number of the entries on disk.
    bytes: int
    entries: int
    #: The programs in memory.
    programs: int


def info() -> CacheInfo:
    """How the cache has served this process, and what it holds."""
    sizes = disk.entry_sizes()
    return CacheInfo(*memory.counts(), sum(sizes), len(sizes), memory.size())


def clear() -> None:
    """Empties both levels, and sets the counts to zero. Callables go on working."""
    memory.clear()
    disk.clear()
