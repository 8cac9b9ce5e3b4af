"""The routines through which host code launches kernels and checks indices."""

from __future__ import annotations

from stagec.compiler.codegen.builder.core import Builder, Parameters
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dtypes import DType
from stagec.runtime.program import Context

WORDS = PointerTo(DType.int64)


def is_healthy(context: Ptr) -> Val:
    """Whether nothing has failed in this run."""
    return context[Context.FAILED_CHECK].eq(0)


def launch(b: Builder, context: Ptr, number: int, kernel: Ptr, arguments: Ptr, tasks: Val) -> None:
    """Runs a kernel's tasks: one on this thread, more on the pool."""
    types: Parameters = [WORDS, DType.int64, PointerTo(), WORDS, DType.int64]
    b.call(b.unit.routine("launch", types, _launch), context, number, kernel, arguments, tasks)


def _launch(b: Builder, context: Ptr, number: Val, kernel: Ptr, arguments: Ptr, tasks: Val) -> None:
    def word(name: Context) -> Ptr:
        return (context + name).load_pointer()

    with b.when(is_healthy(context) & (tasks > 0)):
        _observe(b, context, number, arguments)
        scratch = word(Context.SCRATCH)
        with b.when(tasks.eq(1)):
            b.call(kernel, arguments, 0, scratch)
        with b.when(tasks > 1):
            pool, stride = word(Context.POOL_STATE), context[Context.SCRATCH_STRIDE]
            b.call(word(Context.POOL_ENTRY), pool, kernel, arguments, tasks, scratch, stride)
        _observe(b, context, -1, arguments)


def call_host(b: Builder, context: Ptr, launch: int, check: int, arguments: Ptr) -> None:
    """Calls back a host reference. The run has failed unless that says otherwise."""
    with b.when(is_healthy(context)):
        _observe(b, context, launch, arguments)
        with b.when(is_healthy(context)):  # The observer may have failed.
            context[Context.FAILED_CHECK] = check + 1
            b.call((context + Context.HOST).load_pointer(), check, arguments + 1)
        _observe(b, context, -1, arguments)


def _observe(b: Builder, context: Ptr, event: Val | int, arguments: Ptr) -> None:
    with b.when(context[Context.OBSERVER].ne(0)):
        b.call((context + Context.OBSERVER).load_pointer(), event, arguments)


def check_indices(
    b: Builder, context: Ptr, number: int, indices: Ptr, count: Val, wrap: Val, highest: Val
) -> None:
    """Fails the run unless each index, plus `wrap` if it is negative, is from 0 to `highest`."""
    types: Parameters = [WORDS, DType.int64, PointerTo(indices.dtype), *[DType.int64] * 3]
    routine = b.unit.routine(f"check_{indices.dtype}", types, _check_indices)
    b.call(routine, context, number + 1, indices, count, wrap, highest)


def _check_indices(
    b: Builder, context: Ptr, code: Val, indices: Ptr, count: Val, wrap: Val, highest: Val
) -> None:
    with b.when(is_healthy(context)), b.loop(0, count) as i:
        position = index = indices[i].to(DType.int64)
        if indices.dtype.is_signed:
            position = (index < 0).select(index + wrap, index)
        with b.when(((position < 0) | (position > highest)) & is_healthy(context)):
            context[Context.FAILED_CHECK] = code
            context[Context.BAD_INDEX] = index
