"""The full names of weights: how the prefixes and ties of call sites name a body's placeholders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from stagec.errors import WeightError
from stagec.ir.graph import Graph
from stagec.ir.limits import check_weight_uses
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
        """This name as the caller sees it. `site` is the op that runs the weight's graph."""
        if not self.is_placeholder or not isinstance(site, Call):
            return self
        for tie in site.ties:
            if tie.placeholder == self.text:
                return WeightName(tie.target, tie.target_is_placeholder)
        return WeightName(site.prefix + self.text, True)


#: The weights that one graph sees, with their types, as a set that keeps its order.
Visible: TypeAlias = dict[tuple[WeightName, TensorType], None]


def visible_weights(entry: Graph) -> dict[Graph, Visible]:
    """For each graph: the weights of it and of the graphs that it runs, named as it sees them."""
    declared: dict[Graph, Visible] = {}
    graphs = list(entry.reachable())
    # Nested sites multiply the number of names, so the limit is checked before any is built.
    uses: dict[Graph, int] = {}
    for graph in graphs:
        own = sum(isinstance(node.op, Weight) for node in graph.nodes)
        uses[graph] = own + sum(uses[callee] for node in graph.nodes for callee in node.op.graphs)
    check_weight_uses(uses[entry])
    for graph in graphs:
        declared[graph] = weights_of((node.op for node in graph.nodes), declared)
    return declared


def weights_of(ops: Iterable[Op], declared: Mapping[Graph, Visible]) -> Visible:
    """The weights that the ops of one graph read, given those of the graphs that they run."""
    found: Visible = {}
    for op in ops:
        if isinstance(op, Weight):
            found[WeightName.of(op), op.type] = None
        for callee in op.graphs:
            found |= {(name.seen_from(op), type): None for name, type in declared[callee]}
    return found


def declared_weights(entry: Graph) -> dict[str, TensorType]:
    """The type of every weight that a program declares, by full name, in order of first use."""
    return by_full_name(visible_weights(entry)[entry])


def by_full_name(weights: Visible) -> dict[str, TensorType]:
    """The types of the weights that an entry sees. Refuses a name that has two."""
    types: dict[str, TensorType] = {}
    for name, type in weights:
        if types.setdefault(name.text, type) != type:
            raise WeightError(f"weight {name.text!r} is declared as {types[name.text]} and {type}")
    return types
