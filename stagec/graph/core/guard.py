"""Keeps runs, edits and whole-graph operations from overlapping."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stagec.graph.errors import FailedPreconditionError


class _Change(NamedTuple):
    action: str
    thread: int
    admits_edits: bool


class Guard:
    """Knows what is in flight on a program. It never waits: what cannot start now is refused."""

    def __init__(self) -> None:
        self.is_finalized = False
        self._lock = threading.Lock()
        self._changes: list[_Change] = []
        self._readers: list[str] = []

    def check_not_finalized(self, action: str) -> None:
        if self.is_finalized:
            raise FailedPreconditionError(
                f"{action} cannot change a finalized graph; call it before finalize(), or on copy()"
            )

    @contextmanager
    def reading(self, action: str, *, admits_own_change: bool = True) -> Iterator[None]:
        """For a run, or a query that calls the user's code. Any number of these may overlap."""
        admitted = threading.get_ident() if admits_own_change else None
        with self._lock:
            if self._changes and self._changes[-1].thread != admitted:
                raise _busy(action, self._changes[-1].action)
            self._readers.append(action)
        try:
            yield
        finally:
            with self._lock:
                self._readers.remove(action)

    @contextmanager
    def changing(
        self, action: str, *, is_edit: bool = False, admits_edits: bool = False
    ) -> Iterator[None]:
        """For a change, which is alone. One that `admits_edits` lets its own thread make edits."""
        thread = threading.get_ident()
        with self._lock:
            if self._readers:
                raise _busy(action, self._readers[-1])
            if self._changes:
                outer = self._changes[-1]
                if not (is_edit and outer.admits_edits and outer.thread == thread):
                    raise _busy(action, outer.action)
            self._changes.append(_Change(action, thread, admits_edits))
        try:
            yield
        finally:
            with self._lock:
                self._changes.pop()


def _busy(action: str, other: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{action} cannot start while {other} is in flight on the graph")
