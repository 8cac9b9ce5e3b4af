"""Rules for run-time indices and buffers. The ops keep their indices, and so their checks."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.transforms.vmap.batch import Batch, Operand, batched, move_axis, select
from stagec.errors import InvalidValueError
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.indices import replace_axis
from stagec.ir.ops.terms import Term


def gather(batch: Batch, op: ops.Gather, x: Operand, *indices: Operand) -> Term:
    if not any(index.is_batched for index in indices):
        return x.term.apply(ops.Gather(op.axis + 1), *(index.term for index in indices))
    examples, *own = _with_example_numbers(batch, indices)
    if x.is_batched:
        picked = move_axis(x.term, 0, op.axis).apply(op, examples, *own)
    else:
        picked = x.term.apply(op, *own)
    return move_axis(picked, op.axis, 0)


def scatter(batch: Batch, op: ops.Scatter, x: Operand, updates: Operand, *indices: Operand) -> Term:
    target, values = x.stacked(batch.size), updates.stacked(batch.size)
    if not any(index.is_batched for index in indices):
        return target.apply(op.replace(axis=op.axis + 1), values, *(i.term for i in indices))
    target, values = move_axis(target, 0, op.axis), move_axis(values, 0, op.axis)
    return move_axis(target.apply(op, values, *_with_example_numbers(batch, indices)), op.axis, 0)


def _with_example_numbers(batch: Batch, indices: Sequence[Operand]) -> list[Term]:
    """An index for the axis of the examples, and then `indices`, shaped to broadcast together."""
    rank = max(index.rank for index in indices)
    (numbers,) = batch.make(ops.Iota(batch.size))
    masked = map(batch.masked_indices, indices)
    return [index.aligned(rank) for index in (batched(numbers), *masked)]


def dynamic_slice(batch: Batch, op: ops.DynamicSlice, x: Operand, *starts: Operand) -> Term:
    own_starts = [batch.masked_indices(start).aligned(x.rank) for start in starts]
    return x.stacked(batch.size).apply(op.map_axes(lambda axis: axis + 1), *own_starts)


def buffer_load(batch: Batch, op: ops.BufferLoad, buffer: Operand) -> Term:
    assert buffer.axis is not None
    return move_axis(buffer.term.apply(op), buffer.axis, 0)


def buffer_store(
    batch: Batch, op: ops.BufferStore, buffer: Operand, x: Operand, *starts: Operand
) -> Sequence[Operand]:
    """An inactive example writes back what its window holds."""
    axis = _mapped_axis(batch, buffer)
    if batch.active is not None:
        x = select(batch.active, x, _window(batch, op, buffer, x, starts))

    def placed(operand: Operand) -> Term:
        if not operand.is_batched and not operand.rank:
            return operand.term
        leading = operand if operand.is_batched else batched(operand.stacked(1))
        return move_axis(leading.aligned(x.rank), 0, axis)

    store = ops.BufferStore(
        (*op.starts[:axis], 0, *op.starts[axis:]),
        (*op.steps[:axis], 1, *op.steps[axis:]),
        tuple(other + 1 if other >= axis else other for other in op.dynamic_axes),
    )
    values = move_axis(x.stacked(batch.size), 0, axis)
    own_starts = [placed(batch.masked_indices(start)) for start in starts]
    batch.make(store, buffer.term, values, *own_starts)
    return ()


def buffer_scatter(
    batch: Batch, op: ops.BufferScatter, buffer: Operand, updates: Operand, *indices: Operand
) -> Sequence[Operand]:
    """The indexed axes must be adjacent, so every axis up to that of the examples is indexed."""
    axis, end = _mapped_axis(batch, buffer), op.axis + len(indices)
    if batch.active is not None:
        contents = batched(buffer_load(batch, ops.BufferLoad(), buffer))
        held = batched(gather(batch, ops.Gather(op.axis), contents, *indices))
        updates = select(batch.active, updates, held)
    # The axes before the indexed ones, and those from there to the examples, are indexed in full.
    earlier, later = buffer.shape[: op.axis], buffer.shape[end:axis]
    index_rank = updates.rank - buffer.rank + len(indices)  # Of the indices, broadcast together.
    rank = len(earlier) + index_rank + len(later)

    def positions(size: Size, trailing_axes: int) -> Term:
        (numbers,) = batch.make(ops.Iota(size))
        return numbers.reshape(size, *[1] * trailing_axes)

    def padded_index(index: Operand) -> Term:
        term = batch.masked_indices(index).aligned(len(earlier) + index_rank)
        return term.reshape(*term.shape, *[1] * len(later))

    every_axis = [
        *(positions(size, rank - 1 - a) for a, size in enumerate(earlier)),
        *map(padded_index, indices),
        *(positions(size, len(later) - 1 - a) for a, size in enumerate(later)),
    ]
    every_axis.insert(axis, positions(batch.size, rank))
    batch.make(ops.BufferScatter(0), buffer.term, updates.stacked(batch.size), *every_axis)
    return ()


def _mapped_axis(batch: Batch, buffer: Operand) -> int:
    if buffer.axis is None:
        raise InvalidValueError(
            f"the examples of a vmap would write differently to one {buffer.term.value.type} "
            "buffer that is not mapped, since the value, its place, or a branch or loop around "
            "the write depends on the example; give the buffer an axis in in_axes, or return the "
            "values and write them outside the vmap",
            batch.location,
        )
    return buffer.axis


def _window(
    batch: Batch, op: ops.BufferStore, buffer: Operand, x: Operand, starts: Sequence[Operand]
) -> Operand:
    """What each example's buffer holds where `op` would write `x`."""
    sizes = x.shape
    for axis in op.dynamic_axes:
        sizes = replace_axis(sizes, axis, buffer.shape[axis])
    held = buffer_load(batch, ops.BufferLoad(), buffer)
    held = held.apply(ops.Slice((0, *op.starts), (batch.size, *sizes), (1, *op.steps)))
    if starts:
        moving = ops.DynamicSlice(op.dynamic_axes, tuple(x.shape[a] for a in op.dynamic_axes))
        held = dynamic_slice(batch, moving, batched(held), *starts)
    return batched(held)
