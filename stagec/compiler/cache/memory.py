"""The cache in memory: the programs that this process used last, and its hits and misses."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stagec.support import config
from stagec.support.process import ForkFreedLock, lock_freed_by_fork

if TYPE_CHECKING:
    from stagec.runtime.executable import Executable

_lock = lock_freed_by_fork()
_programs: OrderedDict[str, Executable] = OrderedDict()
_key_locks: weakref.WeakValueDictionary[str, ForkFreedLock] = weakref.WeakValueDictionary()
#: Python lets no other thread run during a `+=` on one of these, so they need no lock.
_counts = {"hits": 0, "misses": 0}
_listeners: list[Callable[[], object]] = []


@contextmanager
def lock_for(key: str) -> Iterator[None]:
    """The lock that a thread holds while it looks for this program, or compiles it."""
    with _lock:
        lock = _key_locks.setdefault(key, lock_freed_by_fork())
    with lock:
        yield


def get(key: str) -> Executable | None:
    with _lock:
        _trim()
        if key in _programs:
            _programs.move_to_end(key)
        return _programs.get(key)


def put(key: str, executable: Executable) -> None:
    with _lock:
        _programs[key] = executable
        _trim()


def _trim() -> None:
    while len(_programs) > config.get_cache_programs():
        _programs.popitem(last=False)


def size() -> int:
    return len(_programs)


def count_hit() -> None:
    """Counts a hit, here or in one of the front end's own tables of programs."""
    _counts["hits"] += 1


def count_miss() -> None:
    _counts["misses"] += 1


def counts() -> tuple[int, int]:
    """The hits and the misses."""
    return _counts["hits"], _counts["misses"]


def on_clear(listener: Callable[[], object]) -> None:
    """Has each `clear` call `listener`, which empties the front end's tables of programs."""
    _listeners.append(listener)


def clear() -> None:
    with _lock:
        _programs.clear()
        _counts.update(hits=0, misses=0)
    for listener in _listeners:
        listener()
