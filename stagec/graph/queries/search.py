"""Finding nodes by operator, predicate, name or pattern.

A pattern is matched by backtracking along its edges, once for each subset of its optional nodes.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, overload

from stagec.errors import InvalidTypeError
from stagec.graph.errors import (
    InvalidArgumentError,
    NotFoundError,
    as_bound,
    as_list,
    check_callable,
    check_type,
    checked_int,
)
from stagec.graph.opcodes import OpCode
from stagec.graph.queries.index import Index, NodeTest, index_of, query
from stagec.graph.views import Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


#: Each subset of the optional nodes is a search of its own.
MAX_OPTIONAL_NODES = 10

#: Splits an expression far enough to tell backreferences and lookaround from escaped text.
_TOKEN = re.compile(
    r"""
      \\[0-7]{3}
    | (?P<refused> \\[1-9] | \(\? (?: <?[=!] | P= | \( ) )
    | \\.
    | \[ \^? \]? (?: \\. | [^\]\\] )* \]
    """,
    re.VERBOSE | re.DOTALL,
)
#: The input ports that a commutative node may exchange.
_EXCHANGED: dict[int | None, int] = {0: 1, 1: 0}

Codes: TypeAlias = OpCode | Iterable[OpCode] | None


class _PatternNode(NamedTuple):
    codes: frozenset[OpCode] | None
    predicate: NodeTest | None
    optional: bool
    commutative: bool


class _PatternEdge(NamedTuple):
    src: int
    src_port: int | None
    dst: int
    dst_port: int | None


class Pattern:
    """A small graph for `ModelGraph.find_pattern` to look for.

    Its edges must join all of its nodes, also without the optional ones. Matched nodes may have
    other edges too, so test `out_degree()` in a predicate if that matters.
    """

    def __init__(self) -> None:
        self._nodes: list[_PatternNode] = []
        self._edges: list[_PatternEdge] = []
        self._names: dict[str, int] = {}

    @staticmethod
    def chain(*steps: Codes | NodeTest, optional: Iterable[int] = ()) -> Pattern:
        """A pattern in which each step reads the one before.

        A step is an op code, several codes, a predicate, or None for any node. `optional` has the
        positions of the steps that may be absent.
        """
        positions = {checked_int(p, "a position") for p in as_list(optional, "optional", "ints")}
        if positions and max(positions) >= len(steps):
            raise InvalidArgumentError(f"a chain of {len(steps)} has no step {max(positions)}")
        pattern = Pattern()
        for position, step in enumerate(steps):
            pattern.add_node(step, optional=position in positions)
            if position:
                pattern.add_edge(position - 1, position)
        return pattern

    def add_node(
        self,
        op_code: Codes | NodeTest = None,
        predicate: NodeTest | None = None,
        *,
        optional: bool = False,
        commutative: bool = False,
        name: str | None = None,
    ) -> int:
        """Adds a node, and gives its position. `name` is another way to refer to it.

        It matches a node that passes `predicate` and has `op_code`, which is one code, several, or
        None for any. A `commutative` node may have its input ports 0 and 1 exchanged.

        An `optional` node may be absent. It is then None in the match, and its readers read the
        source of its first edge. A pattern has at most 10 of these.
        """
        if callable(op_code):
            if predicate is not None:
                raise InvalidTypeError("a pattern node takes one predicate, but two are given")
            op_code, predicate = None, op_code
        check_callable(predicate, "predicate")
        codes = _as_codes(op_code)
        if optional and sum(node.optional for node in self._nodes) == MAX_OPTIONAL_NODES:
            raise InvalidArgumentError(f"a pattern has at most {MAX_OPTIONAL_NODES} optional nodes")
        if name is not None:
            check_type(name, str, "a name")
            if name in self._names:
                raise InvalidArgumentError(f"another node of the pattern is named {name!r}")
            self._names[name] = len(self._nodes)
        self._nodes.append(_PatternNode(codes, predicate, bool(optional), bool(commutative)))
        return len(self._nodes) - 1

    def add_edge(
        self,
        src: int | str,
        dst: int | str,
        src_port: int | None = None,
        dst_port: int | None = None,
    ) -> None:
        """Requires that `dst` read `src`, each a position or a name. A port of None is any port.

        Two edges of the pattern need two edges of the graph.
        """
        ports = as_bound(src_port, "src_port"), as_bound(dst_port, "dst_port")
        edge = _PatternEdge(self._position(src), ports[0], self._position(dst), ports[1])
        if edge.src == edge.dst:
            raise InvalidArgumentError(f"the pattern node {src!r} cannot read itself")
        self._edges.append(edge)

    def _position(self, node: int | str) -> int:
        position = (
            self._names.get(node) if isinstance(node, str) else checked_int(node, "a position")
        )
        if position is None or position >= len(self._nodes):
            raise InvalidArgumentError(f"the pattern has no node {node!r}")
        return position

    def __repr__(self) -> str:
        return f"<Pattern: {len(self._nodes)} nodes, {len(self._edges)} edges>"


@dataclass(frozen=True)
class Match(Sequence[Node | None]):
    """An occurrence of a pattern: a sequence that a pattern node's position or name indexes."""

    #: The node for each of the pattern's, or None for an optional one that is absent.
    nodes: list[Node | None]
    _names: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    @overload
    def __getitem__(self, key: int | str) -> Node | None: ...
    @overload
    def __getitem__(self, key: slice) -> list[Node | None]: ...
    def __getitem__(self, key: int | str | slice) -> Node | list[Node | None] | None:
        if not isinstance(key, str):
            return self.nodes[key]
        if key not in self._names:
            raise NotFoundError(f"the pattern has no node named {key!r}")
        return self.nodes[self._names[key]]

    def __iter__(self) -> Iterator[Node | None]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __hash__(self) -> int:
        return hash(tuple(self.nodes))


def _as_codes(given: Codes) -> frozenset[OpCode] | None:
    if given is None:
        return None
    codes = list(given) if isinstance(given, Iterable) else [given]
    if not codes or not all(isinstance(code, OpCode) for code in codes):
        raise InvalidTypeError(f"op_code must be one OpCode or several, not {given!r:.80}")
    return frozenset(codes)


class NameMatch(enum.Enum):
    """How much of a name a regular expression must match."""

    #: All of the name.
    Whole = "whole"
    #: Any part of it.
    Anywhere = "anywhere"


@query
def find_nodes(
    graph: ModelGraph, op_code: OpCode | NodeTest | None = None, predicate: NodeTest | None = None
) -> list[Node]:
    """The nodes that run an operator, that a predicate accepts, or both; in name order."""
    if callable(op_code) and predicate is None:
        op_code, predicate = None, op_code
    if not isinstance(op_code, OpCode) and (op_code is not None or predicate is None):
        raise InvalidTypeError(f"an OpCode or a predicate is needed, not {op_code!r:.80}")
    check_callable(predicate, "predicate")
    index = index_of(graph)
    records = index.nodes
    nodes = index.views(n for n in index.name_order if op_code in (None, records[n].code))
    return nodes if predicate is None else [node for node in nodes if predicate(node)]


@query
def find_nodes_by_name(
    graph: ModelGraph, pattern: str, match: NameMatch = NameMatch.Whole
) -> list[Node]:
    """The nodes whose names a regular expression matches, in name order.

    The syntax is that of `re`, without backreferences and lookaround.
    """
    check_type(match, NameMatch, "match")
    expression = _compile(pattern)
    matches = expression.fullmatch if match is NameMatch.Whole else expression.search
    records = graph._store.nodes
    return [Node(records[name]) for name in sorted(filter(matches, records))]


def _compile(pattern: str) -> re.Pattern[str]:
    check_type(pattern, str, "pattern")
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the pattern {pattern!r:.80} is malformed: {error}") from None
    for token in _TOKEN.finditer(pattern):
        if token["refused"]:
            raise InvalidArgumentError(
                f"the pattern {pattern!r:.80} has a backreference or a lookaround at position "
                f"{token.start()}, and neither is supported"
            )
    return expression


@query
def find_pattern(graph: ModelGraph, pattern: Pattern) -> list[Match]:
    """The occurrences of `pattern`, in the `nodes()` order of its first required node.

    They share no node. Where two overlap, one with more optional nodes wins, and then the earlier.
    """
    check_type(pattern, Pattern, "pattern")
    positions, names = range(len(pattern._nodes)), dict(pattern._names)
    optional = [position for position in positions if pattern._nodes[position].optional]
    first = next((position for position in positions if position not in optional), None)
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
    index = index_of(graph)
    matcher = _Matcher(index, pattern)
    starts = [number for number in range(len(index.nodes)) if matcher.fits(first, number)]
    found = [
        placed
        for steps in plans
        if steps is not None
        for start in starts
        if (placed := matcher.take(first, start, steps))
    ]
    return [
        Match([Node(index.nodes[placed[p]]) if p in placed else None for p in positions], names)
        for placed in sorted(found, key=lambda placed: placed[first])
    ]


class _Step(NamedTuple):
    """Places the pattern's `node` on a reader of `neighbor`, or on one of its producers."""

    node: int
    neighbor: int
    is_reader: bool
    #: For each node that gains an edge by this step, its edges from the nodes placed so far.
    checks: list[list[_PatternEdge]]


def _edges_without(pattern: Pattern, absent: Collection[int]) -> list[_PatternEdge]:
    """The pattern's edges, where readers of an absent node read the source of its first edge."""
    edges = pattern._edges
    for node in absent:
        feed = next((edge for edge in edges if edge.dst == node and edge.src != node), None)
        kept = []
        for edge in edges:
            if node not in (edge.src, edge.dst):
                kept.append(edge)
            elif edge.dst != node and feed is not None:
                kept.append(edge._replace(src=feed.src, src_port=feed.src_port))
        edges = kept
    return edges


def _plan(pattern: Pattern, first: int, absent: Collection[int]) -> list[_Step] | None:
    """The steps that place the other present nodes; None if no edges lead to one of them."""
    touching: list[list[_PatternEdge]] = [[] for _ in pattern._nodes]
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
                    checks.remove([edge])  # Each candidate is a neighbor, so it has this edge.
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
        """Takes the first occurrence among the free nodes that has position `first` at `start`.

        It gives the number of the graph's node for each position that is present.
        """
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
        """The neighbors that fit. They are cached, as each of a node's many neighbors may ask."""
        key = step.node, neighbor, step.is_reader
        if key not in self._neighbors:
            index = self._index
            around = index.successors if step.is_reader else index.predecessors
            self._neighbors[key] = [n for n in around[neighbor] if self.fits(step.node, n)]
        return self._neighbors[key]

    def _has_edges(self, edges: Sequence[_PatternEdge], placed: dict[int, int]) -> bool:
        """Whether the graph has these edges, which all enter one node."""
        if self._can_assign(edges, placed):
            return True
        if not self._wanted[edges[0].dst].commutative:
            return False
        exchanged = [e._replace(dst_port=_EXCHANGED.get(e.dst_port, e.dst_port)) for e in edges]
        return self._can_assign(exchanged, placed)

    def _can_assign(self, edges: Sequence[_PatternEdge], placed: dict[int, int]) -> bool:
        """Whether each of `edges` can have an edge of the graph to itself."""
        index, used = self._index, set()
        # Edges that name more of their ports choose first, so none takes what another needs.
        for edge in sorted(edges, key=lambda e: (e.dst_port is None, e.src_port is None)):
            ends = placed[edge.src], placed[edge.dst]
            for link in min(index.out_links[ends[0]], index.in_links[ends[1]], key=len):
                src, src_port, dst, dst_port = link
                has_ports = edge.src_port in (None, src_port) and edge.dst_port in (None, dst_port)
                if (src, dst) == ends and has_ports and link not in used:
                    used.add(link)
                    break
            else:
                return False
        return True
