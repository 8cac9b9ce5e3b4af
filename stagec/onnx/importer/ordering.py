"""The order in which the nodes of a graph can run, which need not be that of the file."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.protos import node_name, text_of


def sorted_nodes(nodes: Sequence[Any]) -> list[tuple[int, Any]]:
    """The nodes with their positions, each after those that it reads, and else in their order."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise InvalidModelError(f"two nodes give the value {text_of(name)!r}")
            producers[name] = position
    sources = [{producers[name] for name in _reads(node) if name in producers} for node in nodes]
    if all(source < position for position, own in enumerate(sources) for source in own):
        return list(enumerate(nodes))
    sorter = graphlib.TopologicalSorter(dict(enumerate(sources)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name = node_name(nodes[min(error.args[1])])
        raise InvalidModelError(f"the graph has a cycle through {name!r}") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return [(position, nodes[position]) for position in order]


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node needs, with those that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs_of(node):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        inner_reads = {entry.name for entry in graph.output}.union(*map(_reads, graph.node))
        names |= inner_reads - own
    return names
