"""Cuts a long reduction with few rows into parts that threads can share.

The parts follow from the shape alone, so the result is the same for every thread count.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, reduce

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.ops.terms import Term

#: With this many rows, the threads can share those instead.
_ENOUGH_ROWS = 64
_FEWEST_ELEMENTS = 1 << 17
_MOST_PARTS = 64
#: A part reads at least this many elements, and folds at least this many into each of its results.
_PART_ELEMENTS = 1 << 15
_PART_TERMS = 64
#: Splitting breaks up the one kernel of a softmax or a norm, which finds each row in the cache
#: after its first pass. That pays only for fewer rows than this, or for rows beyond the cache.
_VERY_FEW_ROWS = 8
_UNCACHED_ROW = 1 << 18


def split_reductions(entry: Graph) -> Graph:
    """Turns each such reduction into a partial one, and a short one that joins the parts."""
    readers = cache(Graph.readers)

    def split(rewriter: Rewriter, node: Node) -> Term | None:
        if not _is_long(node):
            return None
        is_statistic = is_broadcast_later(node.output, readers(rewriter.old))
        if is_statistic and not _is_worth_more_passes(node):
            return None
        assert isinstance(node.op, ops.Reduce)
        (x,), reducer, axes = rewriter.operands(node), node.op.reducer, node.op.axes
        axis, block = _cut(x.shape, axes)
        parts = x.widen().apply(ops.PartialReduce(reducer, axes, axis, block))
        result = parts.reduce(reducer, axis).cast(x.dtype)
        # A kernel that joined the parts itself would again have only a task for each row.
        return result.apply(ops.Stored()) if is_statistic else result

    return rewrite(entry, split) if any(map(_is_long, entry.all_nodes())) else entry


def _rows(node: Node) -> Size:
    """The number of results whose elements lie apart: those of the axes before the last reduced."""
    assert isinstance(node.op, ops.Reduce)
    return dims.product(node.output.shape[: max(node.op.axes, default=0)])


def _is_long(node: Node) -> bool:
    op = node.op
    # Parts of a product could overflow and underflow where the whole does neither.
    if not isinstance(op, ops.Reduce) or isinstance(op, ops.PartialReduce) or op.reducer == "prod":
        return False
    (x,), (fewest, most) = node.inputs, dims.bounds(_rows(node))
    # The rows of a sum down columns count images or sequences, and a dim of those is often 1.
    has_columns = dims.product(x.shape[max(op.axes, default=0) + 1 :]) != 1
    rows = fewest if has_columns else most
    if rows >= _ENOUGH_ROWS or dims.bounds(x.type.size)[1] < _FEWEST_ELEMENTS:
        return False
    axis, block = _cut(x.shape, op.axes)
    return dims.bounds(dims.ceil_divide(x.shape[axis], block))[1] > 1


def _is_worth_more_passes(node: Node) -> bool:
    """Whether a softmax or a norm is sure to gain by a kernel for each pass."""
    rows, elements = dims.bounds(_rows(node))[1], dims.bounds(node.inputs[0].type.size)[0]
    return elements >= (_FEWEST_ELEMENTS if rows < _VERY_FEW_ROWS else rows * _UNCACHED_ROW)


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
    in_row = [other for other in others if other in axes or other > max(axes)]
    elements = dims.product(shape[other] for other in in_row)
    terms = dims.product(shape[other] for other in others if other in axes)
    for_few_parts = dims.ceil_divide(shape[axis], _MOST_PARTS)
    for_enough_elements = dims.ceil_divide(_PART_ELEMENTS, dims.maximum(elements, 1))
    for_enough_terms = dims.ceil_divide(_PART_TERMS, dims.maximum(terms, 1))
    return axis, reduce(dims.maximum, (1, for_few_parts, for_enough_elements, for_enough_terms))
