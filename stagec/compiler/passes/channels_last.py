"""Keeps images channels-last from one convolution to the next, across shared bodies too.

Convolution and pooling expand into a permute to channels-last, their work, and a permute back. This
pass moves each permute past the ops that follow it, until it meets the next permute and cancels. A
permute that would meet none stays where it is, since the kernel before it can then apply it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.permutes import leading_operands, moves_last_axis, sink_permute
from stagec.compiler.passes.rewrite import Replacement, Rewriter, live_nodes
from stagec.compiler.passes.split_reductions import is_broadcast_later
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.convolution import to_channels_first, to_channels_last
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
    for graph in entry.reachable():
        if graph in fixed:
            new, convention = _sink_permutes(graph, successors, conventions, ()), _Convention()
        else:
            parameters = _image_parameters(graph, conventions)
            body = _taking_channels_last(graph, parameters)
            new = _sink_permutes(body, successors, conventions, body.results)
            convention = _Convention(parameters, _strip_results(new))
        successors[graph], conventions[graph] = new, convention
    return successors[entry]


def _sink_permutes(
    graph: Graph,
    successors: dict[Graph, Graph],
    conventions: Mapping[Graph, _Convention],
    results: Iterable[Value],
) -> Graph:
    """Moves permutes to where they vanish, or to `results`, whose permutes callers will apply."""
    ends = [*results, *_passed_channels_last(graph, conventions), *_absorbing_permutes(graph)]
    on_the_way, weights = _leading_to(graph, ends, _in_same_layout), known_at_binding(graph)

    def rule(rewriter: Rewriter, node: Node) -> Replacement:
        if isinstance(node.op, ops.Call):
            return _call(rewriter, node, node.op, conventions[node.op.body])
        if on_the_way.isdisjoint(node.outputs):
            return None
        made_by = [rewriter.term(x).value.op for x in leading_operands(node) if x not in weights]
        permutes = [op for op in made_by if isinstance(op, ops.Permute)]
        if not permutes:
            return None
        return sink_permute(max(permutes, key=moves_last_axis), node.op, rewriter.operands(node))

    return Rewriter(graph, successors).run(rule)


def _absorbing_permutes(graph: Graph) -> Iterator[Value]:
    """The values at which a permute cancels, or is left with only the results of a reduction."""
    readers = graph.readers()
    for node in graph.nodes:
        if moves_last_axis(node.op) and not _is_windows(node.inputs[0]):
            yield node.inputs[0]
        elif isinstance(node.op, ops.Reduce) and not is_broadcast_later(node.output, readers):
            yield node.output


def _passed_channels_last(graph: Graph, conventions: Mapping[Graph, _Convention]) -> list[Value]:
    return [
        node.inputs[position]
        for node in graph.nodes
        if isinstance(node.op, ops.Call)
        for position in conventions[node.op.body].parameters
    ]


def _leading_to(
    graph: Graph, ends: Iterable[Value], operands_of: Callable[[Node], Sequence[Value]]
) -> set[Value]:
    """`ends`, and the values that `operands_of` leads back to from those."""
    found = set(ends)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(operands_of(node))
    return found


def _in_same_layout(node: Node) -> Sequence[Value]:
    """The operands that are best permuted if the output is. That includes a broadcast mean."""
    takes_all = isinstance(node.op, ops.Pointwise | ops.Permute)
    operands = node.inputs if takes_all else leading_operands(node)
    # A pool works in any layout, but a convolution has chosen that of its windows.
    return [x for x in operands if isinstance(node.op, ops.Reduce) or not _is_windows(x)]


def _is_windows(value: Value) -> bool:
    return isinstance(value.op, ops.Windows)


def _with_same_axes(node: Node) -> Sequence[Value]:
    """The leading operands whose axes mean what those of the output do."""
    changes_axes = isinstance(node.op, ops.Reshape | ops.Gather | ops.Windows)
    return () if changes_axes else leading_operands(node)


def _image_parameters(body: Graph, conventions: Mapping[Graph, _Convention]) -> frozenset[int]:
    """The positions of the parameters that lead to a permute to channels-last."""
    ends = [node.inputs[0] for node in body.nodes if _is_made_by(node, to_channels_last)]
    images = _leading_to(body, ends + _passed_channels_last(body, conventions), _with_same_axes)
    return frozenset(i for i, value in enumerate(body.parameters) if value in images)


def _is_made_by(node: Node | None, permute_for: Callable[[int], ops.Permute]) -> bool:
    """Whether `node` is the permute that `permute_for` gives for images of its rank."""
    op = node and node.op
    return isinstance(op, ops.Permute) and len(op.axes) > 2 and op == permute_for(len(op.axes))


def _call(rewriter: Rewriter, node: Node, op: ops.Call, convention: _Convention) -> list[Term]:
    operands = [
        x.apply(to_channels_last(x.rank)) if position in convention.parameters else x
        for position, x in enumerate(rewriter.operands(node))
    ]
    outputs = rewriter.make(op.replace(body=rewriter.successors[op.body]), *operands)
    return [
        y.apply(to_channels_first(y.rank)) if position in convention.results else y
        for position, y in enumerate(outputs)
    ]


def _taking_channels_last(body: Graph, positions: frozenset[int]) -> Graph:
    """A copy of `body` that takes the parameters at `positions` channels-last."""
    new, operands = body.with_parameters(), []
    for position, value in enumerate(body.parameters):
        if position in positions:
            rank = len(value.shape)
            shape = [value.shape[axis] for axis in to_channels_last(rank).axes]
            parameter = new.add_parameter(TensorType(value.dtype, shape))
            operands.append(new.add(to_channels_first(rank), [parameter]).output)
        else:
            operands.append(new.add_parameter(value.type))
    new.results = new.inline(body, operands)
    return new


def _strip_results(body: Graph) -> frozenset[int]:
    """Removes the permutes that end a new body, for its callers to apply. Gives their positions."""
    results = dict(enumerate(body.results))
    positions = frozenset(i for i, y in results.items() if _is_made_by(y.node, to_channels_first))
    body.results = tuple(y.operands[0] if i in positions else y for i, y in results.items())
    body.nodes = live_nodes(body)
    return positions
