"""A graph as lists of numbers, for queries that visit much of it."""

from __future__ import annotations

from typing import TypeAlias

from stagec.graph.core.store import NodeRecord, Store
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
