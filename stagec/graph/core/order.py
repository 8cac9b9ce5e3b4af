"""An execution order that edits keep valid without renumbering the whole graph."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, Self, TypeVar

from stagec.graph.core.transactions import Journal

#: The difference of two neighbors' ranks at first, which leaves room for insertions.
_GAP = 1 << 48

by_rank = attrgetter("rank")


class Ranked:
    """An entry of an `Order`. Ranks grow along it, so they tell at once which of two is first."""

    __slots__ = ("next", "previous", "rank")

    def __init__(self: Self) -> None:
        self.rank = -1  # An input keeps this, as it is in no order.
        self.previous: Self = self
        self.next: Self = self


Entry = TypeVar("Entry", bound=Ranked)


class Order(Generic[Entry]):
    """A circular, doubly linked list through the sentinel `end`."""

    def __init__(self, journal: Journal, end: Entry) -> None:
        self._journal, self._end = journal, end

    def __iter__(self) -> Iterator[Entry]:
        node = self._end.next
        while node is not self._end:
            yield node
            node = node.next

    def insert(self, node: Entry, before: Entry | None = None) -> None:
        """Places `node` right before another, or last."""
        change, following = self._journal.set, before or self._end
        previous = following.previous
        if before is not None and before.rank - previous.rank < 2:
            self._spread_after(previous)
        rank = previous.rank + _GAP if before is None else (previous.rank + before.rank) // 2
        change(node, "rank", rank)
        change(node, "previous", previous)
        change(node, "next", following)
        change(previous, "next", node)
        change(following, "previous", node)

    def remove(self, node: Entry) -> None:
        self._journal.set(node.previous, "next", node.next)
        self._journal.set(node.next, "previous", node.previous)

    def clear(self) -> None:
        self._journal.set(self._end, "next", self._end)
        self._journal.set(self._end, "previous", self._end)

    def _spread_after(self, start: Entry) -> None:
        """Spaces out the shortest run with room to spare, as Dietz and Sleator's list does."""
        run: list[Entry] = []
        node = start.next
        # A run of n nodes has room once its ranks span over 4 (n + 1)^2.
        while node is not self._end and node.rank - start.rank <= 4 * (len(run) + 1) ** 2:
            run.append(node)
            node = node.next
        step = _GAP if node is self._end else (node.rank - start.rank) // (len(run) + 1)
        for position, crowded in enumerate(run, 1):
            self._journal.set(crowded, "rank", start.rank + position * step)
