"""Rules for the ops that only need to step over one more axis."""

from __future__ import annotations

from stagec.compiler.transforms.vmap.batch import Batch
from stagec.compiler.transforms.vmap.operands import Operand
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.terms import Term


def elementwise(batch: Batch, op: Op, *operands: Operand) -> Term:
    rank = max(x.rank for x in operands)
    (output,) = batch.make(op, *(x.aligned(rank) for x in operands))
    return output


def on_last_axes(batch: Batch, op: Op, x: Operand, *others: Operand) -> Term:
    """For an op that counts its axes from the end, and whose other operands broadcast to `x`."""
    return x.stacked(batch.size).apply(op, *(other.aligned(x.rank) for other in others))


def on_axis(
    batch: Batch, op: ops.Concat | ops.Scan | ops.Softmax | ops.ArgExtremum, *operands: Operand
) -> Term:
    (output,) = batch.make(op.replace(axis=op.axis + 1), *(x.stacked(batch.size) for x in operands))
    return output


def on_axes(batch: Batch, op: ops.Reduce | ops.Mean | ops.Windows, x: Operand) -> Term:
    return x.term.apply(op.replace(axes=tuple(axis + 1 for axis in op.axes)))


def reshape(batch: Batch, op: ops.Reshape, x: Operand) -> Term:
    return x.term.reshape(batch.size, *op.shape)


def permute(batch: Batch, op: ops.Permute, x: Operand) -> Term:
    return x.term.permute(0, *(axis + 1 for axis in op.axes))


def broadcast(batch: Batch, op: ops.Broadcast, x: Operand) -> Term:
    return x.aligned(len(op.shape)).broadcast(batch.size, *op.shape)


def slice_(batch: Batch, op: ops.Slice, x: Operand) -> Term:
    return x.term.apply(ops.Slice((0, *op.starts), (batch.size, *op.shape), (1, *op.steps)))


def pad(batch: Batch, op: ops.Pad, x: Operand, fill: Operand) -> Term:
    """`Pad` takes one scalar, so a fill for each example is put in afterwards."""
    wider, whole = ops.Pad((0, *op.before), (0, *op.after)), x.stacked(batch.size)
    if not fill.is_batched:
        return whole.apply(wider, fill.term)
    true = whole.make(ops.Constant.scalar(True, DType.bool))
    inside = true.broadcast(*x.shape).apply(op, true.like(False))
    return whole.apply(wider, whole.like(0)).where(inside, fill.aligned(x.rank))
