"""Finds the blocks that a graph repeats with other weights, and makes each a shared body.

`sharing` merges equal nodes, `cuts` finds the values that kernels would store anyway, and `pieces`
takes the graph apart at those. `order` lines the pieces up, `repeats` groups the line into blocks,
and `bodies` builds the graph that calls them.
"""

from __future__ import annotations

from dataclasses import replace

from stagec.collector import collector_paused
from stagec.ir.graph import Graph, Module
from stagec.passes.outline.bodies import Bodies
from stagec.passes.outline.kinds import CONTRACTIONS
from stagec.passes.outline.order import canonical_order
from stagec.passes.outline.pieces import pieces_of
from stagec.passes.outline.repeats import LEAST_SAVING, repeated_blocks
from stagec.passes.outline.sharing import without_duplicates

__all__ = ["outline"]


@collector_paused()
def outline(module: Module) -> Module:
    """`module` with its repeated blocks shared, in every graph; `module` itself if it has none.

    A constant that differs between sites becomes one more of the module's snapshots.
    """
    bodies = Bodies()
    successors: dict[Graph, Graph] = {}
    for graph in module.entry.reachable():
        current = _with_callees(graph, successors)
        successors[graph] = _outlined(current, bodies, module.quantization is not None)
    entry = successors[module.entry]
    if entry is module.entry:
        return module
    return replace(module, entry=entry, snapshots={**module.snapshots, **bodies.snapshots})


def _with_callees(graph: Graph, successors: dict[Graph, Graph]) -> Graph:
    if all(successors[callee] is callee for node in graph.nodes for callee in node.op.graphs):
        return graph
    new = Graph(graph.name, [value.type for value in graph.parameters])
    new.results = new.inline(graph, new.parameters, successors)
    return new


def _outlined(graph: Graph, bodies: Bodies, is_quantized: bool) -> Graph:
    contractions = sum(isinstance(node.op, CONTRACTIONS) for node in graph.nodes)
    if contractions < 2 or len(graph.nodes) <= LEAST_SAVING:
        return graph
    distinct = without_duplicates(graph)
    pieces = canonical_order(pieces_of(distinct, is_quantized))
    blocks = repeated_blocks(pieces)
    return bodies.call_from(distinct, pieces, blocks) if blocks else graph
