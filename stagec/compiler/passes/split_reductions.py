"""Cuts a long reduction with few rows into parts that threads can share.

The parts follow from the shape alone, so the result is the same for every thread count.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.terms import Term

#: With this many rows, the threads can share those instead.
_ENOUGH_ROWS = 8
_FEWEST_ELEMENTS = 1 << 17
_MOST_PARTS = 16
#: A part reads at least this many elements, and folds at least this many into each of its results.
_PART_ELEMENTS = 1 << 15
_PART_TERMS = 64


def split_reductions(entry: Graph) -> Graph:
    """Turns each such reduction into a partial one, and a short one that joins the parts."""
    chosen = {node for graph in entry.reachable() for node in _worth_splitting(graph)}

    def split(rewriter: Rewriter, node: Node) -> Term | None:
        if node not in chosen:
            return None
        assert isinstance(node.op, ops.Reduce)
        (x,), reducer, axes = rewriter.operands(node), node.op.reducer, node.op.axes
        axis, block = _cut(x.shape, axes)
        parts = x.widen().apply(ops.PartialReduce(reducer, axes, axis, block))
        return parts.reduce(reducer, axis).cast(x.dtype)

    return rewrite(entry, split) if chosen else entry


def _worth_splitting(graph: Graph) -> list[Node]:
    found = [node for node in graph.nodes if _is_long(node)]
    readers = graph.readers() if found else {}
    # Splitting would break up the one kernel of a softmax or a norm, which must surely be large.
    return [
        node
        for node in found
        if dims.bounds(node.inputs[0].type.size)[0] >= _FEWEST_ELEMENTS
        or not is_broadcast_later(node.output, readers)
    ]


def _is_long(node: Node) -> bool:
    op = node.op
    # Parts of a product could overflow and underflow where the whole does neither.
    if not isinstance(op, ops.Reduce) or isinstance(op, ops.PartialReduce) or op.reducer == "prod":
        return False
    (x,) = node.inputs
    rows = dims.product(node.output.shape[: max(op.axes, default=0)])
    if dims.bounds(rows)[1] >= _ENOUGH_ROWS or dims.bounds(x.type.size)[1] < _FEWEST_ELEMENTS:
        return False
    axis, block = _cut(x.shape, op.axes)
    return dims.bounds(dims.ceil_divide(x.shape[axis], block))[1] > 1


def is_broadcast_later(result: Value, readers: Mapping[Value, Sequence[Node]]) -> bool:
    """Whether elementwise ops broadcast `result`, or something that they make of it."""
    pending, seen = [result], set()
    while pending:
        for node in readers[pending.pop()]:
            if isinstance(node.op, ops.Pointwise | ops.Cast | ops.Reshape) and node not in seen:
                if node.output.type.size != result.type.size:
                    return True
                seen.add(node)
                pending.append(node.output)
    return False


def _cut(shape: Shape, axes: Sequence[int]) -> tuple[int, Size]:
    """The outermost of `axes` that can give every part a share, and the length of a part."""
    axis = max(axes, key=lambda axis: min(dims.bounds(shape[axis])[1], _MOST_PARTS))
    others = [other for other in range(len(shape)) if other != axis]
    elements = dims.product(shape[other] for other in others)
    terms = dims.product(shape[other] for other in others if other in axes)
    for_few_parts = dims.ceil_divide(shape[axis], _MOST_PARTS)
    for_enough_elements = dims.ceil_divide(_PART_ELEMENTS, dims.maximum(elements, 1))
    for_enough_terms = dims.ceil_divide(_PART_TERMS, dims.maximum(terms, 1))
    return axis, reduce(dims.maximum, (1, for_few_parts, for_enough_elements, for_enough_terms))
