"""Keeps images channels-last from one convolution to the next, across shared bodies too.

Convolution and pooling expand into a permute to NHWC, their work, and a permute back. This pass
moves each permute back past the ops that follow it, until it meets the next permute and cancels.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.passes.rewrite import Replacement, Rewriter, live_nodes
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
    # Only a graph that nothing but calls run can change the types that it takes and gives.
    others = (node for node in entry.all_nodes() if not isinstance(node.op, ops.Call))
    fixed = {entry, *(graph for node in others for graph in node.op.graphs)}
    successors: dict[Graph, Graph] = {}
    conventions: dict[Graph, _Convention] = {}

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        if isinstance(node.op, ops.Call):
            return _call(rewriter, node, node.op, conventions[node.op.body])
        return _sink(rewriter, node)

    for graph in entry.reachable():
        new, convention = Rewriter(graph, successors).run(rule), _Convention()
        if graph not in fixed:
            new, parameters = _take_channels_last(new)
            new = Rewriter(new, {callee: callee for callee in new.reachable()}).run(_sink)
            convention = _Convention(parameters, _strip_results(new))
        successors[graph], conventions[graph] = new, convention
    return successors[entry]


def _sink(rewriter: Rewriter, node: Node) -> Term | None:
    """Applies an op that reads a permute back to NCHW before that permute instead."""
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


def _take_channels_last(body: Graph) -> tuple[Graph, frozenset[int]]:
    """`body`, now taking channels-last each parameter that it permutes so, and their positions."""
    permuted = {node.inputs[0] for node in body.nodes if node.op == TO_CHANNELS_LAST}
    new, operands = Graph(body.name), []
    for value in body.parameters:
        if value in permuted:
            shape = [value.shape[axis] for axis in TO_CHANNELS_LAST.axes]
            parameter = new.add_parameter(TensorType(value.dtype, shape))
            operands.append(new.add(TO_CHANNELS_FIRST, [parameter]).output)
        else:
            operands.append(new.add_parameter(value.type))
    new.results = new.inline(body, operands)
    return new, frozenset(i for i, value in enumerate(body.parameters) if value in permuted)


def _strip_results(body: Graph) -> frozenset[int]:
    """Removes the permutes that end a new body, for its callers to apply. Gives their positions."""
    positions = frozenset(i for i, y in enumerate(body.results) if y.op == TO_CHANNELS_FIRST)
    body.results = tuple(y.operands[0] if i in positions else y for i, y in enumerate(body.results))
    body.nodes = live_nodes(body)
    return positions
