"""The graph as networkx holds it, and the query that is left to networkx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagec.graph.opcodes import NodeKind
from stagec.graph.queries.base import QueryPart, query
from stagec.graph.views import Edge, Node
from stagec.support.forks import importing
from stagec.support.interrupts import uninterrupted

if TYPE_CHECKING:
    import networkx


class Interop(QueryPart):
    """The queries that import networkx."""

    @query
    def to_networkx(self) -> networkx.MultiDiGraph[Node]:
        """The nodes with their `op_code` and `kind`, and the edges keyed by their two ports."""
        with uninterrupted(), importing:
            import networkx

        index = self._index
        nodes = self._views(range(len(index.nodes)))
        graph: networkx.MultiDiGraph[Node] = networkx.MultiDiGraph()
        for node, record in zip(nodes, index.nodes, strict=True):
            kind = NodeKind.Input if record.op is None else NodeKind.Operator
            graph.add_node(node, op_code=record.code, kind=kind)
        for links in index.out_links:
            for src, src_port, dst, dst_port in links:
                graph.add_edge(nodes[src], nodes[dst], (src_port, dst_port))
        return graph

    @query
    def find_cycle(self) -> list[Edge]:
        """The edges of a cycle, in order. Traces have none, and edits refuse to make one."""
        if all(src < dst for links in self._index.in_links for src, _, dst, _ in links):
            return []
        with uninterrupted(), importing:
            import networkx

        try:
            cycle = networkx.find_cycle(self.to_networkx())
        except networkx.NetworkXNoCycle:
            return []
        return [Edge(src, src_port, dst, dst_port) for src, dst, (src_port, dst_port) in cycle]
