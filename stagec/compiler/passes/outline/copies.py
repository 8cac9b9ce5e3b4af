"""The values that are as good as free, so that each block which reads one can make its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from stagec.compiler.passes.outline.kinds import CONTRACTIONS, STORED
from stagec.compiler.passes.patterns import CHEAP, widens
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Composite, View

_PREPARED = (View, ops.Elementwise, ops.Cast, ops.Reduce, ops.Concat, ops.Pad, Composite)
_MASKING = (ops.Elementwise, ops.Cast, ops.Iota, ops.DimValue)
#: This bounds the nodes that are copied for one use of a value, and so keeps the pass linear.
_MOST_NODES = 96


class Copy(NamedTuple):
    """What it takes to make a value anew."""

    nodes: int
    #: The instructions for each element. Infinite where a tensor is read.
    cost: float
    #: Whether binding can compute it, from weights and constants alone.
    is_known: bool


def free_values(graph: Graph) -> dict[Value, Copy]:
    """The weights and the work on them alone, views, loads, widening casts and cheap masks."""
    found: dict[Value, Copy] = {}
    for node in graph.nodes:
        copy = _copy_of(node, found)
        if copy is not None and copy.nodes <= _MOST_NODES:
            found[node.output] = copy
    return found


def _copy_of(node: Node, found: Mapping[Value, Copy]) -> Copy | None:
    op = node.op
    if isinstance(op, STORED):
        return Copy(1, 0 if op.type.size == 1 else math.inf, True)
    nodes, is_known = 1, bool(node.inputs)
    cost: float = op.facts.cost if isinstance(op, ops.Elementwise) else 0
    for value in node.inputs:
        if copy := found.get(value):
            nodes, cost, is_known = nodes + copy.nodes, cost + copy.cost, is_known and copy.is_known
        else:
            is_known, cost = False, cost if value.type.size == 1 else math.inf
    if is_known and _is_prepared(node):
        return Copy(nodes, cost, True)
    is_mask = cost <= CHEAP and isinstance(op, _MASKING)
    if widens(node) or is_mask or isinstance(op, View | ops.BufferLoad):
        return Copy(nodes, cost, False)
    return None


def _is_prepared(node: Node) -> bool:
    if not isinstance(node.op, _PREPARED) or isinstance(node.op, CONTRACTIONS):
        return False
    type = node.output.type
    read = sum(int(value.type.nbytes) for value in node.inputs)
    return type.is_static and (type.size == 1 or int(type.nbytes) <= read)
