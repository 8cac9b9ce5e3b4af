"""Paths with costs, and the costliest path of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from stagec.errors import InvalidTypeError
from stagec.graph.arguments import check_callable
from stagec.graph.core.index import Index, Link
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.queries.base import QueryPart, query
from stagec.graph.views import Edge, Node

T = TypeVar("T", Node, Edge)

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


class CriticalPath(QueryPart):
    """The query for the costliest path."""

    @query
    def critical_path(
        self, node_cost: NodeCost | None = None, edge_cost: EdgeCost | None = None
    ) -> WeightedPath:
        """The path of greatest cost, between any nodes. Ties go to more edges, then to the first.

        A cost may be negative, and is 0 if it is not given.
        """
        check_callable(node_cost, "node_cost")
        check_callable(edge_cost, "edge_cost")
        index = self._index
        if not (nodes := self._views(range(len(index.nodes)))):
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


def cost_of(function: Callable[[T], float], item: T, *, signed: bool = True) -> float:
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
