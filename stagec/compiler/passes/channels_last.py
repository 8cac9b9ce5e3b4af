"""Keeps images channels-last from one convolution to the next, across shared bodies too.

Convolution and pooling expand into a permute to NHWC, their work, and a permute back. This pass
moves each permute back past the ops that follow it, until it meets the next permute and cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.passes.rewrite import Rewriter, live_nodes
from stagec.ir import ops
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.convolution import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType


class _Convention(NamedTuple):
    """The positions of a body's parameters and results that have become channels-last."""

    parameters: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()


def keep_channels_last(entry: Graph) -> Graph:
    """Removes the permutes between convolutions. The entry's own types stay as they are."""
    graphs = list(entry.reachable())
    nodes = [node for graph in graphs for node in graph.nodes]
    fixed = {entry, *(g for n in nodes if not isinstance(n.op, ops.Call) for g in n.op.graphs)}
    successors: dict[Graph, Graph] = {}
    conventions: dict[Graph, _Convention] = {}

    def rule(rewriter: Rewriter, node: Node) -> Term | Sequence[Term] | None:
        if isinstance(node.op, ops.Call):
            return _call(rewriter, node, node.op, conventions[node.op.body])
        return _sink(rewriter, node)

    for graph in graphs:
        new, convention = Rewriter(graph, successors).run(rule), _Convention()
        if graph not in fixed:
            parameters = _wanted_channels_last(new)
            same = {callee: callee for callee in new.reachable()}
            new = Rewriter(_with_parameters(new, parameters), same).run(_sink)
            convention = _Convention(parameters, _strip_results(new))
        successors[graph], conventions[graph] = new, convention
    return successors[entry]


def _sink(rewriter: Rewriter, node: Node) -> Term | None:
    op = node.op
    if not isinstance(op, ops.Pointwise | ops.Cast | ops.Concat):
        return None
    operands = rewriter.operands(node)
    images = [x for x in operands if x.value.op == TO_CHANNELS_FIRST]
    if isinstance(op, ops.Concat):
        op = ops.Concat(TO_CHANNELS_LAST.axes.index(op.axis)) if images else op
    else:
        images = [x for x in images if x.shape == node.output.shape]
    if not images:
        return None
    moved = [
        x.reshape(*[1] * (4 - x.rank), *x.shape).apply(TO_CHANNELS_LAST) if x.rank else x
        for x in operands
    ]
    return images[0].make(op, *moved).apply(TO_CHANNELS_FIRST)


def _call(rewriter: Rewriter, node: Node, op: ops.Call, convention: _Convention) -> list[Term]:
    operands = [
        x.apply(TO_CHANNELS_LAST) if position in convention.parameters else x
        for position, x in enumerate(rewriter.operands(node))
    ]
    outputs = rewriter.make(op.replace(body=rewriter.successors[op.body]), *operands)
    return [
        y.apply(TO_CHANNELS_FIRST) if position in convention.results else y
        for position, y in enumerate(outputs)
    ]


def _wanted_channels_last(body: Graph) -> frozenset[int]:
    permuted = {node.inputs[0] for node in body.nodes if node.op == TO_CHANNELS_LAST}
    return frozenset(i for i, value in enumerate(body.parameters) if value in permuted)


def _with_parameters(body: Graph, positions: frozenset[int]) -> Graph:
    """`body`, taking the parameters at `positions` channels-last."""
    new, operands = Graph(body.name), []
    for position, value in enumerate(body.parameters):
        if position in positions:
            shape = [value.shape[axis] for axis in TO_CHANNELS_LAST.axes]
            parameter = new.add_parameter(TensorType(value.dtype, shape))
            operands.append(new.add(TO_CHANNELS_FIRST, [parameter]).output)
        else:
            operands.append(new.add_parameter(value.type))
    new.results = new.inline(body, operands)
    return new


def _strip_results(body: Graph) -> frozenset[int]:
    """Leaves the last permutes of a graph in the making to its callers. Gives their positions."""
    positions = frozenset(i for i, y in enumerate(body.results) if y.op == TO_CHANNELS_FIRST)
    body.results = tuple(y.operands[0] if i in positions else y for i, y in enumerate(body.results))
    body.nodes = live_nodes(body)
    return positions
