"""Quick tables in front of the compile cache, whose keys need a staged graph."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from stagec import cache, config

Run = TypeVar("Run")


class ProgramTable(Generic[Run]):
    """The compiled functions that were used last, by any key. Threads may share it.

    It has the bound of the cache's memory, counts its hits there, and is cleared with it.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Run] = OrderedDict()
        _tables.add(self)

    def find(self, key: Hashable) -> Run | None:
        """The function under `key`, if there is one."""
        try:
            self._entries.move_to_end(key)
            run = self._entries[key]
        except KeyError:
            return None
        cache.count_hit()
        return run

    def add(self, key: Hashable, run: Run) -> Run:
        """Keeps `run`, in place of the least recently used one if the table is full."""
        self._entries[key] = run
        with suppress(KeyError):  # Another thread has emptied it.
            while len(self._entries) > config.get_cache_programs():
                self._entries.popitem(last=False)
        return run

    def functions(self) -> list[Run]:
        return list(self._entries.values())

    def clear(self) -> None:
        self._entries.clear()


_tables: weakref.WeakSet[ProgramTable[Any]] = weakref.WeakSet()


def clear_tables() -> None:
    """Drops every function, and with it the driver that it has run on."""
    for table in list(_tables):
        table.clear()


cache.on_clear(clear_tables)
