"""Paths between nodes: whether there are any, how many, which, and the shortest."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar, overload

from stagec.graph.arguments import as_bound, check_callable
from stagec.graph.core.index import Link
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.queries.base import EdgeTest, NodeTest, QueryPart, edge_of, query
from stagec.graph.queries.costs import EdgeCost, WeightedPath, cost_of, weighted_path
from stagec.graph.queries.routes import Exploration, Routes
from stagec.graph.views import Edge, Node

T = TypeVar("T")

#: The most paths that a search lists unless it is given a `limit`.
MAX_PATHS_WITHOUT_LIMIT = 100_000
_MAX_COUNT = 2**64 - 1


class Paths(QueryPart):
    """The searches for paths.

    A path has at most `cutoff` edges, no node of `avoid`, and no edge that `edge_filter` rejects.
    """

    @query
    def has_path(
        self,
        src: Node,
        dst: Node,
        *,
        cutoff: int | None = None,
        avoid: Iterable[Node] = (),
        edge_filter: EdgeTest | None = None,
    ) -> bool:
        """Whether a path runs from `src` to `dst`. A node reaches itself."""
        return bool(self._explore(src, self._number(dst), cutoff, avoid, edge_filter).ends)

    @query
    def count_paths(
        self,
        src: Node,
        dst: Node,
        *,
        cutoff: int | None = None,
        avoid: Iterable[Node] = (),
        edge_filter: EdgeTest | None = None,
    ) -> int:
        """How many paths `all_simple_paths` has. A count above 2**64 - 1 is refused."""
        found = self._explore(src, self._number(dst), cutoff, avoid, edge_filter)
        if (count := Routes(found, merge_parallel=True).count(_MAX_COUNT)) > _MAX_COUNT:
            raise InvalidArgumentError(
                f"more than 2**64 - 1 paths run from {src.name!r} to {dst.name!r}"
            )
        return count

    @query
    def find_paths_to(
        self,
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
        found = self._explore(start, target, cutoff, avoid, edge_filter)
        return self._node_paths(start, found, limit)

    @query
    def all_simple_paths(
        self,
        src: Node,
        dst: Node,
        *,
        cutoff: int | None = None,
        limit: int | None = None,
        avoid: Iterable[Node] = (),
        edge_filter: EdgeTest | None = None,
    ) -> Iterator[list[Node]]:
        """The paths from `src` to `dst`, as `find_paths_to` lists them. Parallel edges give one."""
        found = self._explore(src, self._number(dst), cutoff, avoid, edge_filter)
        return self._node_paths(src, found, limit)

    @query
    def all_simple_edge_paths(
        self,
        src: Node,
        dst: Node,
        *,
        cutoff: int | None = None,
        limit: int | None = None,
        avoid: Iterable[Node] = (),
        edge_filter: EdgeTest | None = None,
    ) -> Iterator[list[Edge]]:
        """Like `all_simple_paths`, but as edges, with a path for each parallel edge."""
        found = self._explore(src, self._number(dst), cutoff, avoid, edge_filter)
        routes = Routes(found, merge_parallel=False)
        nodes = self._nodes_on(routes)
        return _listed(routes, [], lambda e: Edge(nodes[e[0]], e[1], nodes[e[2]], e[3]), limit)

    @overload
    def shortest_path(
        self,
        /,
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
        self,
        /,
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
        self,
        /,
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
        index = self._index
        found = self._explore(src, self._number(dst), cutoff, avoid, edge_filter)
        if edge_cost is None:
            return self._views(found.shortest())
        routes = Routes(found, merge_parallel=False)
        best = routes.cheapest(lambda link: cost_of(edge_cost, edge_of(index, link), signed=False))
        if best is None:
            return WeightedPath([], [], math.inf)
        return weighted_path(index, found.start, best[1], best[0])

    def _explore(
        self,
        start: Node,
        goal: int | NodeTest,
        cutoff: int | None,
        avoid: Iterable[Node],
        edge_filter: EdgeTest | None,
    ) -> Exploration:
        check_callable(edge_filter, "edge_filter")
        index, first = self._index, self._number(start)
        bounds = as_bound(cutoff, "cutoff"), set(self._numbers(avoid, "avoid")), edge_filter
        if isinstance(goal, int):
            return Exploration(index, first, goal.__eq__, goal, *bounds)
        records = index.nodes
        return Exploration(index, first, lambda n: goal(Node(records[n])), len(records), *bounds)

    def _node_paths(
        self, start: Node, found: Exploration, limit: int | None
    ) -> Iterator[list[Node]]:
        nodes = self._nodes_on(routes := Routes(found, merge_parallel=True))
        return _listed(routes, [start], lambda link: nodes[link[2]], limit)

    def _nodes_on(self, routes: Routes) -> dict[int, Node]:
        """The views are made at the call, so a later edit changes no path."""
        return dict(zip(routes.nodes, self._views(routes.nodes), strict=True))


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
