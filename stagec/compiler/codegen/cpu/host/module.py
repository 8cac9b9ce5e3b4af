"""The module of a program for the CPU: its kernels, its functions, its recipes and its entry."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mlir import ir

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.cpu.generators import EmittedKernel, emit_kernel
from stagec.compiler.codegen.cpu.host import routines
from stagec.compiler.codegen.cpu.host.emitter import WORDS, Shared
from stagec.compiler.codegen.cpu.host.entry import CONSTANTS_SYMBOL, Entry
from stagec.compiler.codegen.cpu.host.functions import emit_function, looping_functions
from stagec.compiler.codegen.cpu.host.launching import early_scratch
from stagec.compiler.schedule.launches import LinkageTables
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.interface import Context
from stagec.runtime.program import Linkage, symbol_for
from stagec.runtime.steps import RunKernel, with_nested
from stagec.runtime.target import CpuTarget


def generate(
    schedule: Schedule,
    target: CpuTarget,
    *,
    only_recipes: bool = False,
    after_kernel: Callable[[Unit], None] = lambda unit: None,
) -> tuple[Any, Linkage]:
    """The MLIR module of a whole program, or of its recipes. A kernel context must be active.

    `after_kernel` may take the finished functions out of the unit, if it leaves declarations.
    """
    unit, tables = Unit(target), LinkageTables(schedule.checks, schedule.launches)
    kernels: dict[int, EmittedKernel] = {}

    def kernel(number: int) -> EmittedKernel:
        if number not in kernels:
            site, dim_names = schedule.kernels[number], schedule.program.all_dims
            (graph,) = site.op.graphs
            name = symbol_for("kernel", len(kernels), graph.name)
            kernels[number] = emit_kernel(unit, name, graph, dim_names, tables.axis_checks(site))
            after_kernel(unit)
        return kernels[number]

    entry, polls = Entry(schedule, tables), not only_recipes and routines.may_run_long(schedule)
    shared = Shared(schedule, unit, entry, kernel, polls, looping_functions(schedule))
    entries, launched = {}, set()
    for function in schedule.functions.values():
        if function.number in schedule.recipes:
            body = partial(_recipe, emit_function(shared, function), polls)
            name = f"stagec_recipe{function.number}"
            entries[function.number] = unit.routine(name, [WORDS, WORDS], body, exported=True)
        elif not only_recipes:
            emit_function(shared, function)
            steps = with_nested(schedule.steps[function.number])
            launched |= {step.kernel for step in steps if isinstance(step, RunKernel)}
    scratch = frozenset(size for size in map(early_scratch, kernels.values()) if size is not None)
    if not only_recipes:
        body = partial(entry.emit, shared.names[schedule.entry.number], scratch, polls)
        name = unit.routine("stagec_entry", [WORDS, WORDS, DType.int64], body, exported=True)
        routines.leave_unoptimized(unit)
        entries[schedule.entry.number] = name
        _define_constants(unit, entry.table.constants)
    return unit.module, Linkage(
        entries=entries,
        scratch=scratch,
        checks=tuple(tables.checks),
        launches=schedule.launches,
        is_parallel=any(dims.bounds(each.tasks)[1] > 1 for each in kernels.values()),
        kernels=len({schedule.kernels[number].op.graphs for number in launched}),
        polls=polls,
        size_words=None if only_recipes else entry.table.length,
    )


def _recipe(function: str, polls: bool, b: Builder, context: Ptr, arguments: Ptr) -> None:
    context[Context.FAILED_CHECK] = 0
    if polls:
        routines.start_polling(context)
    frame, weights = ((context + x).load_pointer() for x in (Context.ARENA, Context.WEIGHTS))
    b.call(function, context, frame, weights, arguments)


def _define_constants(unit: Unit, words: list[int]) -> None:
    """They come last, since only functions can be cut off as parts."""
    listed, count = ", ".join(str(int(word)) for word in [*words, 0]), len(words) + 1
    value = f"dense<[{listed}]> : tensor<{count}xi64>"
    text = f"llvm.mlir.global internal constant @{CONSTANTS_SYMBOL}({value})"
    unit.body.append(ir.Operation.parse(f"{text} : !llvm.array<{count} x i64>"))
