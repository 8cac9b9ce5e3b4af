"""Finds the occurrences of a pattern, by backtracking along its edges."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from stagec.graph.core.index import Index, Link
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.queries.base import links_between
from stagec.graph.queries.pattern import Pattern, PatternEdge
from stagec.graph.views import Node

_EXCHANGED: dict[int | None, int] = {0: 1, 1: 0}


class _Step(NamedTuple):
    """Places the pattern's `node` on a reader of `neighbor`, or on one of its producers."""

    node: int
    neighbor: int
    is_reader: bool
    #: For each node that gains an edge by this step, its edges from the nodes placed so far.
    checks: list[list[PatternEdge]]


def occurrences(index: Index, pattern: Pattern) -> list[dict[int, int]]:
    """For each occurrence, the number of the graph's node at each position that is present.

    Occurrences with more optional nodes are taken first, and then those that start earlier.
    """
    optional = [position for position, node in enumerate(pattern._nodes) if node.optional]
    first = next((p for p, node in enumerate(pattern._nodes) if not node.optional), None)
    if first is None:
        raise InvalidArgumentError("a pattern needs at least one node that is not optional")
    plans = [
        _plan(pattern, first, absent)
        for count in range(len(optional) + 1)
        for absent in combinations(reversed(optional), count)
    ]
    if plans[0] is None or plans[-1] is None:
        raise InvalidArgumentError(
            "the edges of a pattern must join all of its nodes, also without the optional ones"
        )
    matcher = _Matcher(index, pattern)
    starts = [number for number in range(len(index.nodes)) if matcher.fits(first, number)]
    found = [
        placed
        for steps in plans
        if steps is not None
        for start in starts
        if (placed := matcher.take(first, start, steps))
    ]
    return sorted(found, key=lambda placed: placed[first])


def _edges_without(pattern: Pattern, absent: Collection[int]) -> list[PatternEdge]:
    """The pattern's edges, where each absent node hands on what its first edge brings."""
    edges = pattern._edges
    for node in absent:
        feed = next((edge for edge in edges if edge.dst == node and edge.src != node), None)
        edges = [
            edge._replace(src=feed.src, src_port=feed.src_port)
            if feed is not None and edge.src == node
            else edge
            for edge in edges
            if edge.dst != node and (feed is not None or edge.src != node)
        ]
    return edges


def _plan(pattern: Pattern, first: int, absent: Collection[int]) -> list[_Step] | None:
    """The steps that place the other present nodes; None if no edges lead to one of them."""
    touching: list[list[PatternEdge]] = [[] for _ in pattern._nodes]
    for edge in _edges_without(pattern, absent):
        touching[edge.src].append(edge)
        touching[edge.dst].append(edge)
    steps, placed, queue = [], {first}, [first]
    for neighbor in queue:
        for edge in touching[neighbor]:
            node = edge.dst if edge.src == neighbor else edge.src
            if node not in placed:
                placed.add(node)
                queue.append(node)
                readers = {e.dst for e in touching[node] if e.src in placed and e.dst in placed}
                checks = [
                    [e for e in touching[reader] if e.dst == reader and e.src in placed]
                    for reader in readers
                ]
                if edge.src_port is None and edge.dst_port is None and [edge] in checks:
                    checks.remove([edge])  # Every candidate has this one.
                steps.append(_Step(node, neighbor, node == edge.dst, checks))
    return steps if len(placed) + len(absent) == len(pattern._nodes) else None


class _Matcher:
    """Hands out each node of a graph to at most one occurrence."""

    def __init__(self, index: Index, pattern: Pattern) -> None:
        self._index, self._wanted = index, list(pattern._nodes)
        self._taken: set[int] = set()
        self._verdicts: dict[tuple[int, int], bool] = {}
        self._neighbors: dict[tuple[int, int, bool], list[int]] = {}

    def fits(self, position: int, number: int) -> bool:
        wanted, record = self._wanted[position], self._index.nodes[number]
        if wanted.codes is not None and record.code not in wanted.codes:
            return False
        if wanted.predicate is None:
            return True
        if (position, number) not in self._verdicts:
            self._verdicts[position, number] = bool(wanted.predicate(Node(record)))
        return self._verdicts[position, number]

    def take(self, first: int, start: int, steps: Sequence[_Step]) -> dict[int, int] | None:
        """The first occurrence among the free nodes that has the position `first` at `start`."""
        taken = self._taken
        if start in taken:
            return None
        taken.add(start)
        placed = {first: start}
        choices: list[Iterator[int]] = []
        while (depth := len(placed) - 1) < len(steps):
            step = steps[depth]
            if depth == len(choices):
                choices.append(iter(self._candidates(step, placed[step.neighbor])))
            for number in choices[depth]:
                if number not in taken:
                    placed[step.node] = number
                    if all(self._has_edges(edges, placed) for edges in step.checks):
                        taken.add(number)
                        break
                    del placed[step.node]
            else:
                choices.pop()
                taken.remove(placed.popitem()[1])
                if not placed:
                    return None
        return placed

    def _candidates(self, step: _Step, neighbor: int) -> list[int]:
        """They are kept, as a node with many neighbors is asked once from each of them."""
        key = step.node, neighbor, step.is_reader
        if key not in self._neighbors:
            index = self._index
            around = index.successors if step.is_reader else index.predecessors
            self._neighbors[key] = [n for n in around[neighbor] if self.fits(step.node, n)]
        return self._neighbors[key]

    def _has_edges(self, edges: Sequence[PatternEdge], placed: dict[int, int]) -> bool:
        """Whether each of these edges, which enter one node, has a read of its own in the graph."""
        reader = edges[0].dst
        reads = [links_between(self._index, placed[edge.src], placed[reader]) for edge in edges]
        if _can_assign(edges, reads):
            return True
        if not self._wanted[reader].commutative:
            return False
        exchanged = [e._replace(dst_port=_EXCHANGED.get(e.dst_port, e.dst_port)) for e in edges]
        return _can_assign(exchanged, reads)


def _can_assign(edges: Sequence[PatternEdge], reads: Sequence[Sequence[Link]]) -> bool:
    """Edges that name more of their ports choose first, so none takes what another needs."""
    used: set[Link] = set()
    pairs = zip(edges, reads, strict=True)
    for edge, links in sorted(pairs, key=lambda p: (p[0].dst_port is None, p[0].src_port is None)):
        for link in links:
            has_ports = edge.src_port in (None, link[1]) and edge.dst_port in (None, link[3])
            if has_ports and link not in used:
                used.add(link)
                break
        else:
            return False
    return True
