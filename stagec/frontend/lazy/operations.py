"""Records ops on concrete tensors as pending cells, and runs those that cannot wait."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.errors import InvalidValueError
from stagec.frontend.lazy import pending
from stagec.frontend.lazy.cells import Cell, common_device
from stagec.frontend.lazy.evaluation import compute
from stagec.frontend.lazy.pieces import run_op
from stagec.frontend.tensor import Tensor, concrete, holding, placeless
from stagec.ir import ops
from stagec.ir.op import Op
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.calling import trees
from stagec.runtime.placement import copy_of, is_writable, on_host, overlap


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
    # The rule of an extension op may change.
    infer = pending.infer.__wrapped__ if isinstance(op, ops.Foreign) else pending.infer
    layouts = infer(op, tuple([cell.layout for cell in cells]))
    if len(layouts) != 1:
        return _run_now(op, operands)
    cell = pending.apply(op, cells, layouts[0])
    if cell.array is None and any(operand.is_shared for operand in operands):
        compute([cell])
    return (holding(cell),)


def _with_starts_as_operands(
    op: ops.BufferStore, operands: Sequence[Tensor]
) -> tuple[Op, Sequence[Tensor]]:
    """The same store, as one that serves for every place of its window."""
    buffer, x = operands[:2]
    if op.dynamic_axes or not x.size:
        return op, operands
    axes = [a for a, step in enumerate(op.steps) if step == 1 and x.shape[a] < buffer.shape[a]]
    starts = tuple(0 if axis in axes else start for axis, start in enumerate(op.starts))
    positions = [holding(pending.position(int(op.starts[axis]))) for axis in axes]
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
