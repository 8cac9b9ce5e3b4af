"""Undoes changes, at the cost of what changed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Journal:
    """Makes every change to a program, and remembers how to undo those of open transactions.

    Undoing restores a dict's entries but not their order, so nothing may depend on that.
    """

    def __init__(self) -> None:
        #: Equal at two times only if the program is the same at both.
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

    def append(self, items: list[V], item: V) -> None:
        self.splice(items, len(items), len(items), item)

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
        """For work that builds new records, and leaves the program as it is."""
        undo, self._undo = self._undo, None
        try:
            yield
        finally:
            self._undo = undo
