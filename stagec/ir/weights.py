"""The full names of weights: how the prefixes and ties of call sites name a body's placeholders."""

from __future__ import annotations

from typing import NamedTuple

from stagec.errors import WeightError
from stagec.ir.graph import Graph
from stagec.ir.op import Op
from stagec.ir.ops import Call, Weight
from stagec.ir.types import TensorType


class WeightName(NamedTuple):
    """A weight's name as one graph sees it. Callers still add their prefixes to a placeholder."""

    text: str
    is_placeholder: bool

    @staticmethod
    def of(weight: Weight) -> WeightName:
        return WeightName(weight.weight_name, weight.is_placeholder)

    def seen_from(self, site: Op) -> WeightName:
        """This name in the graph that holds `site`, an op that runs the weight's graph."""
        if not self.is_placeholder or not isinstance(site, Call):
            return self
        for tie in site.ties:
            if tie.placeholder == self.text:
                return WeightName(tie.target, tie.target_is_placeholder)
        return WeightName(site.prefix + self.text, True)


def visible_weights(entry: Graph) -> dict[Graph, dict[tuple[WeightName, TensorType], None]]:
    """For each graph: the weights of it and of the graphs that it runs, named as it sees them."""
    declared: dict[Graph, dict[tuple[WeightName, TensorType], None]] = {}
    for graph in entry.reachable():
        found = declared[graph] = {}
        for node in graph.nodes:
            if isinstance(node.op, Weight):
                found[WeightName.of(node.op), node.op.type] = None
            for callee in node.op.graphs:
                found |= {(name.seen_from(node.op), type): None for name, type in declared[callee]}
    return declared


def declared_weights(entry: Graph) -> dict[str, TensorType]:
    """The type of every weight that a program declares, by full name, in order of first use."""
    types: dict[str, TensorType] = {}
    for name, type in visible_weights(entry)[entry]:
        if types.setdefault(name.text, type) != type:
            raise WeightError(f"weight {name.text!r} is declared as {types[name.text]} and {type}")
    return types
