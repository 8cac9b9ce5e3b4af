"""Transactions on a program: a journal undoes one that fails, and a guard keeps them apart."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stagec.graph.errors import FailedPreconditionError
from stagec.support.process import lock_freed_by_fork

K = TypeVar("K")
V = TypeVar("V")


class Journal:
    """Makes every change to a program, and remembers how to undo those of open transactions.

    Undoing restores a dict's entries but not their order, so nothing may depend on that.
    """

    def __init__(self) -> None:
        #: Each change gives this a new value, and undoing the change brings the old one back.
        self.revision = 0
        self._revisions = itertools.count(1)
        self._undo: list[tuple[Callable[..., Any], Any, Any, Any]] | None = None

    def set(self, target: object, attribute: str, value: object) -> None:
        if self._undo is not None:
            self._undo.append((setattr, target, attribute, getattr(target, attribute)))
            self.revision = next(self._revisions)
        setattr(target, attribute, value)

    def put(self, mapping: dict[K, V], key: K, value: V) -> None:
        """Adds an entry under a key that `mapping` does not have."""
        if self._undo is not None:
            self._undo.append((dict.pop, mapping, key, None))
            self.revision = next(self._revisions)
        mapping[key] = value

    def splice(self, items: list[V], start: int, stop: int, *new: V) -> None:
        """`items[start:stop] = new`."""
        if self._undo is not None:
            self._undo.append(
                (list.__setitem__, items, slice(start, start + len(new)), items[start:stop])
            )
            self.revision = next(self._revisions)
        items[start:stop] = new

    def delete(self, mapping: dict[K, V], key: K) -> None:
        if self._undo is not None:
            self._undo.append((dict.__setitem__, mapping, key, mapping[key]))
            self.revision = next(self._revisions)
        del mapping[key]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undoes the changes of a block that raises. Transactions nest."""
        outer, revision = self._undo, self.revision
        undo = self._undo = [] if outer is None else outer
        start = len(undo)
        try:
            yield
        except BaseException:
            while len(undo) > start:
                restore, target, key, value = undo.pop()
                restore(target, key, value)
            self.revision = revision
            raise
        finally:
            self._undo = outer

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Records nothing in the block, which may fill a new store but must change no other."""
        undo, self._undo = self._undo, None
        try:
            yield
        finally:
            self._undo = undo


@dataclass(frozen=True, eq=False)
class _Operation:
    action: str
    admits_edits: bool = False
    thread: int = field(default_factory=threading.get_ident)
    process: int = field(default_factory=os.getpid)


class Guard:
    """Knows the runs, queries and changes in flight. It refuses what clashes, and never waits."""

    def __init__(self) -> None:
        self.is_finalized = False
        #: Whether an edit has been made, which unlike a pass may change what the program computes.
        self.is_edited = False
        self._lock = lock_freed_by_fork()
        self._changes: list[_Operation] = []
        self._readers: list[_Operation] = []

    def check_not_finalized(self, action: str) -> None:
        if self.is_finalized:
            raise FailedPreconditionError(
                f"{action} cannot change a finalized graph; call it before finalize(), or on copy()"
            )

    @contextmanager
    def reading(self, action: str, *, admits_own_change: bool = True) -> Iterator[None]:
        """Keeps changes out during a run or a query. Any number of these blocks may overlap."""
        use = _Operation(action)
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
        """Keeps all else out during a change. With `admits_edits`, its thread may still edit."""
        use = _Operation(action, admits_edits)
        try:
            with self._lock:
                for reader in self._readers:
                    # A forked process has none of the other threads, so their runs do not count.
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
