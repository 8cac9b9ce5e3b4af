"""The prepared data of host references, such as FFT plans. Each compiled callable has its own."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.support.forks import lock_freed_by_fork

T = TypeVar("T")


@dataclass(frozen=True)
class ExtensionCacheLimits:
    """What a cache may hold."""

    max_entries: int = 256
    max_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        if not all(type(limit) is int and limit >= 0 for limit in astuple(self)):
            raise InvalidValueError(f"limits are ints from 0 up, not {self}")


@dataclass(frozen=True)
class ExtensionCacheStats:
    """What a cache holds, and what it has done since it was last cleared."""

    entries: int = 0
    bytes: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0


class ExtensionCacheKey(NamedTuple):
    family: str
    #: A class that is defined again must not get the old one's entries.
    owner: type
    payload: str
    key: Hashable


class ExtensionCacheStore:
    """Keeps the entries that were used last. Threads may share it."""

    def __init__(self) -> None:
        self._limits = ExtensionCacheLimits()
        self._entries: OrderedDict[ExtensionCacheKey, tuple[Any, int]] = OrderedDict()
        self._stats: dict[str, ExtensionCacheStats] = {}
        self._lock = lock_freed_by_fork()

    @property
    def limits(self) -> ExtensionCacheLimits:
        """The bounds. Lowering them drops entries at once."""
        return self._limits

    @limits.setter
    def limits(self, limits: ExtensionCacheLimits) -> None:
        if not isinstance(limits, ExtensionCacheLimits):
            raise InvalidTypeError(f"limits are an ExtensionCacheLimits, not {limits!r:.80}")
        with self._lock:
            self._limits = limits
            self._trim()

    def stats(self, family_id: str | None = None) -> ExtensionCacheStats:
        """The counts of one family, or of all."""
        with self._lock:
            rows = [astuple(row) for name, row in self._stats.items() if family_id in (None, name)]
        return ExtensionCacheStats(*map(sum, zip(*rows, strict=True)))

    def clear(self, family_id: str | None = None) -> None:
        """Drops the entries and the counts of one family, or of all."""
        with self._lock:
            for key in [key for key in self._entries if family_id in (None, key.family)]:
                del self._entries[key]
            self._stats = {n: row for n, row in self._stats.items() if family_id not in (None, n)}

    def _fetch(self, key: ExtensionCacheKey, make: Callable[[], T], nbytes: int | None) -> T:
        """The entry under `key`, made if there is none. Threads that race may each make one."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                self._count(key.family, hits=1)
                found: T = self._entries[key][0]
                return found
            self._count(key.family, misses=1)
        value = make()
        size = _bytes_of(value, set()) if nbytes is None else nbytes
        with self._lock:
            if key not in self._entries and size <= self._limits.max_bytes:
                self._entries[key] = value, size
                self._count(key.family, entries=1, bytes=size)
                self._trim()
        return value

    def _count(self, family: str, **changes: int) -> None:
        row = self._stats.get(family, ExtensionCacheStats())
        self._stats[family] = replace(row, **{n: getattr(row, n) + x for n, x in changes.items()})

    def _trim(self) -> None:
        limits = self._limits
        while len(self._entries) > limits.max_entries or self.stats().bytes > limits.max_bytes:
            key, (_, size) = self._entries.popitem(last=False)
            self._count(key.family, entries=-1, bytes=-size, evictions=1)


def _bytes_of(value: Any, seen: set[int]) -> int:
    """Roughly, the memory of `value` and of what it holds."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if isinstance(value, tuple | list | set | frozenset):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.values())
    else:
        is_data = not callable(value) and not isinstance(value, ModuleType)
        parts = list(getattr(value, "__dict__", {}).values()) if is_data else []
    return sys.getsizeof(value) + sum(_bytes_of(part, seen) for part in parts)
