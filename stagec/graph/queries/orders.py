"""Layers and topological orders."""

from __future__ import annotations

import enum
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING

from stagec.graph.access import record_of
from stagec.graph.errors import check_member, check_nodes, checked_int
from stagec.graph.queries.index import Index, index_of, query
from stagec.graph.views import Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_MASK = (1 << 64) - 1


class TopologicalOrder(enum.Enum):
    """Which node comes next, of those that are ready."""

    #: The earliest in `nodes()`, which makes it that order.
    Deterministic = "deterministic"
    #: The one with the least name.
    Lexicographic = "lexicographic"
    #: The one that has been ready for longest.
    BreadthFirst = "breadth_first"
    #: The one that became ready last, so a branch is followed as far as it goes.
    DepthFirst = "depth_first"


@query
def depths(graph: ModelGraph) -> dict[Node, int]:
    """For each node, the most edges on a path that ends there, in `nodes()` order."""
    index = index_of(graph)
    depths = _depths(index)
    return dict(zip(index.views(), depths, strict=True))


@query
def layers(graph: ModelGraph) -> list[list[Node]]:
    """The nodes of each depth, in `nodes()` order."""
    index = index_of(graph)
    depths = _depths(index)
    layers: list[list[Node]] = [[] for _ in range(max(depths, default=-1) + 1)]
    for record, depth in zip(index.nodes, depths, strict=True):
        layers[depth].append(Node(record))
    return layers


def topological_generations(graph: ModelGraph) -> list[list[Node]]:
    """`layers()`, as networkx calls them."""
    return graph.layers()


@query
def topological_order(
    graph: ModelGraph, order: TopologicalOrder = TopologicalOrder.Deterministic
) -> list[Node]:
    """Every node, after all that it reads. `order` breaks the ties."""
    check_member(order, TopologicalOrder, "order")
    index = index_of(graph)
    if order is TopologicalOrder.Deterministic:
        return index.views()
    if order is TopologicalOrder.Lexicographic:
        return index.views(_by_name(index))
    ready: deque[int] = deque()
    if order is TopologicalOrder.BreadthFirst:
        return index.views(_schedule(index, ready, ready.extend, ready.popleft))
    return index.views(_schedule(index, ready, lambda new: ready.extend(new[::-1]), ready.pop))


@query
def random_topological_order(graph: ModelGraph, seed: int) -> list[Node]:
    """An order that depends only on the graph and on `seed`, from 0 to 2**64 - 1."""
    draws = split_mix(checked_int(seed, "seed", 0, _MASK))
    ready: list[int] = []

    def take() -> int:
        chosen = next(draws) * len(ready) >> 64
        ready[chosen], ready[-1] = ready[-1], ready[chosen]
        return ready.pop()

    index = index_of(graph)
    return index.views(_schedule(index, ready, ready.extend, take))


@query
def is_topological_order(graph: ModelGraph, order: Iterable[Node]) -> bool:
    """Whether `order` has each node of this graph once, with every edge running forward."""
    check_nodes(order, "order")
    nodes = list(order)
    if not all([record_of(node).store is graph._store for node in nodes]):  # noqa: C419  A stale view must raise.
        return False
    seen = set()
    for record in (node._record for node in nodes):
        for value in record.inputs:
            if value is not None and value.node is not None and value.node not in seen:
                return False
        seen.add(record)
    return len(nodes) == len(seen) == len(graph._store.nodes)


def split_mix(state: int) -> Iterator[int]:
    """The 64-bit numbers of SplitMix64, which no platform or version of Python changes."""
    while True:
        state = state + 0x9E3779B97F4A7C15 & _MASK
        bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
        yield bits ^ bits >> 31


def _depths(index: Index) -> list[int]:
    depths = [0] * len(index.nodes)
    for links in index.in_links:
        for src, _, dst, _ in links:
            if depths[src] >= depths[dst]:
                depths[dst] = depths[src] + 1
    return depths


def _by_name(index: Index) -> list[int]:
    ready: list[tuple[str, int]] = []

    def put(new: list[int]) -> None:
        for number in new:
            heapq.heappush(ready, (index.nodes[number].name, number))

    return _schedule(index, ready, put, lambda: heapq.heappop(ready)[1])


def _schedule(
    index: Index, ready: Sized, put: Callable[[list[int]], None], take: Callable[[], int]
) -> list[int]:
    """Kahn's algorithm. `put` adds nodes to `ready`, and `take` removes the one to run next."""
    waiting = [len(links) for links in index.in_links]
    followers: list[list[int]] = [[] for _ in waiting]
    for links in index.in_links:
        for src, _, dst, _ in links:
            followers[src].append(dst)
    for earlier, later in index.buffer_order:
        followers[earlier].append(later)
        waiting[later] += 1
    put([number for number, count in enumerate(waiting) if not count])
    order = []
    while len(ready):
        order.append(number := take())
        freed = []
        for follower in followers[number]:
            waiting[follower] -= 1
            if not waiting[follower]:
                freed.append(follower)
        put(freed)
    return order
