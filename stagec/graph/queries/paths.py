"""Paths between nodes: whether there are any, how many, which, the shortest and the costliest.

A `_Search` finds what a start reaches. A `_PathSet` keeps the edges of that which lead to an end.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias, TypeVar, overload

from stagec.errors import InvalidTypeError
from stagec.graph.errors import InvalidArgumentError, check_callable, checked_int
from stagec.graph.queries.index import EdgeTest, Index, Link, NodeTest, index_of, query
from stagec.graph.views import Edge, Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


#: The most paths that a search lists unless it is given a `limit`.
MAX_PATHS_WITHOUT_LIMIT = 100_000
_MAX_COUNT = 2**64 - 1

T = TypeVar("T")
Item = TypeVar("Item", Node, Edge)
NodeCost: TypeAlias = Callable[[Node], float]
EdgeCost: TypeAlias = Callable[[Edge], float]
#: A path as a linked list: its cost, its number of edges, and its last edge with the path before.
_Chain: TypeAlias = "tuple[float, int, tuple[Link, _Chain] | None]"


@dataclass(frozen=True)
class WeightedPath:
    """A path with its cost. It is false if it has no nodes."""

    #: The nodes, from first to last.
    nodes: list[Node]
    #: Edge `i` runs from node `i` to node `i + 1`.
    edges: list[Edge]
    #: The sum of the costs along it.
    cost: float

    def __bool__(self) -> bool:
        return bool(self.nodes)


@query
def has_path(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    cutoff: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> bool:
    """Whether a path runs from `src` to `dst`. A node reaches itself.

    A path has at most `cutoff` edges, no node of `avoid`, and only edges that `edge_filter`
    accepts. The filter is asked about each edge at most once.
    """
    found = _Search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    return bool(found.ends)


@query
def count_paths(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    cutoff: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> int:
    """How many paths `all_simple_paths` would give, without listing them.

    A count above `2**64 - 1` raises `InvalidArgumentError`. A `cutoff` that excludes some paths can
    multiply the work by up to its own value.
    """
    found = _Search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    if (count := _PathSet(found, merge_parallel=True).count(_MAX_COUNT)) > _MAX_COUNT:
        raise InvalidArgumentError(
            f"more than 2**64 - 1 paths run from {src.name!r} to {dst.name!r}"
        )
    return count


@query
def find_paths_to(
    graph: ModelGraph,
    start: Node,
    target: NodeTest,
    *,
    cutoff: int | None = None,
    limit: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> Iterator[list[Node]]:
    """The paths from `start` that end at the first node that `target` accepts.

    `target` is asked about each node at most once. The rest is as for `all_simple_paths`.
    """
    check_callable(target, "target", optional=False)
    found = _Search(graph, start, target, cutoff, avoid, edge_filter)
    return _node_paths(start, found, limit)


@query
def all_simple_paths(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    cutoff: int | None = None,
    limit: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> Iterator[list[Node]]:
    """Each path from `src` to `dst` as a list of nodes, depth-first. Parallel edges give one path.

    The iterator shows the graph as it was at the call, and never enters a dead end. It stops after
    `limit` paths. Without a limit, more than `MAX_PATHS_WITHOUT_LIMIT` paths raise
    `InvalidArgumentError` at the call. The other options are those of `has_path`.
    """
    found = _Search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    return _node_paths(src, found, limit)


@query
def all_simple_edge_paths(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    cutoff: int | None = None,
    limit: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> Iterator[list[Edge]]:
    """Like `all_simple_paths`, but as edges, with a path for each parallel edge."""
    found = _Search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    paths = _PathSet(found, merge_parallel=False)
    nodes = paths.views()

    def edge(link: Link) -> Edge:
        source, source_port, reader, port = link
        return Edge(nodes[source], source_port, nodes[reader], port)

    return paths.listed([], edge, limit)


@overload
def shortest_path(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    edge_cost: None = None,
    cutoff: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> list[Node]: ...
@overload
def shortest_path(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    edge_cost: EdgeCost,
    cutoff: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> WeightedPath: ...
@query
def shortest_path(
    graph: ModelGraph,
    src: Node,
    dst: Node,
    *,
    edge_cost: EdgeCost | None = None,
    cutoff: int | None = None,
    avoid: Iterable[Node] = (),
    edge_filter: EdgeTest | None = None,
) -> list[Node] | WeightedPath:
    """The nodes of a path with the fewest edges, or none if no path runs from `src` to `dst`.

    With `edge_cost`, it gives the cheapest `WeightedPath` instead, and ties go to fewer edges.
    Costs are finite and at least 0. If no path runs, it has no nodes and an infinite cost. The
    other options are those of `has_path`.
    """
    check_callable(edge_cost, "edge_cost")
    index = index_of(graph)
    found = _Search(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    if edge_cost is None:
        return index.views(found.shortest())
    if not found.ends:
        return WeightedPath([], [], math.inf)
    paths = _PathSet(found, merge_parallel=False)
    best = paths.cheapest(lambda link: _cost_of(edge_cost, index.edge(link), signed=False))
    return _weighted_path(index, found.ends[0], best)


@query
def critical_path(
    graph: ModelGraph, node_cost: NodeCost | None = None, edge_cost: EdgeCost | None = None
) -> WeightedPath:
    """The path of greatest cost, between any nodes. Ties go to more edges, then to the first.

    Costs are finite, and of any sign. One that is not given is 0.
    """
    check_callable(node_cost, "node_cost")
    check_callable(edge_cost, "edge_cost")
    index = index_of(graph)
    if not (nodes := index.views()):
        return WeightedPath([], [], 0.0)
    costliest: list[_Chain] = []  # Of the paths that end at each node.
    for node, links in zip(nodes, index.in_links, strict=True):
        cost, length, last = 0.0, 0, None
        for link in links:
            src, src_port, _, dst_port = link
            so_far, steps, _ = before = costliest[src]
            if edge_cost is not None:
                so_far += _cost_of(edge_cost, Edge(nodes[src], src_port, node, dst_port))
            if (so_far, steps + 1) > (cost, length):
                cost, length, last = so_far, steps + 1, (link, before)
        if node_cost is not None:
            cost += _cost_of(node_cost, node)
        costliest.append((cost, length, last))
    end = max(range(len(nodes)), key=lambda number: costliest[number][:2])
    return _weighted_path(index, end, costliest[end])


def _node_paths(start: Node, found: _Search, limit: int | None) -> Iterator[list[Node]]:
    paths = _PathSet(found, merge_parallel=True)
    nodes = paths.views()
    return paths.listed([start], lambda link: nodes[link[2]], limit)


def _weighted_path(index: Index, end: int, chain: _Chain) -> WeightedPath:
    cost, _, last = chain
    nodes, edges = [Node(index.nodes[end])], []
    while last is not None:
        (src, src_port, _, dst_port), (_, _, last) = last
        nodes.append(Node(index.nodes[src]))
        edges.append(Edge(nodes[-1], src_port, nodes[-2], dst_port))
    return WeightedPath(nodes[::-1], edges[::-1], cost)


def _cost_of(function: Callable[[Item], float], item: Item, *, signed: bool = True) -> float:
    """What the user's function says that a node or an edge costs, if that is a usable number."""
    cost = function(item)
    try:
        is_finite = math.isfinite(cost)
    except TypeError:
        raise InvalidTypeError(f"the cost of {item!r} must be a number, not {cost!r:.80}") from None
    except OverflowError:
        raise InvalidArgumentError(f"the cost of {item!r} is too large for a float") from None
    if not is_finite or not (signed or cost >= 0):
        wanted = "finite" if signed else "finite and at least 0"
        raise InvalidArgumentError(f"the cost of {item!r} must be {wanted}, not {cost}")
    return float(cost)


class _Search:
    """A breadth-first search from `src`, which asks about each node and each edge at most once.

    Its paths end at the node with the number `goal`, or at each node that `goal` accepts.
    """

    def __init__(
        self,
        graph: ModelGraph,
        src: Node,
        goal: int | NodeTest,
        cutoff: int | None,
        avoid: Iterable[Node],
        edge_filter: EdgeTest | None,
    ) -> None:
        check_callable(edge_filter, "edge_filter")
        index = self.index = index_of(graph)
        start = self.start = index.number_of(src)
        avoided = set(index.numbers_of(avoid, "avoid"))
        self.cutoff = len(index.nodes) if cutoff is None else checked_int(cutoff, "cutoff")
        self.ends: list[int] = []
        #: For each node that the search went past, the edges that it may take from there.
        self.links: dict[int, list[Link]] = {}
        self._parents: dict[int, int] = {start: start}
        # Edges run to higher numbers, so nothing beyond the one goal can lead to it.
        last = goal if isinstance(goal, int) else len(index.nodes)
        queue = [] if start in avoided else [(start, 0)]
        for node, depth in queue:
            is_end = node == goal if isinstance(goal, int) else goal(Node(index.nodes[node]))
            if is_end:
                self.ends.append(node)
            elif depth < self.cutoff:
                links = self.links[node] = []
                for link in index.out_links[node]:
                    if (dst := link[2]) > last or dst in avoided:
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


class _PathSet:
    """The paths of a search, as the edges that lead to an end. Dead ends are left out.

    With `merge_parallel`, only the first of the edges between two nodes is kept.
    """

    def __init__(self, found: _Search, *, merge_parallel: bool) -> None:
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
        """The number of paths. Once that exceeds `most_wanted`, it stops and gives what it has.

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

    def cheapest(self, cost_of: Callable[[Link], float]) -> _Chain:
        """The cheapest path to the one end, which must be in reach. Ties go to fewer edges."""
        fewest, most = self._fewest, self._most
        chains: dict[int, dict[int, _Chain]] = {self._start: {self._cutoff: (0.0, 0, None)}}
        for node, links in reversed(self.links.items()):
            here = chains.pop(node, {})
            for link in links:
                dst, cost = link[2], cost_of(link)
                for left, chain in here.items():
                    if fewest[dst] < left:
                        ahead = chains.setdefault(dst, {})
                        key = left - 1 if left <= most[dst] else most[dst]  # More are of no use.
                        longer = chain[0] + cost, chain[1] + 1, (link, chain)
                        if key not in ahead or longer[:2] < ahead[key][:2]:
                            ahead[key] = longer
        (at_end,) = chains.values()
        (best,) = at_end.values()
        return best

    def listed(
        self, head: Sequence[T], item_of: Callable[[Link], T], limit: int | None
    ) -> Iterator[list[T]]:
        """Up to `limit` paths, depth-first, each as `head` and an item for each edge."""
        if limit is not None:
            return islice(self._each(head, item_of), min(checked_int(limit, "limit"), sys.maxsize))
        if self.count(MAX_PATHS_WITHOUT_LIMIT) > MAX_PATHS_WITHOUT_LIMIT:
            raise InvalidArgumentError(
                f"there are more than MAX_PATHS_WITHOUT_LIMIT ({MAX_PATHS_WITHOUT_LIMIT}) paths; "
                "pass a limit, or count them with count_paths()"
            )
        return self._each(head, item_of)

    def _each(self, head: Sequence[T], item_of: Callable[[Link], T]) -> Iterator[list[T]]:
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
