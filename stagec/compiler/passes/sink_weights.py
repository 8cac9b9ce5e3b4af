"""Moves weights that are passed to a body into it, where they can be packed like its own."""

from __future__ import annotations

from collections.abc import Mapping

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType


def sink_weights(entry: Graph) -> Graph:
    """Moves weights into bodies, branches and loops, however deeply those nest."""
    while True:
        entry = _sink_into_bodies(entry)
        if not any(map(_fixed_weights, entry.all_nodes())):
            return entry
        entry = rewrite(entry, _sink_into_control)


def _fixed_weights(node: Node) -> dict[int, ops.Weight]:
    """By position, the parameters of a branch's or a loop's graphs that always are one weight."""
    if not isinstance(node.op, ops.Cond | ops.While):
        return {}
    carried = len(node.outputs) if isinstance(node.op, ops.While) else 0
    return {
        position: value.op
        for position, value in enumerate(node.inputs[node.op.first_argument :])
        if position >= carried
        and isinstance(value.op, ops.Weight)
        and all(graph.parameters[position].type == value.type for graph in node.op.graphs)
    }


def _with_weights(body: Graph, weights: Mapping[int, ops.Weight]) -> Graph:
    """`body` with `weights` in place of the parameters at their positions."""
    new = Graph(body.name)
    operands = [
        new.add(weights[i]).output if i in weights else new.add_parameter(value.type)
        for i, value in enumerate(body.parameters)
    ]
    new.results = new.inline(body, operands)
    return new


def _sink_into_control(rewriter: Rewriter, node: Node) -> list[Term] | None:
    weights = _fixed_weights(node)
    if not weights:
        return None
    assert isinstance(node.op, ops.Nested)
    copies = {old: _with_weights(rewriter.successors[old], weights) for old in node.op.graphs}
    terms = enumerate(rewriter.operands(node), start=-node.op.first_argument)
    return rewriter.make(node.op.with_graphs(copies), *(x for i, x in terms if i not in weights))


def _sink_into_bodies(entry: Graph) -> Graph:
    """Turns each parameter that gets a weight at every site into a placeholder, tied at each."""
    sunk = _placeholders(entry)
    if not any(sunk.values()):
        return entry

    def tie(rewriter: Rewriter, node: Node) -> list[Term] | None:
        if not isinstance(node.op, ops.Call):
            return None
        body, ties, passed = node.op.body, list(node.op.ties), []
        for position, x in enumerate(rewriter.operands(node)):
            if position in sunk[body] and isinstance(weight := x.value.op, ops.Weight):
                name = sunk[body][position].weight_name
                ties.append(ops.Tie(name, weight.weight_name, weight.is_placeholder))
            else:
                passed.append(x)
        return rewriter.make(node.op.replace(body=successors[body], ties=tuple(ties)), *passed)

    successors: dict[Graph, Graph] = {}
    for graph in entry.reachable():
        successors[graph] = Rewriter(_with_weights(graph, sunk[graph]), successors).run(tie)
    return successors[entry]


def _placeholders(entry: Graph) -> dict[Graph, dict[int, ops.Weight]]:
    """For each graph, by position, a placeholder for each parameter that always gets a weight."""
    graphs = list(entry.reachable())
    sunk = {graph: set(range(len(graph.parameters))) for graph in graphs}
    sunk[entry] = set()
    for graph in reversed(graphs):
        inherited = {graph.parameters[position] for position in sunk[graph]}
        for node in graph.nodes:
            for callee in node.op.graphs:
                sunk[callee] &= {
                    position
                    for position, value in enumerate(node.inputs)
                    if type(node.op) is ops.Call
                    and (isinstance(value.op, ops.Weight) or value in inherited)
                    and value.type == callee.parameters[position].type
                }
    return {graph: {i: _placeholder(graph, i) for i in sunk[graph]} for graph in graphs}


def _placeholder(body: Graph, position: int) -> ops.Weight:
    value, name = body.parameters[position], f"#operand.{position}.{body.digest[:8]}"
    return ops.Weight(name, TensorType(value.dtype, value.shape), True)
