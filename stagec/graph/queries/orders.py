"""Layers and topological orders."""

from __future__ import annotations

import enum
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING

from stagec.graph.access import record_of
from stagec.graph.errors import as_list, check_type, checked_int
from stagec.graph.queries.index import Index, index_of, query
from stagec.graph.views import Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_MASK = (1 << 64) - 1


class TopologicalOrder(enum.Enum):
    """Which node comes next in `ModelGraph.topological_order`, of those that are ready."""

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
    return dict(zip(index.views(), _depths(index), strict=True))


@query
def layers(graph: ModelGraph) -> list[list[Node]]:
    """The nodes of each depth, in `nodes()` order. Only edges count, not a buffer's uses."""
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
    """Every node, after all that it reads. Each buffer's reads and writes also keep their order.

    `order` says which of the nodes that are ready comes next.
    """
    check_type(order, TopologicalOrder, "order")
    index = index_of(graph)
    if order is TopologicalOrder.Deterministic:
        return index.views()
    if order is TopologicalOrder.Lexicographic:
        return _by_name(index)
    ready: deque[int] = deque()
    if order is TopologicalOrder.BreadthFirst:
        return _sorted(index, ready.extend, ready.popleft)
    return _sorted(index, lambda new: ready.extend(reversed(new)), ready.pop)


@query
def random_topological_order(graph: ModelGraph, seed: int) -> list[Node]:
    """A `topological_order` that depends only on the graph and on `seed`, from 0 to `2**64 - 1`.

    It is drawn with SplitMix64, so it is the same on every platform. Every order can occur, though
    not equally often.
    """
    draws = split_mix(checked_int(seed, "seed", 0, _MASK))
    ready: list[int] = []

    def take() -> int:
        chosen = (next(draws) * len(ready)) >> 64  # Scales 64 random bits to a position.
        ready[chosen], ready[-1] = ready[-1], ready[chosen]
        return ready.pop()

    return _sorted(index_of(graph), ready.extend, take)


@query
def is_topological_order(graph: ModelGraph, order: Iterable[Node]) -> bool:
    """Whether `order` has each node of this graph once, with every edge running forward."""
    store, records = graph._store, [record_of(node) for node in as_list(order, "order", "Nodes")]
    seen = set()
    for record in records:
        if record.store is not store or any(src not in seen for src, _, _ in record.edges_in()):
            return False
        seen.add(record)
    return len(records) == len(seen) == len(store.nodes)


def split_mix(state: int) -> Iterator[int]:
    """The 64-bit numbers of SplitMix64, which no platform or version of Python changes."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) & _MASK
        bits = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
        yield bits ^ (bits >> 31)


def _depths(index: Index) -> list[int]:
    depths = [0] * len(index.nodes)
    for links in index.in_links:
        for src, _, dst, _ in links:
            if depths[src] >= depths[dst]:
                depths[dst] = depths[src] + 1
    return depths


def _by_name(index: Index) -> list[Node]:
    ready: list[tuple[str, int]] = []

    def put(new: Sequence[int]) -> None:
        for number in new:
            heapq.heappush(ready, (index.nodes[number].name, number))

    return _sorted(index, put, lambda: heapq.heappop(ready)[1])


def _sorted(
    index: Index, put: Callable[[Sequence[int]], None], take: Callable[[], int]
) -> list[Node]:
    """A topological order. `put` is given the nodes that become ready, and `take` picks one."""
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(index.nodes)), ()))
    for number, links in enumerate(index.in_links):
        sorter.add(number, *[src for src, _, _, _ in links])
    for earlier, later in index.hidden_order:
        sorter.add(later, earlier)
    sorter.prepare()
    order = []
    while sorter.is_active():
        put(sorter.get_ready())
        order.append(take())
        sorter.done(order[-1])
    return index.views(order)
