"""Decides when the checks on sizes are made. Later passes may drop nodes, so this comes first."""

from __future__ import annotations

from typing import TypeAlias

from stagec.errors import Location
from stagec.ir import ops
from stagec.ir.graph import Graph
from stagec.ir.rules import Check

Checks: TypeAlias = dict[Check, Location | None]


def place_size_checks(entry: Graph) -> tuple[Graph, Checks]:
    """Gives the checks that every call needs. A branch or a loop makes its own, if it runs."""
    needed: dict[Graph, Checks] = {}
    for graph in entry.reachable():
        found = needed[graph] = {}
        for node in graph.nodes:
            inherited = needed[node.op.body] if isinstance(node.op, ops.Call) else {}
            for check, location in (dict.fromkeys(node.checks, node.location) | inherited).items():
                found.setdefault(check, location)
    return _with_guarded_regions(entry, needed), needed[entry]


def _with_guarded_regions(entry: Graph, needed: dict[Graph, Checks]) -> Graph:
    nodes = [node for graph in needed for node in graph.nodes]
    regions = {g for n in nodes if isinstance(n.op, ops.Cond | ops.While) for g in n.op.graphs}
    if not any(needed[region] for region in regions):
        return entry
    successors: dict[Graph, Graph] = {}
    for graph, checks in needed.items():
        new = graph.empty_copy()
        for check, location in checks.items() if graph in regions else ():
            new.add(ops.CheckSizes.of(check), (), location)
        new.results = new.inline(graph, new.parameters, successors)
        successors[graph] = new
    return successors[entry]
