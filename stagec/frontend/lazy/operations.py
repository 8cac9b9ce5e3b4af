"""Records ops on concrete tensors as pending values, and runs those that cannot wait."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from numbers import Number

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.frontend.lazy import pending
from stagec.frontend.lazy.evaluation import compute, run_op
from stagec.frontend.lazy.values import LazyValue, common_device
from stagec.frontend.tensor import Tensor, concrete, lazy_tensor, placeless
from stagec.ir import ops
from stagec.ir.op import Op
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import copy_of, is_writable, on_host, overlap
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static


def realize(*tensors: object) -> None:
    """Computes pending tensors together in one program, which does their common work once.

    They may nest in tuples, lists, dicts, named tuples and dataclasses. Beside tensors or arrays
    there may be None and numbers, as in the results of a model. Anything else raises
    `InvalidTypeError`, since it may hide tensors that would stay pending.
    """
    tree, leaves = trees.flatten(tensors, is_array, wrappers=1)
    branches = [part for part in trees.walk(tree) if type(part) is trees.Branch]
    others = [x.value for branch in branches for x in branch.children if isinstance(x, Static)]
    for other in others:
        if other is not None and not (leaves and isinstance(other, Number | np.bool_)):
            raise InvalidTypeError(
                f"realize takes tensors, not {reprlib.repr(other)}; they may nest in tuples, "
                "lists, dicts, named tuples and dataclasses"
            )
    compute([x._as_lazy() for x in leaves if isinstance(x, Tensor) and x.is_pending])


def record(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The outputs of `op` on concrete tensors. Those that it writes change at once."""
    if type(op) is ops.Constant:
        array = op.evaluate()
        return (lazy_tensor(LazyValue((op.type.dtype, array.shape), array)),)
    if type(op) is ops.BufferLoad:
        return (operands[0]._present_value(),)
    if op.written_operands or op.graphs:
        return _run_now(op, operands)
    values, given, reads_shared = [], [], False
    for operand in operands:
        values.append(lazy := operand._as_lazy())
        given.append(lazy.fixed_type)
        reads_shared = reads_shared or (lazy.array is not None and operand.is_shared)
    # The type rule of an extension op may be edited, so its answers are not cached.
    infer = pending.infer.__wrapped__ if isinstance(op, ops.Foreign) else pending.infer
    fixed_types = infer(op, tuple(given))
    if len(fixed_types) != 1:
        return _run_now(op, operands)
    lazy = pending.apply(op, values, fixed_types[0])
    if reads_shared and lazy.array is None:
        compute([lazy])
    return (lazy_tensor(lazy),)


def _with_starts_as_operands(
    op: ops.BufferStore, operands: Sequence[Tensor]
) -> tuple[Op, Sequence[Tensor]]:
    """The same store with its starts as operands, so that one program serves every position."""
    buffer, x = operands[:2]
    if op.dynamic_axes or not x.size:
        return op, operands
    axes = [a for a, step in enumerate(op.steps) if step == 1 and x.shape[a] < buffer.shape[a]]
    starts = tuple(0 if axis in axes else start for axis, start in enumerate(op.starts))
    positions = [lazy_tensor(pending.position(int(op.starts[axis]))) for axis in axes]
    return ops.BufferStore(starts, op.steps, tuple(axes)), [buffer, x, *positions]


def _run_now(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs an op that cannot stay pending: it writes, has a body, or has not just one output."""
    if isinstance(op, ops.BufferStore):
        op, operands = _with_starts_as_operands(op, operands)
    values = [operand._as_lazy() for operand in operands]
    device, varying = common_device(values), {size for x in values for size in x.varying}
    del values  # A write must not find them in use.
    if isinstance(device, Accelerator):
        # Pending operands that have no device yet are computed on that GPU too.
        operands = [
            x._placed(device) if x.is_pending and position not in op.written_operands else x
            for position, x in enumerate(operands)
        ]
    compute([operand._as_lazy() for operand in operands if operand.is_pending])
    arrays = [operand._memory() for operand in operands]
    for position in op.written_operands:
        buffer = operands[position]._writable_memory()
        if not is_writable(buffer):
            raise InvalidValueError("the tensor shares read-only memory; write to a copy of it")
        arrays[position] = buffer
        for other, array in enumerate(arrays):
            if other != position and overlap(buffer, array):
                arrays[other] = copy_of(array)
    results = run_op(op, arrays, device or HOST, varying)
    return tuple(concrete(x) if device else placeless(on_host(x)) for x in results)
