"""A small graph to look for in a large one, and the places where it is found."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, overload

from stagec.errors import InvalidTypeError
from stagec.graph.arguments import as_bound, check_callable, checked_int
from stagec.graph.errors import InvalidArgumentError, NotFoundError
from stagec.graph.opcodes import OpCode
from stagec.graph.queries.base import NodeTest
from stagec.graph.views import Node

#: Each subset of the optional nodes is a search of its own.
MAX_OPTIONAL_NODES = 10

Codes: TypeAlias = OpCode | Iterable[OpCode] | None


class PatternNode(NamedTuple):
    codes: frozenset[OpCode] | None
    predicate: NodeTest | None
    optional: bool
    commutative: bool


class PatternEdge(NamedTuple):
    src: int
    src_port: int | None
    dst: int
    dst_port: int | None


class Pattern:
    """Nodes and edges for `find_pattern`. An occurrence may have more edges than these."""

    def __init__(self) -> None:
        self._nodes: list[PatternNode] = []
        self._edges: list[PatternEdge] = []
        self._names: dict[str, int] = {}

    @staticmethod
    def chain(*steps: Codes | NodeTest, optional: Iterable[int] = ()) -> Pattern:
        """Nodes of which each reads the one before. `optional` has positions among `steps`."""
        if not isinstance(optional, Iterable):
            raise InvalidTypeError(f"optional must list positions, not {optional!r:.80}")
        positions = {checked_int(position, "a position") for position in optional}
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
        """Adds a node that has one of these codes and passes `predicate`, and gives its position.

        Where an `optional` node is absent, its readers read the source of its first edge.
        A `commutative` node may have its input ports 0 and 1 exchanged.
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
            if not isinstance(name, str):
                raise InvalidTypeError(f"a name is a str, not {name!r:.80}")
            if name in self._names:
                raise InvalidArgumentError(f"another node of the pattern is named {name!r}")
            self._names[name] = len(self._nodes)
        self._nodes.append(PatternNode(codes, predicate, bool(optional), bool(commutative)))
        return len(self._nodes) - 1

    def add_edge(
        self,
        src: int | str,
        dst: int | str,
        src_port: int | None = None,
        dst_port: int | None = None,
    ) -> None:
        """Requires that `dst` read `src`, each a position or a name. A port of None is any port."""
        ports = as_bound(src_port, "src_port"), as_bound(dst_port, "dst_port")
        edge = PatternEdge(self._position(src), ports[0], self._position(dst), ports[1])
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
    """An occurrence: a node for each of the pattern's, or None for an absent optional one."""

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
