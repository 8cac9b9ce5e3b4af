"""Sets of nodes that reachability defines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from stagec.graph.opcodes import NodeKind
from stagec.graph.queries.index import closure, index_of, query
from stagec.graph.views import Edge, Node
from stagec.support.process import importing, uninterrupted

if TYPE_CHECKING:
    import networkx

    from stagec.graph.model import ModelGraph


@query
def producer_cone(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that `nodes` read, directly or not, in `nodes()` order."""
    index = index_of(graph)
    return index.views(sorted(_cone(index.predecessors, index.numbers_of(nodes))))


@query
def consumer_cone(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that read `nodes`, directly or not, in `nodes()` order."""
    index = index_of(graph)
    return index.views(sorted(_cone(index.successors, index.numbers_of(nodes))))


@query
def between(graph: ModelGraph, src: Node, dst: Node) -> list[Node]:
    """The nodes of all paths from `src` to `dst`, with both ends, in `nodes()` order."""
    index = index_of(graph)
    found, last = {index.number_of(src)}, index.number_of(dst)
    predecessors = index.predecessors
    above = closure(predecessors, [last])
    for number in sorted(above):
        if not found.isdisjoint(predecessors[number]):
            found.add(number)
    return index.views(sorted(found & above))


@query
def is_convex(graph: ModelGraph, nodes: Iterable[Node]) -> bool:
    """Whether no path leaves `nodes` and comes back."""
    index = index_of(graph)
    inside, predecessors = set(index.numbers_of(nodes)), index.predecessors
    left: set[int] = set()
    for number in range(min(inside, default=0), max(inside, default=-1) + 1):
        follows_exit = not left.isdisjoint(predecessors[number])
        if number in inside:
            if follows_exit:
                return False
        elif follows_exit or not inside.isdisjoint(predecessors[number]):
            left.add(number)
    return True


@query
def lowest_common_ancestors(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The last nodes that reach all of `nodes`, in `nodes()` order. A node reaches itself."""
    index = index_of(graph)
    given = sorted(set(index.some_numbers_of(nodes)), reverse=True)
    bits = {number: bit for bit, number in enumerate(given)}
    everything, predecessors = (1 << len(given)) - 1, index.predecessors
    reached: dict[int, int] = {}
    not_lowest: set[int] = set()
    lowest = []
    for number in range(given[0], -1, -1):
        mask = reached.pop(number, 0) | (1 << bits[number] if number in bits else 0)
        if number in not_lowest or mask == everything:
            not_lowest.update(predecessors[number])
            if number not in not_lowest:
                lowest.append(number)
        elif mask:
            for other in predecessors[number]:
                reached[other] = reached[other] | mask if other in reached else mask
    return index.views(reversed(lowest))


@query
def weakly_connected_components(graph: ModelGraph) -> list[list[Node]]:
    """The groups that edges join, whichever way they run. All is in name order."""
    index = index_of(graph)
    neighbors = [list(producers) for producers in index.predecessors]
    for number, producers in enumerate(index.predecessors):
        for producer in producers:
            neighbors[producer].append(number)
    groups: list[list[Node]] = []
    group_of: dict[int, list[Node]] = {}
    for number in index.name_order:
        if number not in group_of:
            groups.append([])
            group_of |= dict.fromkeys(closure(neighbors, [number]), groups[-1])
        group_of[number].append(Node(index.nodes[number]))
    return groups


def _cone(neighbors: Sequence[Sequence[int]], numbers: Iterable[int]) -> set[int]:
    return closure(neighbors, [other for number in set(numbers) for other in neighbors[number]])


@query
def to_networkx(graph: ModelGraph) -> networkx.MultiDiGraph[Node]:
    """The nodes with their `op_code` and `kind`, and the edges keyed by their two ports."""
    with uninterrupted(), importing:
        import networkx

    index = index_of(graph)
    nodes = index.views()
    exported: networkx.MultiDiGraph[Node] = networkx.MultiDiGraph()
    for node, record in zip(nodes, index.nodes, strict=True):
        kind = NodeKind.Input if record.op is None else NodeKind.Operator
        exported.add_node(node, op_code=record.code, kind=kind)
    for links in index.out_links:
        for src, src_port, dst, dst_port in links:
            exported.add_edge(nodes[src], nodes[dst], (src_port, dst_port))
    return exported


@query
def find_cycle(graph: ModelGraph) -> list[Edge]:
    """The edges of a cycle, in order. Traces have none, and edits refuse to make one."""
    index = index_of(graph)
    if all(src < dst for links in index.in_links for src, _, dst, _ in links):
        return []
    with uninterrupted(), importing:
        import networkx

    try:
        cycle = networkx.find_cycle(graph.to_networkx())
    except networkx.NetworkXNoCycle:
        return []
    return [Edge(src, src_port, dst, dst_port) for src, dst, (src_port, dst_port) in cycle]
