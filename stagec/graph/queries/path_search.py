"""The part of a graph that the paths of one search can use, and those paths."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from stagec.graph.queries.index import EdgeTest, Index, Link

T = TypeVar("T")

#: A way to a node: its cost, its number of edges, its last edge, and the way before that edge.
_Way: TypeAlias = "tuple[float, int, Link | None, _Way | None]"


class Exploration:
    """A breadth-first search from `start`, which asks about each node and each edge at most once.

    It goes past no node that `is_end` accepts, and to no node with a number above `last`.
    """

    def __init__(
        self,
        index: Index,
        start: int,
        is_end: Callable[[int], object],
        last: int,
        cutoff: int | None,
        avoid: Container[int],
        edge_filter: EdgeTest | None,
    ) -> None:
        self.start = start
        self.cutoff = len(index.nodes) if cutoff is None else cutoff
        self.ends: list[int] = []
        #: For each node that the search went past, the edges that it may take from there.
        self.links: dict[int, list[Link]] = {}
        self._sources: dict[int, int] = {start: start}
        queue, out_links = [] if start in avoid else [(start, 0)], index.out_links
        for node, depth in queue:
            if is_end(node):
                self.ends.append(node)
            elif depth < self.cutoff:
                links = self.links[node] = []
                for link in out_links[node]:
                    if (dst := link[2]) > last or dst in avoid:
                        continue
                    if edge_filter is None or edge_filter(index.edge(link)):
                        links.append(link)
                        if dst not in self._sources:
                            self._sources[dst] = node
                            queue.append((dst, depth + 1))

    def shortest(self) -> list[int]:
        """The nodes of a path with the fewest edges; none if no end was reached."""
        path = self.ends[:1]
        while path and path[-1] != self.start:
            path.append(self._sources[path[-1]])
        return path[::-1]


class Routes:
    """The edges of an exploration that lead to an end, so that no search enters a dead end.

    With `merge_parallel`, only the first of the edges between two nodes is kept.
    """

    def __init__(self, found: Exploration, *, merge_parallel: bool) -> None:
        self._start, self._cutoff = found.start, found.cutoff
        #: The edges from each node that is no end, last node first.
        self.links: dict[int, list[Link]] = {}
        #: The fewest and the most edges from each node to an end.
        fewest = self._fewest = dict.fromkeys(found.ends, 0)
        most = self._most = dict(fewest)
        for node in sorted(found.links, reverse=True):
            kept, seen = [], set()
            low, high = self._cutoff, 0
            for link in found.links[node]:
                if (dst := link[2]) in fewest and not (merge_parallel and dst in seen):
                    kept.append(link)
                    seen.add(dst)
                    low = fewest[dst] if fewest[dst] < low else low
                    high = most[dst] if most[dst] > high else high
            if low < self._cutoff:
                self.links[node], fewest[node], most[node] = kept, low + 1, high + 1

    @property
    def nodes(self) -> Iterable[int]:
        """The nodes that a path may hold."""
        return self._fewest.keys()

    def count(self, most_wanted: int) -> int:
        """The number of paths; or, if that exceeds `most_wanted`, some number that does.

        The ways to a node are grouped by the edges that they have left, as far as that matters.
        """
        if self._start not in self.links:
            return int(self._start in self._fewest)
        fewest, most = self._fewest, self._most
        counts = {self._start: {self._cutoff: 1}}
        for node, links in reversed(self.links.items()):
            for left, count in counts.pop(node, {}).items():
                if count > most_wanted:
                    return count
                for _, _, dst, _ in links:
                    if fewest[dst] < left:
                        ahead = counts.setdefault(dst, {})
                        key = left - 1 if left <= most[dst] else most[dst]
                        ahead[key] = ahead.get(key, 0) + count
        return sum(at_end[0] for at_end in counts.values())

    def cheapest(self, cost_of: Callable[[Link], float]) -> tuple[float, list[Link]] | None:
        """The cost and the edges of the cheapest path to the one end. Ties go to fewer edges."""
        if self._start not in self._fewest:
            return None
        fewest, most = self._fewest, self._most
        ways: dict[int, dict[int, _Way]] = {self._start: {self._cutoff: (0.0, 0, None, None)}}
        for node, links in reversed(self.links.items()):
            here = ways.pop(node, {})
            for link in links:
                dst, cost = link[2], cost_of(link)
                for left, way in here.items():
                    if fewest[dst] < left:
                        ahead = ways.setdefault(dst, {})
                        key = left - 1 if left <= most[dst] else most[dst]
                        longer = way[0] + cost, way[1] + 1, link, way
                        if key not in ahead or longer[:2] < ahead[key][:2]:
                            ahead[key] = longer
        ((best,),) = (at_end.values() for at_end in ways.values())
        path = []
        _, _, last, rest = best
        while last is not None and rest is not None:
            path.append(last)
            _, _, last, rest = rest
        return best[0], path[::-1]

    def paths(self, head: Sequence[T], item_of: Callable[[Link], T]) -> Iterator[list[T]]:
        """Each path, depth-first, as `head` and an item for each edge."""
        links, fewest, path = self.links, self._fewest, list(head)
        if self._start not in links:
            yield from [path] if self._start in fewest else []
            return
        pending = [(link, 1) for link in reversed(links[self._start])]
        while pending:
            link, length = pending.pop()
            if length + fewest[node := link[2]] <= self._cutoff:
                path[len(head) + length - 1 :] = [item_of(link)]
                if node not in links:
                    yield path.copy()
                for onward in reversed(links.get(node, ())):
                    pending.append((onward, length + 1))
