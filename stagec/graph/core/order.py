"""An execution order that edits keep valid without renumbering the whole graph."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

from stagec.graph.core.journal import Journal
from stagec.graph.core.records import NodeRecord

_GAP = 1 << 48

by_rank = attrgetter("rank")


class Order:
    """A ring of operators through `end`, whose ranks tell at once which of two comes first."""

    def __init__(self, journal: Journal, end: NodeRecord) -> None:
        self._journal, self._end = journal, end

    def __iter__(self) -> Iterator[NodeRecord]:
        node = self._end.next
        while node is not self._end:
            yield node
            node = node.next

    def insert(self, node: NodeRecord, before: NodeRecord | None = None) -> None:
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

    def remove(self, node: NodeRecord) -> None:
        self._journal.set(node.previous, "next", node.next)
        self._journal.set(node.next, "previous", node.previous)

    def clear(self) -> None:
        self._journal.set(self._end, "next", self._end)
        self._journal.set(self._end, "previous", self._end)

    def hoist(self, node: NodeRecord, before: NodeRecord) -> None:
        """Moves `node` ahead of `before`, with all that it needs. It must not need `before`."""
        for late in sorted(needed_from(node, before.rank), key=by_rank):
            self.remove(late)
            self.insert(late, before)

    def _spread_after(self, start: NodeRecord) -> None:
        """Spaces out the shortest run with room to spare, as Dietz and Sleator's list does."""
        run: list[NodeRecord] = []
        node = start.next
        while node is not self._end and node.rank - start.rank <= 4 * (len(run) + 1) ** 2:
            run.append(node)
            node = node.next
        step = _GAP if node is self._end else (node.rank - start.rank) // (len(run) + 1)
        for position, crowded in enumerate(run, 1):
            self._journal.set(crowded, "rank", start.rank + position * step)


def needed_from(node: NodeRecord, rank: int) -> set[NodeRecord]:
    """Those of `node` and the nodes that must run before it whose rank is at least `rank`."""
    found: set[NodeRecord] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if node.rank >= rank and node not in found:
            found.add(node)
            pending += _prerequisites(node)
    return found


def _prerequisites(node: NodeRecord) -> Iterator[NodeRecord]:
    """The producers of `node`, and the earlier accesses of its buffers that it may not pass."""
    for _, value in node.reads():
        if value.is_buffer:
            writes = node.writes(value)
            for other, _ in value.uses:
                if other.rank < node.rank and (writes or other.writes(value)):
                    yield other
        elif value.node is not None:
            yield value.node
