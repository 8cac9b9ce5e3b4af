"""A graph as lists of numbers, for queries that visit much of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from stagec.graph.access import GraphPart
from stagec.graph.core.store import NodeRecord, Store
from stagec.graph.errors import InvalidArgumentError, check_nodes
from stagec.graph.views import Edge, Node, record_of
from stagec.ir.caching import computed_once
from stagec.support.process import collector_paused

#: An edge: the source's number and port, then the destination's number and port.
Link: TypeAlias = tuple[int, int, int, int]


class Index:
    """Numbers the nodes in `nodes()` order, so every edge runs to a higher number.

    Each table is built on first use. Nobody may change one, or keep an index across an edit.
    """

    def __init__(self, store: Store) -> None:
        self.revision = store.journal.revision
        self.nodes = store.all_nodes()
        self._store = store

    @computed_once
    def numbers(self) -> dict[NodeRecord, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @computed_once
    def name_order(self) -> list[int]:
        """The numbers of the nodes, sorted by name."""
        names = [node.name for node in self.nodes]
        return sorted(range(len(names)), key=names.__getitem__)

    @computed_once
    def in_links(self) -> list[list[Link]]:
        """For each node, its edges in `in_edges()` order."""
        numbers = self.numbers
        with collector_paused():
            return [
                [
                    (numbers[value.node], value.port, number, port)
                    for port, value in enumerate(node.inputs)
                    if value is not None and value.node is not None
                ]
                for number, node in enumerate(self.nodes)
            ]

    @computed_once
    def out_links(self) -> list[list[Link]]:
        """For each node, its edges in `out_edges()` order."""
        with collector_paused():
            found: list[list[Link]] = [[] for _ in self.nodes]
            for number in self.name_order:
                for link in self.in_links[number]:
                    found[link[0]].append(link)
            for node, links in zip(self.nodes, found, strict=True):
                if len(node.outputs) > 1:
                    links.sort(key=lambda link: link[1])
        return found

    @computed_once
    def predecessors(self) -> list[list[int]]:
        """For each node, the sources of its `in_links`, once each."""
        with collector_paused():
            return [list({link[0]: None for link in links}) for links in self.in_links]

    @computed_once
    def successors(self) -> list[list[int]]:
        """For each node, the destinations of its `out_links`, once each."""
        with collector_paused():
            return [list({link[2]: None for link in links}) for links in self.out_links]

    @computed_once
    def buffer_order(self) -> list[tuple[int, int]]:
        """Pairs of nodes that use one buffer and must keep their order, with or without an edge."""
        pairs = []
        for buffer in (n.outputs[0] for n in self._store.inputs if n.outputs[0].is_buffer):
            last_write: list[int] = []
            reads: list[int] = []
            for node, _ in buffer.ordered_uses():
                number = self.numbers[node]
                if node.writes(buffer):
                    pairs += [(earlier, number) for earlier in reads or last_write]
                    last_write, reads = [number], []
                else:
                    pairs += [(earlier, number) for earlier in last_write]
                    reads.append(number)
        return pairs


def index_of(store: Store) -> Index:
    """The index of the graph as it is now. It is kept until the next change."""
    if store.cached_index is None or store.cached_index.revision != store.journal.revision:
        store.cached_index = Index(store)
    return store.cached_index


NodeTest: TypeAlias = Callable[[Node], object]
EdgeTest: TypeAlias = Callable[[Edge], object]

Arguments = ParamSpec("Arguments")
Part = TypeVar("Part", bound=GraphPart)
Answer = TypeVar("Answer")


def query(
    method: Callable[Concatenate[Part, Arguments], Answer],
) -> Callable[Concatenate[Part, Arguments], Answer]:
    """While a query runs, the graph refuses changes, those by the query's callables too."""
    action = f"{method.__name__}()"

    @functools.wraps(method)
    def guarded(self: Part, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        with self._program.guard.reading(action), collector_paused():
            return method(self, *args, **kwargs)

    return guarded


class QueryPart(GraphPart):
    """The base of the groups of queries. It turns views into the index's numbers, and back."""

    def _number(self, node: Node) -> int:
        return self._index.numbers[self._node_record(node)]

    def _numbers(self, nodes: Iterable[Node], role: str = "nodes") -> list[int]:
        check_nodes(nodes, role)
        numbers = self._index.numbers
        return [numbers[self._node_record(node)] for node in nodes]

    def _some_numbers(self, nodes: Iterable[Node]) -> list[int]:
        if not (numbers := self._numbers(nodes)):
            raise InvalidArgumentError("nodes is empty, and at least one Node is needed")
        return numbers

    def _views(self, numbers: Iterable[int]) -> list[Node]:
        records = self._index.nodes
        return [Node(records[number]) for number in numbers]

    def _holds(self, node: Node) -> bool:
        """Whether the node is of this graph. A stale view is refused."""
        return record_of(node).store is self._store


def edge_of(index: Index, link: Link) -> Edge:
    src, src_port, dst, dst_port = link
    return Edge(Node(index.nodes[src]), src_port, Node(index.nodes[dst]), dst_port)


def links_between(index: Index, src: int, dst: int) -> list[Link]:
    """The edges from one node to another, found from the end that has fewer."""
    links = min(index.out_links[src], index.in_links[dst], key=len)
    return [link for link in links if link[0] == src and link[2] == dst]


def closure(neighbors: Sequence[Sequence[int]], starts: Iterable[int]) -> set[int]:
    """`starts`, and all that steps to `neighbors` reach from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        for neighbor in neighbors[pending.pop()]:
            if neighbor not in found:
                found.add(neighbor)
                pending.append(neighbor)
    return found
