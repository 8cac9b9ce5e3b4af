"""Moves weights that are passed to a body into it, where they can be packed like its own.

A branch or a loop also takes in the work on those weights, such as a transpose ahead of the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.patterns import nodes_behind
from stagec.compiler.passes.rewrite import Rewriter, copy_node, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType

#: For the parameters at some positions: the nodes that compute each from weights, in order.
_Sources: TypeAlias = Mapping[int, Sequence[Node]]


def sink_weights(entry: Graph) -> Graph:
    """Moves weights into bodies, branches and loops, however deeply those nest."""
    known = cache(known_at_binding)

    def sink_into_control(rewriter: Rewriter, node: Node) -> list[Term] | None:
        weights = _fixed_weights(node, rewriter.old, known)
        if not weights:
            return None
        assert isinstance(node.op, ops.Nested)
        copies = {old: _with_weights(rewriter.successors[old], weights) for old in node.op.graphs}
        terms = enumerate(rewriter.operands(node), start=-node.op.first_argument)
        passed = (x for position, x in terms if position not in weights)
        return rewriter.make(node.op.with_graphs(copies), *passed)

    while True:
        entry = _sink_into_bodies(entry)
        if not any(
            _fixed_weights(x, graph, known) for graph in entry.reachable() for x in graph.nodes
        ):
            return entry
        entry = rewrite(entry, sink_into_control)


def unwidened(value: Value) -> Value:
    """`value` before its cast from a 16-bit float, if it has one. A matmul can do that cast."""
    is_widened = isinstance(value.op, ops.Cast) and value.operands[0].dtype.widened is value.dtype
    return value.operands[0] if is_widened else value


def _fixed_weights(node: Node, graph: Graph, known: Callable[[Graph], set[Value]]) -> _Sources:
    """The parameters of a branch's or a loop's graphs that always follow from weights alone."""
    if not isinstance(node.op, ops.Cond | ops.While):
        return {}
    carried, found = len(node.outputs) if isinstance(node.op, ops.While) else 0, {}
    for position, value in enumerate(node.inputs[node.op.first_argument :]):
        has_type = all(callee.parameters[position].type == value.type for callee in node.op.graphs)
        if position >= carried and has_type and value.node and unwidened(value) in known(graph):
            nodes = nodes_behind(value.node, lambda _: True)
            if any(isinstance(source.op, ops.Weight) for source in nodes):
                found[position] = nodes
    return found


def _with_weights(body: Graph, weights: _Sources) -> Graph:
    """`body` with copies of the nodes of `weights` in place of those parameters."""
    new, operands = body.with_parameters(), []
    for position, parameter in enumerate(body.parameters):
        if position in weights:
            renamed: dict[Value, Value] = {}
            operands.append(
                [copy_node(node, new, renamed) for node in weights[position]][-1].output
            )
        else:
            operands.append(new.add_parameter(parameter.type))
    new.results = new.inline(body, operands)
    return new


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
        declared = {position: [Node(weight, ())] for position, weight in sunk[graph].items()}
        successors[graph] = Rewriter(_with_weights(graph, declared), successors).run(tie)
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
