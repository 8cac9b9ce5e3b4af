"""Paths between nodes: whether there are any, how many, which, the shortest and the costliest."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TYPE_CHECKING, TypeAlias, TypeVar, overload

from stagec.errors import InvalidTypeError
from stagec.graph.errors import InvalidArgumentError, as_bound, check_callable
from stagec.graph.queries.index import (
    EdgeTest,
    Index,
    Link,
    NodeTest,
    index_of,
    query,
)
from stagec.graph.queries.path_search import BreadthFirstSearch, PathSet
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
    return bool(
        _search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter).ends
    )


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
    found = _search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    if (count := PathSet(found, merge_parallel=True).count(_MAX_COUNT)) > _MAX_COUNT:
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
    found = _search(graph, start, target, cutoff, avoid, edge_filter)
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
    found = _search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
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
    found = _search(graph, src, index_of(graph).number_of(dst), cutoff, avoid, edge_filter)
    paths = PathSet(found, merge_parallel=False)
    nodes = paths.views()

    def edge(link: Link) -> Edge:
        source, source_port, reader, port = link
        return Edge(nodes[source], source_port, nodes[reader], port)

    return _listed(paths, [], edge, limit)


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
    found = _search(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    if edge_cost is None:
        return index.views(found.shortest())
    paths = PathSet(found, merge_parallel=False)
    best = paths.cheapest(lambda link: _cost_of(edge_cost, index.edge(link), signed=False))
    if best is None:
        return WeightedPath([], [], math.inf)
    cost, links = best
    return _weighted_path(index, found.start, links, cost)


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
    # For each node: the cost and length of the best path that ends there, and its last edge.
    scores: list[tuple[float, int]] = []
    arrivals: list[Link | None] = []
    for node, links in zip(nodes, index.in_links, strict=True):
        best, arrival = (0.0, 0), None
        for link in links:
            src, src_port, _, dst_port = link
            cost, length = scores[src]
            if edge_cost is not None:
                cost += _cost_of(edge_cost, Edge(nodes[src], src_port, node, dst_port))
            if (cost, length + 1) > best:
                best, arrival = (cost, length + 1), link
        if node_cost is not None:
            best = best[0] + _cost_of(node_cost, node), best[1]
        scores.append(best)
        arrivals.append(arrival)
    first = scores.index(top := max(scores))
    path = []
    while (arrival := arrivals[first]) is not None:
        path.append(arrival)
        first = arrival[0]
    return _weighted_path(index, first, path[::-1], top[0])


def _search(
    graph: ModelGraph,
    start: Node,
    goal: int | NodeTest,
    cutoff: int | None,
    avoid: Iterable[Node],
    edge_filter: EdgeTest | None,
) -> BreadthFirstSearch:
    check_callable(edge_filter, "edge_filter")
    index = index_of(graph)
    first, avoided = index.number_of(start), set(index.numbers_of(avoid, "avoid"))
    return BreadthFirstSearch(index, first, goal, as_bound(cutoff, "cutoff"), avoided, edge_filter)


def _node_paths(start: Node, found: BreadthFirstSearch, limit: int | None) -> Iterator[list[Node]]:
    paths = PathSet(found, merge_parallel=True)
    nodes = paths.views()
    return _listed(paths, [start], lambda link: nodes[link[2]], limit)


def _listed(
    paths: PathSet, head: Sequence[T], item_of: Callable[[Link], T], limit: int | None
) -> Iterator[list[T]]:
    if (limit := as_bound(limit, "limit")) is not None:
        return islice(paths.each(head, item_of), min(limit, sys.maxsize))
    if paths.count(MAX_PATHS_WITHOUT_LIMIT) > MAX_PATHS_WITHOUT_LIMIT:
        raise InvalidArgumentError(
            f"there are more than MAX_PATHS_WITHOUT_LIMIT ({MAX_PATHS_WITHOUT_LIMIT}) paths; "
            "pass a limit, or count them with count_paths()"
        )
    return paths.each(head, item_of)


def _weighted_path(index: Index, first: int, links: Sequence[Link], cost: float) -> WeightedPath:
    nodes = index.views([first, *[dst for _, _, dst, _ in links]])
    steps = zip(pairwise(nodes), links, strict=True)
    edges = [Edge(src, src_port, dst, dst_port) for (src, dst), (_, src_port, _, dst_port) in steps]
    return WeightedPath(nodes, edges, cost)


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
