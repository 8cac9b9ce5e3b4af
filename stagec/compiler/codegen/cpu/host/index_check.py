"""The routine with which host code checks a tensor of run-time indices.

Threads scan the indices in vectors, and only say whether any is bad. A run that fails then looks
for the first bad one, which its error names.
"""

from __future__ import annotations

import enum
import operator
from functools import partial

from stagec.compiler.codegen.builder.builder import Builder, Parameters
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Operand, Val
from stagec.compiler.codegen.cpu.host.routines import fail, has_not_failed
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.interface import Context

#: The indices that one task scans.
_TASK = 1 << 14


class _Word(enum.IntEnum):
    """What the tasks of a scan share."""

    INDICES, COUNT, WRAP, HIGHEST, HAS_BAD = range(5)


def check_indices(
    b: Builder, context: Ptr, code: Val, indices: Ptr, count: Val, wrap: Val, highest: Val
) -> None:
    """Fails the run with `code` unless each index, plus `wrap` if negative, is 0 to `highest`."""
    with b.when(has_not_failed(context)):
        shared = b.stack(DType.int64, len(_Word))
        shared.store_pointer(indices)
        shared[_Word.COUNT], shared[_Word.WRAP], shared[_Word.HIGHEST] = count, wrap, highest
        shared[_Word.HAS_BAD] = 1
        with b.when(count > b.target.lanes(DType.float32)):
            shared[_Word.HAS_BAD] = 0
            _scan(b, context, indices.dtype, shared, count.ceil_divide(_TASK))
        with b.when(shared[_Word.HAS_BAD].ne(0)), b.loop(0, count) as i:
            check_index(b, context, code, indices[i], wrap, highest)


def check_index(
    b: Builder, context: Ptr, code: Operand, index: Val, wrap: Val, highest: Val
) -> None:
    """Like `check_indices`, for a single index. It is short enough to stand in line."""
    with b.when((_margin(index, wrap, highest) < 0) & has_not_failed(context)):
        fail(context, code, index.to(DType.int64))


def _scan(b: Builder, context: Ptr, dtype: DType, shared: Ptr, tasks: Val) -> None:
    parameters: Parameters = [PointerTo(DType.int64), DType.int64, PointerTo()]
    task = b.address_of(b.unit.routine(f"scan_{dtype}", parameters, partial(_scan_task, dtype)))
    pool, scratch = ((context + x).load_pointer() for x in (Context.POOL_STATE, Context.SCRATCH))
    entry = (context + Context.POOL_ENTRY).load_pointer()

    def here() -> None:
        with b.loop(0, tasks) as number:
            b.call(task, shared, number, scratch)

    # A program whose kernels all have one task has no pool.
    is_shared = (tasks > 1) & entry.to_integer().ne(0)
    b.branch(is_shared, lambda: b.call(entry, pool, task, shared, tasks, scratch, 0), here)


def _scan_task(dtype: DType, b: Builder, shared: Ptr, task: Val, scratch: Ptr) -> None:
    """The last vector overlaps the one before it, so there must be a vector of indices at least."""
    indices, width = shared.load_pointer(dtype), b.target.lanes(DType.float32)
    wrap, highest = shared[_Word.WRAP], shared[_Word.HIGHEST]
    last = (task * _TASK + _TASK).minimum(shared[_Word.COUNT]) - width

    def margins(start: Val) -> Val:
        return _margin((indices + start).load(width), wrap, highest)

    (signs,) = b.fold(task * _TASK, last, [margins(last)], lambda i, x: [x[0] | margins(i)], width)
    with b.when(signs.fold(operator.or_) < 0):
        shared[_Word.HAS_BAD] = 1


def _margin(index: Val, wrap: Val, highest: Val) -> Val:
    """A number that is negative just if `index` is out of range."""
    position = index.to(DType.int64)
    if index.dtype.is_signed:
        position = position + (position < 0).select(wrap, 0)
    return position | (highest - position)
