"""What reachability tells: cones, convexity, common ancestors, components and cycles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from stagec.graph.queries.index import Index, closure, index_of, query
from stagec.graph.views import Edge, Node
from stagec.support.process import importing, uninterrupted

if TYPE_CHECKING:
    import networkx

    from stagec.graph.model import ModelGraph


@query
def producer_cone(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that `nodes` read, directly or not, in `nodes()` order."""
    index = index_of(graph)
    return _cone(index, nodes, index.predecessors)


@query
def consumer_cone(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that read `nodes`, directly or not, in `nodes()` order."""
    index = index_of(graph)
    return _cone(index, nodes, index.successors)


def _cone(index: Index, nodes: Iterable[Node], neighbors: Sequence[Sequence[int]]) -> list[Node]:
    nearest = [other for number in set(index.numbers_of(nodes)) for other in neighbors[number]]
    return index.views(sorted(closure(neighbors, nearest)))


@query
def between(graph: ModelGraph, src: Node, dst: Node) -> list[Node]:
    """The nodes of all paths from `src` to `dst`, with both ends, in `nodes()` order."""
    index = index_of(graph)
    after = closure(index.successors, [index.number_of(src)])
    before = closure(index.predecessors, [index.number_of(dst)])
    return index.views(sorted(after & before))


@query
def is_convex(graph: ModelGraph, nodes: Iterable[Node]) -> bool:
    """Whether no path leaves `nodes` and comes back."""
    index = index_of(graph)
    inside, predecessors = set(index.numbers_of(nodes)), index.predecessors
    outside: set[int] = set()  # What a path reaches after it has left `nodes`.
    for number in range(min(inside, default=0), max(inside, default=-1) + 1):
        is_after_outside = not outside.isdisjoint(predecessors[number])
        if number in inside:
            if is_after_outside:
                return False
        elif is_after_outside or not inside.isdisjoint(predecessors[number]):
            outside.add(number)
    return True


@query
def lowest_common_ancestors(graph: ModelGraph, nodes: Iterable[Node]) -> list[Node]:
    """The last nodes that reach all of `nodes`, in `nodes()` order. A node reaches itself."""
    index = index_of(graph)
    given = sorted(set(index.some_numbers_of(nodes)), reverse=True)
    # The given nodes that a node reaches are the bits of a mask, which it passes to its producers.
    bits = {number: bit for bit, number in enumerate(given)}
    everything = (1 << len(given)) - 1
    masks: dict[int, int] = {}
    above_lowest: set[int] = set()
    lowest = []
    for number in range(given[0], -1, -1):
        mask, producers = masks.pop(number, 0), index.predecessors[number]
        if number in bits:
            mask |= 1 << bits[number]
        if number in above_lowest:
            above_lowest.update(producers)
        elif mask == everything:
            above_lowest.update(producers)
            lowest.append(number)
        elif mask:
            for producer in producers:
                masks[producer] = masks[producer] | mask if producer in masks else mask
    return index.views(reversed(lowest))


@query
def weakly_connected_components(graph: ModelGraph) -> list[list[Node]]:
    """The groups of nodes that edges join, whichever way they run. Everything is in name order."""
    with uninterrupted(), importing:
        import networkx

    index = index_of(graph)
    undirected = networkx.from_dict_of_lists(dict(enumerate(index.predecessors)))
    components = map(index.views, networkx.connected_components(undirected))
    groups = [sorted(nodes, key=lambda node: node.name) for nodes in components]
    return sorted(groups, key=lambda group: group[0].name)


@query
def to_networkx(graph: ModelGraph) -> networkx.MultiDiGraph[Node]:
    """The graph as a `networkx.MultiDiGraph` of `Node` objects.

    Each has the attributes `op_code` and `kind`, and an edge has the key `(src_port, dst_port)`.
    """
    with uninterrupted(), importing:
        import networkx

    index = index_of(graph)
    nodes = index.views()
    exported: networkx.MultiDiGraph[Node] = networkx.MultiDiGraph()
    for node in nodes:
        exported.add_node(node, op_code=node.op_code, kind=node.kind)
    for links in index.out_links:
        for src, src_port, dst, dst_port in links:
            exported.add_edge(nodes[src], nodes[dst], (src_port, dst_port))
    return exported


@query
def find_cycle(graph: ModelGraph) -> list[Edge]:
    """The edges of a cycle, in order. A sound graph has none, since edits refuse to make one."""
    index = index_of(graph)
    if all(src < dst for links in index.in_links for src, _, dst, _ in links):
        return []
    with uninterrupted(), importing:
        import networkx

    try:
        cycle = networkx.find_cycle(to_networkx(graph))
    except networkx.NetworkXNoCycle:
        return []
    return [Edge(src, src_port, dst, dst_port) for src, dst, (src_port, dst_port) in cycle]
