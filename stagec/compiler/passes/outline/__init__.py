"""Finds the blocks that a graph repeats with other weights, and makes each a shared body.

`cuts.py` finds the values that kernels would store anyway. `pieces.py` takes the graph apart at
those, and lines the pieces up. `repeats.py` groups the line into blocks that repeat, and
`bodies.py` builds their bodies and the graph that calls them. This runs before the cache is asked.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from stagec.compiler.passes.checks import Checks, place_size_checks, size_checks_of
from stagec.compiler.passes.outline.bodies import Bodies
from stagec.compiler.passes.outline.cuts import may_repeat
from stagec.compiler.passes.outline.pieces import canonical_order, pieces_of
from stagec.compiler.passes.outline.repeats import repeated_blocks
from stagec.compiler.passes.rewrite import live_nodes
from stagec.ir import ops
from stagec.ir.graph import Graph, Module, Node, Value
from stagec.support.process import collector_paused


@collector_paused()
def outline(module: Module) -> Module:
    """`module` with its repeated blocks shared, in every graph; `module` itself if it has none.

    A constant that differs between sites becomes one more of the module's snapshots.
    """
    if not any(map(may_repeat, module.entry.reachable())):
        return module
    bodies = Bodies()
    successors: dict[Graph, Graph] = {}
    for old in module.entry.reachable():
        graph = successors[old] = old.with_callees(successors)
        if may_repeat(graph):
            graph = _without_duplicates(graph)
            pieces = canonical_order(pieces_of(graph, module.quantization is not None))
            if blocks := repeated_blocks(pieces):
                successors[old] = bodies.call_from(graph, pieces, blocks)
    entry = successors[module.entry]
    if entry is module.entry:
        return module
    return replace(module, entry=entry, snapshots={**module.snapshots, **bodies.snapshots})


def _without_duplicates(graph: Graph) -> Graph:
    """`graph` without repeated and dead nodes, so that what all layers share is outside them.

    Unlike `simplify`, it keeps all checks on sizes. It folds nothing.
    """
    new = graph.with_parameters()
    new.parameters = graph.parameters
    renamed = {value: value for value in graph.parameters}
    existing: dict[Hashable, Node] = {}
    # A buffer counts as another value after each write, so reads never merge across one.
    write_counts: dict[Value, int] = {}
    live = live_nodes(graph)
    for check, location in _checks_lost(graph, set(live)).items():
        new.add(ops.CheckSizes.of(check), (), location)
    for node in live:
        op = node.op
        inputs = tuple([renamed[value] for value in node.inputs])
        key: Hashable
        if isinstance(op, ops.Weight):
            key = op.weight_name, op.is_placeholder, op.type._key
        else:
            key = op.key, inputs, *map(write_counts.get, inputs)
        kept = existing.get(key)
        if kept is None:
            kept = node if inputs == node.inputs else node.repeated(op, inputs, node.location)
            existing[key] = kept
            new.nodes.append(kept)
            for position in op.written_operands:
                write_counts[inputs[position]] = write_counts.get(inputs[position], 0) + 1
        renamed.update(zip(node.outputs, kept.outputs, strict=True))
    new.results = tuple([renamed[value] for value in graph.results])
    return new


def _checks_lost(graph: Graph, live: set[Node]) -> Checks:
    """The checks that only dead nodes make."""
    dead = [node for node in graph.nodes if node not in live]
    lost = size_checks_of(dead, lambda body: place_size_checks(body)[1])
    kept = {check for node in live for check in node.checks} if lost else set()
    return {check: location for check, location in lost.items() if check not in kept}
