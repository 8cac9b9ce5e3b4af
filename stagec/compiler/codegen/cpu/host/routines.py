"""The routines with which host code launches kernels and polls for signals.

A program that may run long calls back into Python between its kernels, so that Ctrl-C can end it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Operand, Val
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.runtime import steps
from stagec.runtime.cpu.interface import Context, Failure
from stagec.runtime.program import Launch

_POLL_NANOSECONDS = 50_000_000
#: Reading the clock takes longer than a small kernel, so this many of them share one reading.
_SMALL_PER_READING = 256
#: The most operations and bytes of a small kernel, and of a run that is too short to poll.
_SMALL_KERNEL = 1 << 16
_SHORT_RUN = 1 << 26


def has_not_failed(context: Ptr) -> Val:
    """Whether every check of this run has passed so far."""
    return context[Context.FAILED_CHECK].eq(0)


def fail(context: Ptr, code: Operand, number: Operand = 0) -> None:
    """Ends the run with a `Failure`, or with one more than the number of a check."""
    context[Context.FAILED_CHECK], context[Context.BAD_INDEX] = code, number


def blame(b: Builder, context: Ptr, check: int) -> None:
    """Makes a failure to compute or allocate a size one of this check, whose number is its cause.

    The cause is the bytes for which there was no memory, or else the `Failure`.
    """
    b.call_routine("blame", _blame, context, b.index(check + 1))


def _blame(b: Builder, context: Ptr, code: Val) -> None:
    failure = context[Context.FAILED_CHECK]
    with b.when(failure <= Failure.OVERFLOW):
        cause = failure.eq(Failure.NO_MEMORY).select(context[Context.BAD_INDEX], failure)
        fail(context, code, cause)


def leave_unoptimized(unit: Unit) -> None:
    """Marks the latest function, which takes little of a run. LLVM then takes a third as long."""
    function = unit.body.operations[len(unit.body.operations) - 1]
    for name in ("no_inline", "optimize_none"):
        function.attributes[name] = unit.attribute("unit")


def call_unoptimized(b: Builder, name: str, body: Callable[..., None], *arguments: Any) -> None:
    """`Builder.call_routine`, for a routine that takes little of a run."""
    count = len(b.unit.body.operations)
    b.call_routine(name, body, *arguments)
    if len(b.unit.body.operations) > count:
        leave_unoptimized(b.unit)


def launch(b: Builder, context: Ptr, number: Val, kernel: Ptr, arguments: Ptr, tasks: Val) -> None:
    """Runs a kernel's tasks."""
    with b.when(has_not_failed(context) & (tasks > 0)):
        _observe(b, context, number, arguments)
        _run_tasks(b, context, kernel, arguments, tasks)
        _observe(b, context, -1, arguments)


def launch_one(b: Builder, context: Ptr, number: Val, kernel: Ptr, arguments: Ptr) -> None:
    """Runs a kernel that has just one task."""
    with b.when(has_not_failed(context)):
        _observe(b, context, number, arguments)
        run_one(b, context, kernel, arguments)
        _observe(b, context, -1, arguments)


def run_one(b: Builder, context: Ptr, kernel: Ptr | str, arguments: Ptr) -> None:
    b.call(kernel, arguments, 0, (context + Context.SCRATCH).load_pointer())


def launch_rounds(
    polls: bool,
    b: Builder,
    context: Ptr,
    number: Val,
    kernel: Ptr,
    arguments: Ptr,
    tasks: Val,
    rounds: Val,
    round_number: Ptr,
) -> None:
    """Runs a kernel's tasks in each of `rounds`. To a profiler, that is one launch."""
    with b.when(has_not_failed(context) & (tasks > 0)):
        _observe(b, context, number, arguments)
        with b.loop(0, rounds) as current, b.when(has_not_failed(context)):
            round_number.store(current)
            _run_tasks(b, context, kernel, arguments, tasks)
            if polls:
                b.call_routine("count_down", _count_down, context, _SMALL_PER_READING + 1)
        _observe(b, context, -1, arguments)


def _run_tasks(b: Builder, context: Ptr, kernel: Ptr, arguments: Ptr, tasks: Val) -> None:
    """Runs one task on this thread, and more on the pool."""

    def word(name: Context) -> Ptr:
        return (context + name).load_pointer()

    scratch = word(Context.SCRATCH)
    with b.when(tasks.eq(1)):
        b.call(kernel, arguments, 0, scratch)
    with b.when(tasks > 1):
        pool, stride = word(Context.POOL_STATE), context[Context.SCRATCH_STRIDE]
        b.call(word(Context.POOL_ENTRY), pool, kernel, arguments, tasks, scratch, stride)


def call_host(b: Builder, context: Ptr, launch: int, check: int, arguments: Ptr) -> None:
    """Calls a host reference. The run is marked as failed, and a call that succeeds clears that."""
    with b.when(has_not_failed(context)):
        _observe(b, context, launch, arguments)
        with b.when(has_not_failed(context)):  # The observer may have failed.
            context[Context.FAILED_CHECK] = check + 1
            b.call((context + Context.HOST).load_pointer(), check, arguments + 1)
        _observe(b, context, -1, arguments)


def _observe(b: Builder, context: Ptr, event: Val | int, arguments: Ptr) -> None:
    """Tells a profiler, if there is one, the number of the launch that starts, or -1 at its end."""
    with b.when(context[Context.OBSERVER].ne(0)):
        b.call((context + Context.OBSERVER).load_pointer(), event, arguments)


def may_run_long(schedule: Schedule) -> bool:
    """Whether a run may have several launches, and last long enough for a person to notice."""
    totals: list[tuple[float, float]] = []

    def most_of(body: Sequence[steps.Step]) -> tuple[float, float]:
        launches = work = 0.0
        for step in body:
            match step:
                case steps.While():
                    options = [(math.inf, math.inf)]
                case steps.RunKernel() | steps.CallHost():
                    options = [(1, _most_work(schedule.launches[step.launch]))]
                case steps.Call():
                    options = [totals[step.function]]
                case steps.Cond():
                    options = [most_of(step.if_true), most_of(step.if_false)]
                case _:
                    continue
            launches += max(count for count, _ in options)
            work += max(amount for _, amount in options)
        return launches, work

    for body in schedule.steps:  # Callees come first, and the entry last.
        totals.append(most_of(body))
    launches, work = totals[-1]
    return launches > 1 and work > _SHORT_RUN


def _most_work(launch: Launch) -> float:
    return min(dims.bounds(launch.flops)[1], 2**63) + min(dims.bounds(launch.bytes)[1], 2**63)


def start_polling(context: Ptr) -> None:
    context[Context.COUNTDOWN] = _SMALL_PER_READING
    context[Context.POLLED_AT] = 0


def poll_before(b: Builder, context: Ptr, launch: Launch) -> None:
    """A large launch makes the run read the clock at once."""
    if _most_work(launch) > _SMALL_KERNEL:
        b.call_routine("count_down", _count_down, context, _SMALL_PER_READING + 1)


def count_small(b: Builder, context: Ptr, launches: Iterable[Launch]) -> None:
    """Counts the small ones among a function's launches, all at its start."""
    if count := sum(_most_work(launch) <= _SMALL_KERNEL for launch in launches):
        b.call_routine("count_down", _count_down, context, count)


def _count_down(b: Builder, context: Ptr, ticks: Val) -> None:
    context[Context.COUNTDOWN] = left = context[Context.COUNTDOWN] - ticks
    with b.when((left < 0) & context[Context.POLL].ne(0) & has_not_failed(context)):
        context[Context.COUNTDOWN] = _SMALL_PER_READING
        time = b.stack(DType.int64, 2)
        # Only the real-time clock, 0, has the same number on Linux and macOS.
        clock = b.unit.external("clock_gettime", "i32, !llvm.ptr")
        b.call(clock, b.constant(0, DType.int32), time)
        now, last = time[0] * 1_000_000_000 + time[1], context[Context.POLLED_AT]
        with b.when((now - last).to(DType.uint64) > _POLL_NANOSECONDS):
            context[Context.POLLED_AT] = now
            with b.when(last.ne(0)):  # The first reading only starts the time.
                b.call((context + Context.POLL).load_pointer(), 0, context)
