"""Keeps runs, edits and whole-graph operations from overlapping."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from stagec.graph.errors import FailedPreconditionError
from stagec.support.forks import lock_freed_by_fork


@dataclass(frozen=True, eq=False)
class _Use:
    action: str
    admits_edits: bool = False
    thread: int = field(default_factory=threading.get_ident)
    process: int = field(default_factory=os.getpid)


class Guard:
    """Knows what is in flight on a program. It never waits: what cannot start now is refused."""

    def __init__(self) -> None:
        self.is_finalized = False
        #: Whether an edit has been made, which unlike a pass may change what the program computes.
        self.is_edited = False
        self._lock = lock_freed_by_fork()
        self._changes: list[_Use] = []
        self._readers: list[_Use] = []

    def check_not_finalized(self, action: str) -> None:
        if self.is_finalized:
            raise FailedPreconditionError(
                f"{action} cannot change a finalized graph; call it before finalize(), or on copy()"
            )

    @contextmanager
    def reading(self, action: str, *, admits_own_change: bool = True) -> Iterator[None]:
        """For a run, or a query that calls the user's code. Any number of these may overlap."""
        use = _Use(action)
        admitted = use.thread if admits_own_change else None
        try:
            with self._lock:
                if self._changes and self._changes[-1].thread != admitted:
                    raise _busy(action, self._changes[-1].action)
                self._readers.append(use)
            yield
        finally:
            with self._lock:
                if use in self._readers:
                    self._readers.remove(use)

    @contextmanager
    def changing(
        self, action: str, *, is_edit: bool = False, admits_edits: bool = False
    ) -> Iterator[None]:
        """For a change, which is alone. One that `admits_edits` lets its own thread make edits."""
        use = _Use(action, admits_edits)
        try:
            with self._lock:
                for reader in reversed(self._readers):
                    # A fork leaves the other threads behind.
                    if reader.process == use.process or reader.thread == use.thread:
                        raise _busy(action, reader.action)
                if self._changes:
                    outer = self._changes[-1]
                    if not (is_edit and outer.admits_edits and outer.thread == use.thread):
                        raise _busy(action, outer.action)
                self._changes.append(use)
            yield
            self.is_edited |= is_edit
        finally:
            with self._lock:
                if use in self._changes:
                    self._changes.remove(use)


def _busy(action: str, other: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{action} cannot start while {other} is in flight on the graph")
