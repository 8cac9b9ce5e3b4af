"""Merges equal nodes first, so that what all layers compute alike is not computed at each site."""

from __future__ import annotations

from collections.abc import Hashable

from stagec.compiler.passes.rewrite import live_nodes
from stagec.compiler.passes.size_checks import Checks, place_size_checks
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value


def without_duplicates(graph: Graph) -> Graph:
    """`graph` with each live value made once. Unlike `simplify`, it keeps all checks on sizes."""
    new = Graph(graph.name)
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
    lost: Checks = {}
    for node in graph.nodes:
        if node not in live:
            inherited = place_size_checks(node.op.body)[1] if isinstance(node.op, ops.Call) else {}
            for check, location in (dict.fromkeys(node.checks, node.location) | inherited).items():
                lost.setdefault(check, location)
    kept = {check for node in live for check in node.checks} if lost else set()
    return {check: location for check, location in lost.items() if check not in kept}
