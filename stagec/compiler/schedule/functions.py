"""A graph that the host runs, with its part of the table of weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.schedule.memory import Layout, runs_functions
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.limits import check_weight_uses
from stagec.ir.types import ShapedType
from stagec.ir.weights import WeightName
from stagec.runtime.program import Stored


class _Entry(NamedTuple):
    """An entry of a function's table of weights, named as that function sees it."""

    type: ShapedType
    recipe: int | None
    sources: tuple[WeightName | ops.Constant, ...]

    def resolved(self) -> Stored:
        sources = [s.text if isinstance(s, WeightName) else s.data for s in self.sources]
        return Stored(int(self.type.nbytes), self.recipe, tuple(sources))


@dataclass
class Function:
    """A fused graph that runs as host code."""

    graph: Graph
    number: int
    layout: Layout
    #: For each graph that a node runs: where its part of the table of weights begins.
    table_starts: dict[tuple[Node, Graph], int]
    table: list[_Entry]


def with_table(
    graph: Graph, layout: Layout, numbers: dict[Graph, int], functions: dict[Graph, Function]
) -> Function:
    """The function of `graph`. Its table has its own weights, then those of each callee."""
    table = [_own_entry(value, numbers) for value in layout.stored]
    starts = {}
    for node in filter(runs_functions, graph.nodes):
        for callee in node.op.graphs:
            starts[node, callee] = len(table)
            check_weight_uses(len(table) + len(functions[callee].table))
            for type, recipe, sources in functions[callee].table:
                named = [s.seen_from(node.op) if isinstance(s, WeightName) else s for s in sources]
                table.append(_Entry(type, recipe, tuple(named)))
    return Function(graph, numbers[graph], layout, starts, table)


def _own_entry(value: Value, numbers: dict[Graph, int]) -> _Entry:
    if isinstance(value.op, ops.Prepare):
        return _Entry(value.type, numbers[value.op.body], tuple(map(_source, value.operands)))
    return _Entry(value.type, None, (_source(value),))


def _source(value: Value) -> WeightName | ops.Constant:
    if isinstance(value.op, ops.Weight):
        return WeightName.of(value.op)
    assert isinstance(value.op, ops.Constant)
    return value.op
