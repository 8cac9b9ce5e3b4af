"""The search behind the queries for paths, and the set of paths that it finds."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeAlias, TypeVar

from stagec.graph.queries.index import EdgeTest, Index, Link, NodeTest
from stagec.graph.views import Node

T = TypeVar("T")

#: A path so far: its cost, its number of edges, its last edge, and the path before that edge.
_Prefix: TypeAlias = "tuple[float, int, Link | None, _Prefix | None]"


class BreadthFirstSearch:
    """A breadth-first search from `start`, which asks about each node and each edge at most once.

    Its paths end at the node with the number `goal`, or at each node that `goal` accepts.
    """

    def __init__(
        self,
        index: Index,
        start: int,
        goal: int | NodeTest,
        cutoff: int | None,
        avoid: Container[int],
        edge_filter: EdgeTest | None,
    ) -> None:
        self.index, self.start = index, start
        self.cutoff = len(index.nodes) if cutoff is None else cutoff
        self.ends: list[int] = []
        #: For each node that the search went past, the edges that it may take from there.
        self.links: dict[int, list[Link]] = {}
        self._parents: dict[int, int] = {start: start}
        # Edges run to higher numbers, so nothing beyond the one goal can lead to it.
        last = goal if isinstance(goal, int) else len(index.nodes)
        queue = [] if start in avoid else [(start, 0)]
        for node, depth in queue:
            is_end = node == goal if isinstance(goal, int) else goal(Node(index.nodes[node]))
            if is_end:
                self.ends.append(node)
            elif depth < self.cutoff:
                links = self.links[node] = []
                for link in index.out_links[node]:
                    if (dst := link[2]) > last or dst in avoid:
                        continue
                    if edge_filter is None or edge_filter(index.edge(link)):
                        links.append(link)
                        if dst not in self._parents:
                            self._parents[dst] = node
                            queue.append((dst, depth + 1))

    def shortest(self) -> list[int]:
        """The nodes of a path with the fewest edges; none if no end was reached."""
        path = self.ends[:1]
        while path and path[-1] != self.start:
            path.append(self._parents[path[-1]])
        return path[::-1]


class PathSet:
    """The paths of a search, as the edges that lead to an end. Dead ends are left out.

    With `merge_parallel`, only the first of the edges between two nodes is kept.
    """

    def __init__(self, found: BreadthFirstSearch, *, merge_parallel: bool) -> None:
        self._index, self._start, self._cutoff = found.index, found.start, found.cutoff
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

    def views(self) -> dict[int, Node]:
        """The nodes that a path may hold. They are made now, so a later edit changes no path."""
        return dict(zip(self._fewest, self._index.views(self._fewest), strict=True))

    def count(self, most_wanted: int) -> int:
        """The number of paths; or, if that exceeds `most_wanted`, some number that does.

        The paths to a node are grouped by how many more edges `cutoff` leaves them.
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
                        key = left - 1 if left <= most[dst] else most[dst]  # More are of no use.
                        ahead[key] = ahead.get(key, 0) + count
        return sum(at_end[0] for at_end in counts.values())

    def cheapest(self, cost_of: Callable[[Link], float]) -> tuple[float, list[Link]] | None:
        """The cost and the edges of the cheapest path to the one end. Ties go to fewer edges."""
        if self._start not in self._fewest:
            return None
        fewest, most = self._fewest, self._most
        prefixes: dict[int, dict[int, _Prefix]] = {
            self._start: {self._cutoff: (0.0, 0, None, None)}
        }
        for node, links in reversed(self.links.items()):
            here = prefixes.pop(node, {})
            for link in links:
                dst, cost = link[2], cost_of(link)
                for left, prefix in here.items():
                    if fewest[dst] < left:
                        ahead = prefixes.setdefault(dst, {})
                        key = left - 1 if left <= most[dst] else most[dst]  # More are of no use.
                        longer = prefix[0] + cost, prefix[1] + 1, link, prefix
                        if key not in ahead or longer[:2] < ahead[key][:2]:
                            ahead[key] = longer
        (at_end,) = prefixes.values()
        (best,) = at_end.values()
        path = []
        _, _, last, rest = best
        while last is not None and rest is not None:
            path.append(last)
            _, _, last, rest = rest
        return best[0], path[::-1]

    def each(self, head: Sequence[T], item_of: Callable[[Link], T]) -> Iterator[list[T]]:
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
