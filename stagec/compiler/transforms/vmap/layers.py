"""Rules for matmul, convolution, pooling and attention. A shared weight is never repeated."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.transforms.vmap.batch import Batch
from stagec.compiler.transforms.vmap.operands import Operand
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Value
from stagec.ir.op import Composite, Op
from stagec.ir.terms import Term
from stagec.ir.types import TensorType


def matmul(batch: Batch, op: ops.MatMul, left: Operand, right: Operand) -> Term:
    """A shared matrix times each example's column is turned around, to make the examples rows."""
    rank = max(left.rank, right.rank)
    if not left.is_batched and right.shape[-1] == 1:
        return (right.aligned(rank).transpose() @ left.term.transpose()).transpose()
    return left.aligned(rank) @ right.aligned(rank)


def decomposed(batch: Batch, op: Composite, *operands: Operand) -> Term:
    """Batches the ops that define a composite."""
    definition = Graph(op.name, [TensorType(x.term.dtype, x.shape) for x in operands])

    def emit(part: Op, inputs: Sequence[Value]) -> Value:
        return definition.add(part, inputs, batch.location).output

    terms = [Term(emit, parameter) for parameter in definition.parameters]
    definition.results = (op.decompose(*terms).value,)
    (output,) = batch.inline(definition, operands, batch.active)
    return output.stacked(batch.size)


def sliding(batch: Batch, op: ops.Conv2d | ops.Pool2d, x: Operand, *filters: Operand) -> Term:
    """The examples become more images, unless each has its own filters."""
    if any(operand.is_batched for operand in filters):
        return decomposed(batch, op, x, *filters)
    images = _merged(batch, x, x.shape[0], 4)
    return _split(batch, images.apply(op, *(operand.term for operand in filters)), x.shape[0])


def attention(
    batch: Batch, op: ops.Attention, q: Operand, k: Operand, v: Operand, *optional: Operand
) -> Term:
    """The examples become more batch rows of one attention."""
    rows = q.shape[0]

    def merged(x: Operand, rank: int) -> Term:
        return x.term if _fits_all_rows(x, rank) else _merged(batch, x, rows, rank)

    if _fits_all_rows(k, 4) and _fits_all_rows(v, 4):
        operands = [k.term, v.term]
    else:
        operands = [_merged(batch, x, rows, 4) for x in (k, v)]
    if op.has_mask:
        operands.append(merged(optional[0], 4))
    if op.has_length:
        operands.append(merged(batch.harmless(optional[-1]), 1))
    return _split(batch, _merged(batch, q, rows, 4).apply(op, *operands), rows)


def _fits_all_rows(x: Operand, rank: int) -> bool:
    """Whether `x` is shared, and broadcasts along the first of `rank` axes."""
    return not x.is_batched and (x.rank < rank or x.shape[0] == 1)


def _merged(batch: Batch, x: Operand, rows: Size, rank: int) -> Term:
    """`x` with `rank` axes, the first of which holds `rows` rows for each example in turn."""
    rest = ((1,) * (rank - x.rank) + x.shape)[1:]
    every_row = x.aligned(rank).broadcast(batch.size, rows, *rest)
    return every_row.reshape(dims.multiply(batch.size, rows), *rest)


def _split(batch: Batch, merged: Term, rows: Size) -> Term:
    return merged.reshape(batch.size, rows, *merged.shape[1:])
