"""Compiles the steps of each function.

A function is `void f(context, frame, weights, data)`, where `data` lists the addresses of its
parameters and results. A call site thus adds one call, and passes its own part of the table of
weights. A long function is cut into parts, since LLVM's time grows faster than a function's length.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.host import blocks, routines
from stagec.compiler.codegen.cpu.host.emitter import WORDS, Emitter, Shared
from stagec.compiler.codegen.cpu.host.formulas import Formulas
from stagec.compiler.codegen.cpu.host.index_check import check_index, check_indices
from stagec.compiler.codegen.cpu.host.launching import run_kernel
from stagec.compiler.codegen.cpu.kernel import Extra
from stagec.compiler.schedule.functions import Function
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE
from stagec.runtime import steps
from stagec.runtime.cpu.interface import Context
from stagec.runtime.program import ArithmeticCheck, IndexCheck, ReadCheck, SizeCheck, symbol_for
from stagec.runtime.steps import Step

#: The parameters of a function: its context, frame, weights and data.
_POINTERS = (WORDS, PointerTo(), WORDS, WORDS)


def emit_function(shared: Shared, function: Function) -> str:
    """Adds a function to the module, after those that it calls. Gives its symbol."""
    listed, launches = shared.schedule.steps[function.number], shared.schedule.launches

    def body(b: Builder, context: Ptr, *pointers: Ptr) -> None:
        most = max(map(_most_addresses, steps.with_nested(listed)), default=0)
        arguments = b.stack(DType.int64, 1 + most)
        arguments.store_pointer((context + Context.SIZES).load_pointer())
        if shared.polls:
            own = (step for step in listed if isinstance(step, steps.RunKernel | steps.CallHost))
            routines.count_small(b, context, [launches[step.launch] for step in own])
        _run(Emitter(shared, function, b, context, *pointers, arguments), listed)

    name = symbol_for("function", function.number, function.graph.name)
    shared.names[function.number] = shared.unit.routine(name, _POINTERS, body)
    if function.number not in shared.looping:
        routines.leave_unoptimized(shared.unit)
    return name


def looping_functions(schedule: Schedule) -> set[int]:
    """The numbers of the functions that have a loop or run in one."""
    repeated: set[int] = set()
    with_loops: set[int] = set()
    for number, body in reversed(list(enumerate(schedule.steps))):  # Callers come first.
        loops = [step for step in body if isinstance(step, steps.While)]
        with_loops.update([number] if loops else [])
        inner = steps.with_nested(body if number in repeated else loops)
        repeated.update(step.function for step in inner if isinstance(step, steps.Call))
    return repeated | with_loops


def _most_addresses(step: Step) -> int:
    """How many addresses a step may pass on. Some kernels take a few words more."""
    if isinstance(step, steps.Call):
        return len(step.parameters) + len(step.results)
    if isinstance(step, steps.RunKernel | steps.CallHost):
        return len(step.places) + len(Extra)
    return 0


def _run(e: Emitter, body: Sequence[Step]) -> None:
    e.each(body, _guarded if e.schedule.program.late_dims else _step)


def _guarded(e: Emitter, step: Step) -> None:
    """Late dims change from step to step. After a failure, they and the blocks mean nothing."""
    with e.b.when(routines.has_not_failed(e.context)):
        outer, e.value = e.value, e.load_dims()
        _step(e, step)
        e.value = outer


def _step(e: Emitter, step: Step) -> None:
    b = e.b
    match step:
        case steps.RunKernel():
            run_kernel(e, step)
        case steps.CallHost(check, places, launch):
            e.pass_on(places)
            routines.call_host(b, e.context, launch, check, e.arguments)
        case steps.CheckIndices():
            _check_indices(e, step)
        case steps.Copy(target, source, nbytes):
            to, start, count = e.address(target), e.address(source), e.value(nbytes)
            with b.when(to.to_integer().ne(start.to_integer())):
                b.emit("llvm.intr.memcpy", [to, start, count], [], {"isVolatile": "false"})
        case steps.Call(function, frame, table_start, parameters, results):
            e.pass_on(parameters + results)
            pointers = e.address(frame), e.weights + table_start, e.arguments + 1
            b.call(e.shared.names[function], e.context, *pointers)
        case steps.Cond(predicate, if_true, if_false):
            branches = (partial(_run, e, body) for body in (if_true, if_false))
            b.branch(e.address(predicate).cast(DType.bool).load(), *branches)
        case steps.While():
            _loop(e, step)
        case steps.ReadSize():
            _read_size(e, step)
        case steps.CheckSizes() | steps.SetSizes():
            _formulas_of(e, step).evaluate(b, e.context)
        case steps.CheckArithmetic(check):
            _formulas_of(e, step).evaluate(b, e.context)
            routines.blame(b, e.context, check)
        case steps.Allocate(block, nbytes, check):
            may_share = block not in e.shared.entry.result_blocks
            blocks.allocate(b, e.context, e.block(block), e.checked(nbytes, MAX_SIZE), may_share)
            if check is not None:
                routines.blame(b, e.context, check)
        case steps.Free(block):
            blocks.free(b, e.block(block))
        case steps.Move(target, source):
            blocks.move(b, e.block(target), e.block(source))


def _loop(e: Emitter, step: steps.While) -> None:
    def goes_on(_: list[Val]) -> Val:
        _run(e, step.test)
        holds = e.address(step.predicate).cast(DType.bool).load()
        return holds & routines.has_not_failed(e.context)

    def advance(nothing: list[Val]) -> list[Val]:
        _run(e, step.body)
        return nothing

    e.b.repeat([], goes_on, advance)


def _check_indices(e: Emitter, step: steps.CheckIndices) -> None:
    check = e.schedule.checks[step.check]
    assert isinstance(check, IndexCheck)
    start, count = e.address(step.place).cast(step.dtype), e.value(step.size)
    wrap = e.value(0 if check.is_length else check.extent)
    limits = wrap, e.value(check.extent - check.span)
    if step.size == 1:
        check_index(e.b, e.context, step.check + 1, start.load(), *limits)
    else:
        operands = e.context, step.check + 1, start, count, *limits
        e.b.call_routine(f"check_{step.dtype}", check_indices, *operands)


def _read_size(e: Emitter, step: steps.ReadSize) -> None:
    check = e.schedule.checks[step.check]
    assert isinstance(check, ReadCheck)
    low, high = (int(min(bound, 2**63 - 1)) for bound in dims.bounds(check.size))
    size = e.address(step.place).cast(DType.int64).load()
    e.sizes[e.table.word_named(step.dim)] = size
    with e.b.when((size < low) | (size > high)):
        routines.fail(e.context, step.check + 1, size)


def _formulas_of(
    e: Emitter, step: steps.CheckSizes | steps.SetSizes | steps.CheckArithmetic
) -> Formulas:
    formulas = Formulas(e.table)
    match step:
        case steps.CheckSizes(number):
            check = e.schedule.checks[number]
            assert isinstance(check, SizeCheck)
            formulas.require(check.check, number + 1)
        case steps.CheckArithmetic(number):
            check = e.schedule.checks[number]
            assert isinstance(check, ArithmeticCheck)
            formulas.compute(check.size)
        case steps.SetSizes(names, sizes):
            for name, value in zip(names, [formulas.compute(x) for x in sizes], strict=True):
                formulas.assign(e.table.word_named(name), value)
    return formulas
