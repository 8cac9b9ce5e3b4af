"""The steps of outlining in order, for each graph of a module."""

from __future__ import annotations

from dataclasses import replace

from stagec.compiler.passes.outline.bodies import Bodies
from stagec.compiler.passes.outline.kinds import may_repeat
from stagec.compiler.passes.outline.order import canonical_order
from stagec.compiler.passes.outline.pieces import pieces_of
from stagec.compiler.passes.outline.repeats import repeated_blocks
from stagec.compiler.passes.outline.sharing import without_duplicates
from stagec.ir.graph import Graph, Module
from stagec.support.collector import collector_paused


@collector_paused()
def share_blocks(module: Module) -> Module:
    bodies = Bodies()
    successors: dict[Graph, Graph] = {}
    for old in module.entry.reachable():
        graph = successors[old] = old.with_callees(successors)
        if may_repeat(graph):
            graph = without_duplicates(graph)
            pieces = canonical_order(pieces_of(graph, module.quantization is not None))
            if blocks := repeated_blocks(pieces):
                successors[old] = bodies.call_from(graph, pieces, blocks)
    entry = successors[module.entry]
    if entry is module.entry:
        return module
    return replace(module, entry=entry, snapshots={**module.snapshots, **bodies.snapshots})
