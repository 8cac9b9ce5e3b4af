"""Has a long run call back between its kernels, so that Ctrl-C can end it."""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.compiler.codegen.builder.core import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.support import WORDS, is_healthy
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.runtime.program import Context, Launch

_POLL_NANOSECONDS = 50_000_000
#: Reading the clock takes longer than a small kernel, so this many of them share one reading.
_SMALL_PER_READING = 256
#: The most operations and bytes of a small kernel, and of a run that is too short to poll.
_SMALL_KERNEL = 1 << 16
_SHORT_RUN = 1 << 26


def may_run_long(schedule: Schedule, work_of: Callable[[Graph], Launch]) -> bool:
    """Whether a run may have several launches, and last long enough for a person to notice."""
    totals: dict[Graph, tuple[float, float]] = {}
    launches = work = 0.0
    for function in schedule.functions.values():  # Callees come first, and the entry last.
        launches = work = 0.0
        for node in function.graph.nodes:
            match node.op:
                case ops.While():
                    launches = work = math.inf
                case ops.Kernel(body):
                    launches, work = launches + 1, work + _most_work(work_of(body))
                case ops.Call() | ops.Cond():
                    launches += max(totals[callee][0] for callee in node.op.graphs)
                    work += max(totals[callee][1] for callee in node.op.graphs)
        totals[function.graph] = launches, work
    return launches > 1 and work > _SHORT_RUN


def _most_work(launch: Launch) -> float:
    return min(dims.bounds(launch.flops)[1], 2**63) + min(dims.bounds(launch.bytes)[1], 2**63)


def begin_run(context: Ptr) -> None:
    context[Context.COUNTDOWN] = _SMALL_PER_READING
    context[Context.POLLED_AT] = 0


def before_launch(b: Builder, context: Ptr, launch: Launch) -> None:
    """Polls if it is time to."""
    weight = 1 if _most_work(launch) <= _SMALL_KERNEL else _SMALL_PER_READING + 1
    b.call(b.unit.routine("count_down", [WORDS, DType.int64], _count_down), context, weight)


def _count_down(b: Builder, context: Ptr, weight: Val) -> None:
    context[Context.COUNTDOWN] = left = context[Context.COUNTDOWN] - weight
    with b.when((left < 0) & context[Context.POLL].ne(0) & is_healthy(context)):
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
