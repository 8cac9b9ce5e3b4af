"""Paths between nodes: whether there are any, how many, which, and the shortest."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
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
from stagec.graph.queries.path_search import Exploration, Routes
from stagec.graph.views import Edge, Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


Item = TypeVar("Item", Node, Edge)

NodeCost: TypeAlias = Callable[[Node], float]
EdgeCost: TypeAlias = Callable[[Edge], float]


@dataclass(frozen=True)
class WeightedPath:
    """A path, whose edge `i` runs from node `i` to node `i + 1`. Without nodes, it is false."""

    nodes: list[Node]
    edges: list[Edge]
    cost: float

    def __bool__(self) -> bool:
        return bool(self.nodes)


@query
def critical_path(
    graph: ModelGraph, node_cost: NodeCost | None = None, edge_cost: EdgeCost | None = None
) -> WeightedPath:
    """The path of greatest cost, between any nodes. Ties go to more edges, then to the first.

    A cost may be negative, and is 0 if it is not given.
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
            cost, length = scores[link[0]]
            if edge_cost is not None:
                cost += cost_of(edge_cost, Edge(nodes[link[0]], link[1], node, link[3]))
            if (cost, length + 1) > best:
                best, arrival = (cost, length + 1), link
        if node_cost is not None:
            best = best[0] + cost_of(node_cost, node), best[1]
        scores.append(best)
        arrivals.append(arrival)
    first = scores.index(top := max(scores))
    path = []
    while (arrival := arrivals[first]) is not None:
        path.append(arrival)
        first = arrival[0]
    return weighted_path(index, first, path[::-1], top[0])


def weighted_path(index: Index, first: int, links: Sequence[Link], cost: float) -> WeightedPath:
    records = index.nodes
    nodes = [Node(records[first]), *[Node(records[link[2]]) for link in links]]
    edges = [Edge(nodes[i], link[1], nodes[i + 1], link[3]) for i, link in enumerate(links)]
    return WeightedPath(nodes, edges, cost)


def cost_of(function: Callable[[Item], float], item: Item, *, signed: bool = True) -> float:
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


T = TypeVar("T")

#: The most paths that a search lists unless it is given a `limit`.
MAX_PATHS_WITHOUT_LIMIT = 100_000
_MAX_COUNT = 2**64 - 1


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
    """Whether a path runs from `src` to `dst`. A node reaches itself."""
    index = index_of(graph)
    return bool(_explore(graph, src, index.number_of(dst), cutoff, avoid, edge_filter).ends)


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
    """How many paths `all_simple_paths` has. A count above 2**64 - 1 is refused."""
    index = index_of(graph)
    found = _explore(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    if (count := Routes(found, merge_parallel=True).count(_MAX_COUNT)) > _MAX_COUNT:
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
    """The paths from `start` that end at the first node that `target` accepts, depth-first.

    Without a `limit`, more than `MAX_PATHS_WITHOUT_LIMIT` paths are refused at the call.
    """
    check_callable(target, "target", optional=False)
    found = _explore(graph, start, target, cutoff, avoid, edge_filter)
    return _node_paths(graph, start, found, limit)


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
    """The paths from `src` to `dst`, as `find_paths_to` lists them. Parallel edges give one."""
    index = index_of(graph)
    found = _explore(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    return _node_paths(graph, src, found, limit)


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
    index = index_of(graph)
    found = _explore(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    routes = Routes(found, merge_parallel=False)
    nodes = _nodes_on(graph, routes)
    return _listed(routes, [], lambda e: Edge(nodes[e[0]], e[1], nodes[e[2]], e[3]), limit)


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
    """The nodes of a path with the fewest edges; or, with `edge_cost`, the cheapest path.

    If no path runs, there are no nodes, and the cost is infinite.
    """
    check_callable(edge_cost, "edge_cost")
    index = index_of(graph)
    found = _explore(graph, src, index.number_of(dst), cutoff, avoid, edge_filter)
    if edge_cost is None:
        return index.views(found.shortest())
    routes = Routes(found, merge_parallel=False)
    best = routes.cheapest(lambda link: cost_of(edge_cost, index.edge(link), signed=False))
    if best is None:
        return WeightedPath([], [], math.inf)
    return weighted_path(index, found.start, best[1], best[0])


def _explore(
    graph: ModelGraph,
    start: Node,
    goal: int | NodeTest,
    cutoff: int | None,
    avoid: Iterable[Node],
    edge_filter: EdgeTest | None,
) -> Exploration:
    check_callable(edge_filter, "edge_filter")
    index = index_of(graph)
    index, first = index, index.number_of(start)
    bounds = as_bound(cutoff, "cutoff"), set(index.numbers_of(avoid, "avoid")), edge_filter
    if isinstance(goal, int):
        return Exploration(index, first, goal.__eq__, goal, *bounds)
    records = index.nodes
    return Exploration(index, first, lambda n: goal(Node(records[n])), len(records), *bounds)


def _node_paths(
    graph: ModelGraph, start: Node, found: Exploration, limit: int | None
) -> Iterator[list[Node]]:
    nodes = _nodes_on(graph, routes := Routes(found, merge_parallel=True))
    return _listed(routes, [start], lambda link: nodes[link[2]], limit)


def _nodes_on(graph: ModelGraph, routes: Routes) -> dict[int, Node]:
    """The views are made at the call, so a later edit changes no path."""
    index = index_of(graph)
    return dict(zip(routes.nodes, index.views(routes.nodes), strict=True))


def _listed(
    routes: Routes, head: Sequence[T], item_of: Callable[[Link], T], limit: int | None
) -> Iterator[list[T]]:
    if (limit := as_bound(limit, "limit")) is not None:
        return islice(routes.paths(head, item_of), min(limit, sys.maxsize))
    if routes.count(MAX_PATHS_WITHOUT_LIMIT) > MAX_PATHS_WITHOUT_LIMIT:
        raise InvalidArgumentError(
            f"there are more than MAX_PATHS_WITHOUT_LIMIT ({MAX_PATHS_WITHOUT_LIMIT}) paths; "
            "pass a limit, or count them with count_paths()"
        )
    return routes.paths(head, item_of)
