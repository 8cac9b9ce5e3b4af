"""Tells which values are images beside a convolution, and so will have their channels last."""

from __future__ import annotations

from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Batching
from stagec.ir.ops.convolution import Sliding


def follows_convolution(value: Value) -> bool:
    """Whether elementwise ops make `value` of the result of a convolution or a pool."""
    waiting, seen = [value], {value}
    while waiting:
        node = waiting.pop().node
        if node is not None and isinstance(node.op, Sliding):
            return True
        if node is not None:
            new = [x for x in _whole_operands(node) if x not in seen]
            seen.update(new)
            waiting += new
    return False


def leading_to_convolutions(graph: Graph) -> set[Value]:
    """The values of which elementwise ops make the input of a convolution or a pool."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Sliding):
            found.add(node.inputs[0])
        elif not found.isdisjoint(node.outputs):
            found.update(_whole_operands(node))
    return found


def _whole_operands(node: Node) -> list[Value]:
    """The operands of an elementwise op that are not broadcast."""
    if node.op.batching is not Batching.ELEMENTWISE:
        return []
    return [x for x in node.inputs if x.shape == node.output.shape]
