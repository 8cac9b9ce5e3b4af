"""Tables of compiled programs, which are looked up before the compile cache and need no graph."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from stagec.compiler.cache import memory
from stagec.support import config
from stagec.support.process import lock_freed_by_fork

Run = TypeVar("Run")


class ProgramTable(Generic[Run]):
    """The compiled functions that were used last, by any key. Threads may share it.

    It holds as many as the cache in memory does, adds to that cache's hits, and is cleared with it.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Run] = OrderedDict()
        #: What the owner tries before it makes a key. It is forgotten when the table is cleared.
        self.latest: Any = None
        with _lock:
            _tables.add(self)

    def find(self, key: Hashable) -> Run | None:
        """The function under `key`, if there is one."""
        with _lock:
            try:
                self._entries.move_to_end(key)
            except KeyError:
                return None
            run = self._entries[key]
        memory.count_hit()
        return run

    def peek(self, key: Hashable) -> Run | None:
        """Like `find`, but counts no use and takes no lock. Hashing `key` must run no Python."""
        return self._entries.get(key)

    def add(self, key: Hashable, run: Run) -> Run:
        """Keeps `run`, in place of the least recently used one if the table is full."""
        with _lock:
            self._entries[key] = run
            while len(self._entries) > config.get_cache_programs():
                self._entries.popitem(last=False)
        return run

    def functions(self) -> list[Run]:
        with _lock:
            return list(self._entries.values())

    def discard(self, is_obsolete: Callable[[Any], bool]) -> None:
        """Drops the functions with such keys."""
        with _lock:
            for key in list(filter(is_obsolete, self._entries)):
                del self._entries[key]

    def clear(self) -> None:
        with _lock:
            self._entries.clear()
            self.latest = None


#: Hashing a key may run Python code, so no step on a table is atomic by itself.
_lock = lock_freed_by_fork()
_tables: weakref.WeakSet[ProgramTable[Any]] = weakref.WeakSet()


def clear_tables() -> None:
    """Drops every function, and with it the driver that it has run on."""
    with _lock:
        for table in list(_tables):
            table.clear()


memory.on_clear(clear_tables)
config.on_new_cpu_level(clear_tables)
