"""Records ops on concrete tensors as pending cells, and runs those that cannot wait."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stagec.errors import InvalidValueError, user_location
from stagec.frontend.lazy.cells import Cell, Layout, common_device
from stagec.frontend.lazy.evaluation import check_indices, compute
from stagec.frontend.lazy.pieces import run_op
from stagec.frontend.tensor import Tensor, concrete, holding, placeless
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.types import HOST, Accelerator, TensorType
from stagec.runtime.calling import trees
from stagec.runtime.placement import copy_of, copy_to, is_writable, on_host, overlap

#: A pending chain is computed once it is between this long and twice as long.
_LONG_CHAIN = 192
#: A pending chain is computed once it keeps this many bytes, and eight times those of its end.
_MANY_BYTES = 256 << 20


def realize(*tensors: object) -> None:
    """Computes pending tensors in one program. They may be nested; all else is left alone."""
    _, leaves = trees.flatten(tensors, lambda value: isinstance(value, Tensor), wrappers=1)
    compute([tensor._as_cell() for tensor in leaves if tensor.is_pending])


def record(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The outputs of `op` on concrete tensors. Those that it writes change at once."""
    if isinstance(op, ops.Constant):
        array = op.evaluate()
        return (holding(Cell((op.type.dtype, array.shape), array)),)
    if isinstance(op, ops.BufferLoad):
        return (operands[0]._present_value(),)
    if op.written_operands or op.graphs:
        return _run_now(op, operands)
    cells = [operand._as_cell() for operand in operands]
    infer = _infer.__wrapped__ if isinstance(op, ops.Foreign) else _infer  # Its rule may change.
    layouts = infer(op, tuple([cell.layout for cell in cells]))
    if len(layouts) != 1:
        return _run_now(op, operands)
    cell = _slice(op, cells[0]) if isinstance(op, ops.Slice) else _pending(op, cells, layouts[0])
    if cell.array is None and (_is_due(cell) or any(operand.is_shared for operand in operands)):
        compute([cell])
    return (holding(cell),)


@lru_cache(maxsize=4096)
def _infer(op: Op, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    node = Node(op, [Value(TensorType(*layout)) for layout in layouts])
    return tuple((output.dtype, tuple(map(int, output.shape))) for output in node.outputs)


def _pending(op: Op, operands: Sequence[Cell], layout: Layout) -> Cell:
    cell = Cell.pending(op, operands, layout)
    if isinstance(op, ops.Indexed):
        cell.location = user_location()
        check_indices(cell)
    return cell


def _is_due(cell: Cell) -> bool:
    """Whether the chain that ends in `cell` should not grow any further.

    A long chain is cut at its op with the largest key. Its pieces thus begin at the same point of
    the loop that makes it, and one program serves them all.
    """
    if cell.depth >= _LONG_CHAIN:
        return cell.op.key == cell.landmark or cell.depth >= 2 * _LONG_CHAIN
    return cell.held_bytes > _MANY_BYTES and cell.held_bytes > 8 * cell.nbytes


def _slice(op: ops.Slice, source: Cell) -> Cell:
    """A slice whose starts are operands, so that `x[i]` is one program for every `i`."""
    dtype, extents = source.layout
    sizes = tuple(map(int, op.shape))
    if 0 in sizes:
        empty = np.empty(sizes, dtype.dtype)
        return Cell((dtype, sizes), copy_to(empty, source.device or HOST), source.device)
    spans = tuple((size - 1) * abs(step) + 1 for size, step in zip(sizes, op.steps, strict=True))
    offsets = tuple(span - 1 if step < 0 else 0 for span, step in zip(spans, op.steps, strict=True))
    axes = tuple(axis for axis, span in enumerate(spans) if span != extents[axis])
    if axes:
        starts = [_position(int(op.starts[axis]) - offsets[axis]) for axis in axes]
        window = ops.DynamicSlice(axes, tuple(spans[axis] for axis in axes))
        source = Cell.pending(window, [source, *starts], (dtype, spans))
        if all(step == 1 for step in op.steps):
            return source
    return Cell.pending(ops.Slice(offsets, sizes, op.steps), [source], (dtype, sizes))


def _position(index: int) -> Cell:
    return Cell((DType.int64, ()), np.array(index, np.int64))


def _with_starts_as_operands(
    op: ops.BufferStore, operands: Sequence[Tensor]
) -> tuple[Op, Sequence[Tensor]]:
    """The same store, as one that serves for every place of its window."""
    buffer, x = operands[:2]
    if op.dynamic_axes or not x.size:
        return op, operands
    axes = [a for a, step in enumerate(op.steps) if step == 1 and x.shape[a] < buffer.shape[a]]
    starts = tuple(0 if axis in axes else start for axis, start in enumerate(op.starts))
    positions = [holding(_position(int(op.starts[axis]))) for axis in axes]
    return ops.BufferStore(starts, op.steps, tuple(axes)), [buffer, x, *positions]


def _run_now(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if isinstance(op, ops.BufferStore):
        op, operands = _with_starts_as_operands(op, operands)
    device = common_device([operand._as_cell() for operand in operands])
    if isinstance(device, Accelerator):
        # What is still without a device is then computed there too.
        operands = [
            x._placed(device) if x.is_pending and position not in op.written_operands else x
            for position, x in enumerate(operands)
        ]
    compute([operand._as_cell() for operand in operands if operand.is_pending])
    arrays = [operand._memory() for operand in operands]
    for position in op.written_operands:
        buffer = operands[position]._writable_memory()
        if not is_writable(buffer):
            raise InvalidValueError("the tensor shares read-only memory; write to a copy of it")
        arrays = [
            buffer if i == position else copy_of(array) if overlap(buffer, array) else array
            for i, array in enumerate(arrays)
        ]
    results = run_op(op, arrays, device or HOST)
    return tuple(concrete(x) if device else placeless(on_host(x)) for x in results)
