"""Expands composite ops, and brings the rest into the forms that the kernel generators cover."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.passes.channels_last import keep_channels_last
from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.compiler.passes.scatter_totals import scatter_in, totals_dtype
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Composite
from stagec.ir.ops.convolution import Sliding
from stagec.ir.ops.reductions import identity_of
from stagec.ir.terms import Term

#: A kernel may have to read every part of a concat for each element, so wide ones become trees.
_MOST_CONCAT_PARTS = 8


def decompose(entry: Graph) -> Graph:
    """Leaves no composite, no matmul of narrow dtypes, and no op on statically empty tensors."""
    expanded = rewrite(rewrite(entry, _expand), _legalize)
    has_images = any(isinstance(node.op, Sliding | ops.WinogradConv) for node in entry.all_nodes())
    return keep_channels_last(expanded) if has_images else expanded


def _expand(rewriter: Rewriter, node: Node) -> Term | Sequence[Term] | None:
    """A parsed module may come from a later step. What that step decided is decided afresh."""
    match node.op:
        case Composite():
            return node.op.decompose(*rewriter.operands(node))
        case ops.Kernel(body, prefix, ties) | ops.Prepare(body, prefix, ties):
            call = ops.Call(rewriter.successors[body], prefix, ties)
            return rewriter.make(call, *rewriter.operands(node))
        case ops.PackedMatMul(columns):
            left, panels = rewriter.operands(node)
            return left @ _unpack(panels, columns).cast(left.dtype)
    return None


def _unpack(panels: Term, columns: int) -> Term:
    *batch, count, depth, width = panels.shape
    rows = panels.permute(*range(len(batch)), len(batch) + 1, len(batch), len(batch) + 2)
    rows = rows.reshape(*batch, depth, dims.multiply(count, width))
    return rows.apply(ops.Slice((0,) * rows.rank, (*batch, depth, columns), (1,) * rows.rank))


def _legalize(rewriter: Rewriter, node: Node) -> Term | Sequence[Term] | None:
    op, operands = node.op, rewriter.operands(node)
    if not operands or op.graphs or len(node.outputs) != 1:
        return None
    x, output = operands[0], node.output

    def filled(number: float) -> Term:
        return x.make(ops.Constant.scalar(number, output.dtype)).broadcast(*output.shape)

    match op:
        case ops.Scatter(_, "add" | "multiply") if (wide := totals_dtype(node)) is not x.dtype:
            return scatter_in(wide, op, *operands)
        case ops.Indexed():  # Its indices are checked, however little it reads.
            return None
        case _ if 0 in output.shape:
            return filled(0)
        case ops.Reduce(reducer) if 0 in x.shape:
            return filled(identity_of(reducer, x.dtype))
        case ops.Reduce(reducer, axes) if not isinstance(op, ops.PartialReduce):
            long_axes = [axis for axis in axes if x.shape[axis] != 1]
            return x.reduce(reducer, *long_axes) if long_axes else x
        case ops.Pad() if 0 in x.shape:
            return operands[1].broadcast(*output.shape)
        case ops.Concat(axis):
            return _concat([part for part in operands if 0 not in part.shape], axis)
        case ops.MatMul():
            return filled(0) if x.shape[-1] == 0 else _matmul(*operands)
    return None


def _concat(parts: Sequence[Term], axis: int) -> Term:
    while len(parts) > _MOST_CONCAT_PARTS:
        starts = range(0, len(parts), _MOST_CONCAT_PARTS)
        parts = [_concat(parts[start : start + _MOST_CONCAT_PARTS], axis) for start in starts]
    return parts[0].apply(ops.Concat(axis), *parts[1:])


def _matmul(left: Term, right: Term) -> Term:
    dtype = left.dtype
    wide = DType.int32 if dtype.is_integer and dtype.itemsize < 4 else dtype.widened
    left, right = left.cast(wide), right.cast(wide)
    if right.shape[-1] == 1 and dims.always_equal(left.shape[-1], right.shape[-2]):
        # One column would fill a single lane of each register tile.
        row = right.reshape(*right.shape[:-2], 1, right.shape[-2])
        return (left * row).reduce("sum", -1).cast(dtype)
    return (left @ right).cast(dtype)
