"""Moves weights that are passed to a body into it, where they can be packed like its own."""

from __future__ import annotations

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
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


def _sink_into_control(rewriter: Rewriter, node: Node) -> list[Term] | None:
    weights = _fixed_weights(node)
    if not weights:
        return None
    assert isinstance(node.op, ops.Nested)
    copies = {}
    for old in node.op.graphs:
        copy = copies[old] = Graph(old.name)
        operands = [
            copy.add(weights[i]).output if i in weights else copy.add_parameter(value.type)
            for i, value in enumerate(old.parameters)
        ]
        copy.results = copy.inline(rewriter.successors[old], operands)
    terms = enumerate(rewriter.operands(node), start=-node.op.first_argument)
    return rewriter.make(node.op.with_graphs(copies), *(x for i, x in terms if i not in weights))


def _sink_into_bodies(entry: Graph) -> Graph:
    """Turns each parameter that gets a weight at every site into a placeholder, tied at each."""
    graphs = list(entry.reachable())
    sunk = _weight_parameters(graphs)
    if not any(sunk.values()):
        return entry
    successors: dict[Graph, Graph] = {}
    for graph in graphs:
        successors[graph] = _rebuild(graph, sunk, successors)
    return successors[entry]


def _weight_parameters(callees_first: list[Graph]) -> dict[Graph, set[int]]:
    """For each graph, the positions of the parameters that get a weight at every site."""
    sunk = {graph: set(range(len(graph.parameters))) for graph in callees_first}
    sunk[callees_first[-1]] = set()
    for graph in reversed(callees_first):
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
    return sunk


def _placeholder(body: Graph, position: int) -> str:
    return f"#operand.{position}.{body.digest[:8]}"


def _rebuild(old: Graph, sunk: dict[Graph, set[int]], successors: dict[Graph, Graph]) -> Graph:
    new = Graph(old.name)
    renamed: dict[Value, Value] = {}
    for position, value in enumerate(old.parameters):
        if position in sunk[old]:
            name, type = _placeholder(old, position), TensorType(value.dtype, value.shape)
            renamed[value] = new.add(ops.Weight(name, type, True)).output
        else:
            renamed[value] = new.add_parameter(value.type)
    for node in old.nodes:
        op, inputs = node.op, [renamed[value] for value in node.inputs]
        if isinstance(op, ops.Call):
            op, inputs = _with_ties(op, inputs, sunk[op.body])
        outputs = new.add(op.with_graphs(successors), inputs, node.location).outputs
        renamed.update(zip(node.outputs, outputs, strict=True))
    new.results = tuple(renamed[value] for value in old.results)
    return new


def _with_ties(op: ops.Call, inputs: list[Value], sunk: set[int]) -> tuple[ops.Call, list[Value]]:
    """The call with a tie in place of each operand at a position in `sunk`, and the others."""
    ties, passed = list(op.ties), []
    for position, value in enumerate(inputs):
        if position in sunk and isinstance(weight := value.op, ops.Weight):
            name = _placeholder(op.body, position)
            ties.append(ops.Tie(name, weight.weight_name, weight.is_placeholder))
        else:
            passed.append(value)
    return op.replace(ties=tuple(ties)), passed
