"""What all queries share: their guard, and numbered nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from stagec.graph.arguments import check_nodes
from stagec.graph.core.index import Index, Link
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.part import GraphPart
from stagec.graph.views import Edge, Node, record_of
from stagec.support.process import collector_paused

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
