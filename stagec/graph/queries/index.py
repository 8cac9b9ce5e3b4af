"""What the queries share: the graph as lists of numbers, and the guard against changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from stagec.graph.access import node_in
from stagec.graph.core.store import NodeRecord, Store
from stagec.graph.errors import InvalidArgumentError, as_list
from stagec.graph.views import Edge, Node
from stagec.ir.caching import computed_once
from stagec.support.process import collector_paused

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


#: An edge: the source's number and port, then the destination's number and port.
Link: TypeAlias = tuple[int, int, int, int]
NodeTest: TypeAlias = Callable[[Node], object]
EdgeTest: TypeAlias = Callable[[Edge], object]

Query = TypeVar("Query", bound=Callable[..., Any])


class Index:
    """Numbers the nodes in `nodes()` order, so every edge runs to a higher number.

    Each table is built on first use. Nobody may change one, or keep an index across an edit.
    """

    def __init__(self, store: Store) -> None:
        self.revision = store.journal.revision
        self.nodes = store.all_nodes()
        self.store = store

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
    def hidden_order(self) -> list[tuple[int, int]]:
        """The pairs of `Store.hidden_order`, as numbers."""
        return [(self.numbers[a], self.numbers[b]) for a, b in self.store.hidden_order()]

    def number_of(self, node: Node) -> int:
        return self.numbers[node_in(self.store, node)]

    def numbers_of(self, nodes: Iterable[Node], role: str = "nodes") -> list[int]:
        return [self.number_of(node) for node in as_list(nodes, role, "Nodes")]

    def some_numbers_of(self, nodes: Iterable[Node]) -> list[int]:
        if not (numbers := self.numbers_of(nodes)):
            raise InvalidArgumentError("nodes is empty, and at least one Node is needed")
        return numbers

    def views(self, numbers: Iterable[int] | None = None) -> list[Node]:
        """The nodes with these numbers, or all nodes."""
        records = self.nodes if numbers is None else map(self.nodes.__getitem__, numbers)
        return [Node(record) for record in records]

    def edge(self, link: Link) -> Edge:
        src, src_port, dst, dst_port = link
        return Edge(Node(self.nodes[src]), src_port, Node(self.nodes[dst]), dst_port)


def index_of(graph: ModelGraph) -> Index:
    """The index of the graph as it is now. It is kept until the next change."""
    store = graph._store
    if graph._index is None or graph._index.revision != store.journal.revision:
        graph._index = Index(store)
    return graph._index


def query(function: Query) -> Query:
    """Makes the graph refuse changes while `function` runs, even those by the user's callables."""
    action = f"{function.__name__}()"

    @functools.wraps(function)
    def guarded(graph: ModelGraph, /, *args: Any, **kwargs: Any) -> Any:
        with graph._program.guard.reading(action), collector_paused():
            return function(graph, *args, **kwargs)

    return cast(Query, guarded)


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
