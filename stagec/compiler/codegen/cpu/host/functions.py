"""Compiles the steps of each function.

A function is `void f(context, frame, weights, data)`, where `data` lists the addresses of its
parameters and results. A call site thus adds one call, and passes its own part of the table of
weights. A long function is cut into parts, since LLVM's time grows faster than a function's length.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.generators import EmittedKernel, load_dims
from stagec.compiler.codegen.cpu.host import blocks, routines
from stagec.compiler.codegen.cpu.host.entry import Entry
from stagec.compiler.codegen.cpu.host.formulas import Formulas
from stagec.compiler.codegen.cpu.host.index_check import check_indices
from stagec.compiler.codegen.cpu.kernel import THREADS, Extra
from stagec.compiler.schedule.functions import Function
from stagec.compiler.schedule.plan import Schedule
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE
from stagec.runtime import steps
from stagec.runtime.arrays.memory import ALIGNMENT, PAGE
from stagec.runtime.cpu.interface import SCRATCH_GAP, Context, TensorWord, word_of
from stagec.runtime.program import IndexCheck, Place, ReadCheck, SizeCheck, symbol_for
from stagec.runtime.steps import Step

T = TypeVar("T")

#: The launches, calls, copies or stores of addresses that one routine makes itself.
_MOST_STEPS = 32
#: A kernel whose need of scratch memory is late, but never more than this, just gets the most.
_MOST_RESERVED = 4 << 20
WORDS = PointerTo(DType.int64)
#: The parameters of a function: its context, frame, weights and data.
_POINTERS = (WORDS, PointerTo(), WORDS, WORDS)


def early_scratch(kernel: EmittedKernel) -> Size | None:
    """The scratch bytes to set aside for a kernel when a run starts, if they can be told then."""
    if not dims.is_late(kernel.scratch_bytes):
        return kernel.scratch_bytes
    _, most = dims.bounds(kernel.scratch_bytes)
    return int(most) if most <= _MOST_RESERVED else None


class FunctionEmitters:
    """Emits the functions of a module, and holds what they share."""

    def __init__(
        self,
        schedule: Schedule,
        unit: Unit,
        entry: Entry,
        kernel: Callable[[int], EmittedKernel],
        polls: bool,
    ) -> None:
        self.schedule, self.unit, self.entry = schedule, unit, entry
        self.kernel, self.polls, self.recipes = kernel, polls, schedule.recipes
        #: The symbol of each function so far, by its number.
        self.names: dict[int, str] = {}
        self.part_numbers = itertools.count()

    def emit(self, function: Function) -> str:
        def body(b: Builder, context: Ptr, *pointers: Ptr) -> None:
            listed = self.schedule.steps[function.number]
            most = max(map(_most_addresses, steps.with_nested(listed)), default=0)
            arguments = b.stack(DType.int64, 1 + most)
            arguments.store_pointer((context + Context.SIZES).load_pointer())
            _Emitter(self, function, b, context, *pointers, arguments).run(listed)

        name = symbol_for("function", function.number, function.graph.name)
        self.names[function.number] = self.unit.routine(name, _POINTERS, body)
        return name


def _most_addresses(step: Step) -> int:
    """How many addresses a step may pass on. Some kernels take a few words more."""
    if isinstance(step, steps.Call):
        return len(step.parameters) + len(step.results)
    return (
        len(step.places) + len(Extra) if isinstance(step, steps.RunKernel | steps.CallHost) else 0
    )


class _Emitter:
    """Emits a function, or a part of one. `arguments` is room for what its steps pass on."""

    def __init__(
        self, module: FunctionEmitters, function: Function, b: Builder, *pointers: Ptr
    ) -> None:
        self.module, self.function, self.b, self.pointers = module, function, b, pointers
        self.schedule, self.table = module.schedule, module.entry.table
        self.context, self.frame, self.weights, self.data, self.arguments = pointers
        self.sizes = (self.context + Context.SIZES).load_pointer(DType.int64)
        self.value = self._load_dims()
        self._slots: dict[int, Ptr] = {}

    def _load_dims(self) -> Callable[[Size], Val]:
        names, threads = self.schedule.program.all_dims, self.context + Context.THREADS
        return load_dims(self.b, self.sizes, names, threads).value

    def run(self, body: Sequence[Step]) -> None:
        self.each(body, _Emitter._guarded if self.schedule.program.late_dims else _Emitter._step)

    def each(self, items: Sequence[T], emit: Callable[[_Emitter, T], None]) -> None:
        """Emits code for the items in order: here, or if they are many in parts that this calls."""
        if len(items) <= _MOST_STEPS:
            for item in items:
                emit(self, item)
            return

        def part(some: Sequence[T], b: Builder, *pointers: Ptr) -> None:
            _Emitter(self.module, self.function, b, *pointers).each(some, emit)

        length = _MOST_STEPS
        while length * _MOST_STEPS < len(items):
            length *= _MOST_STEPS
        for start in range(0, len(items), length):
            name, some = f"part{next(self.module.part_numbers)}", items[start : start + length]
            self.b.call_routine(name, partial(part, some), *self.pointers)
            routines.leave_unoptimized(self.module.unit)

    def _guarded(self, step: Step) -> None:
        """Late dims change from step to step. After a failure, they and the blocks mean nothing."""
        with self.b.when(routines.has_not_failed(self.context)):
            outer, self.value = self.value, self._load_dims()
            self._step(step)
            self.value = outer

    def _step(self, step: Step) -> None:
        b = self.b
        match step:
            case steps.RunKernel():
                self._run_kernel(step)
            case steps.CallHost(check, places, launch):
                self._pass(places)
                routines.call_host(b, self.context, launch, check, self.arguments)
            case steps.CheckIndices():
                self._check_indices(step)
            case steps.Copy(target, source, nbytes):
                operands = [self._address(target), self._address(source), self.value(nbytes)]
                b.emit("llvm.intr.memcpy", operands, [], {"isVolatile": "false"})
            case steps.Call(function, frame, table_start, parameters, results):
                self._pass(parameters + results)
                pointers = self._address(frame), self.weights + table_start, self.arguments + 1
                b.call(self.module.names[function], self.context, *pointers)
            case steps.Cond(predicate, if_true, if_false):
                branches = (partial(self.run, body) for body in (if_true, if_false))
                b.branch(self._address(predicate).cast(DType.bool).load(), *branches)
            case steps.While():
                self._loop(step)
            case steps.ReadSize():
                self._read_size(step)
            case steps.CheckSizes() | steps.SetSizes() | steps.CheckArithmetic():
                self._formulas_of(step).evaluate(b, self.context)
            case steps.Allocate(block, nbytes):
                blocks.allocate(
                    b, self.context, self._block(block), self._checked(nbytes, MAX_SIZE)
                )
            case steps.Free(block):
                blocks.free(b, self._block(block))
            case steps.Move(target, source):
                blocks.move(b, self._block(target), self._block(source))

    def _loop(self, step: steps.While) -> None:
        def goes_on(_: list[Val]) -> Val:
            self.run(step.test)
            holds = self._address(step.predicate).cast(DType.bool).load()
            return holds & routines.has_not_failed(self.context)

        def advance(nothing: list[Val]) -> list[Val]:
            self.run(step.body)
            return nothing

        self.b.repeat([], goes_on, advance)

    # Places

    def _address(self, place: Place) -> Ptr:
        if place.kind == "slot":
            base = self._slot(place.number)
        elif place.kind == "weight":
            base = (self.weights + place.number).load_pointer()
        elif place.kind == "block":
            base = self._block(place.number).load_pointer()
        else:
            skipped = len(self.function.graph.parameters) if place.kind == "result" else 0
            base = self._argument(skipped + place.number)
        return base if place.offset == 0 else base + self.value(place.offset)

    def _argument(self, position: int) -> Ptr:
        """The entry's function and a recipe get their arguments as their callers pass them."""
        if self.function is self.schedule.entry:
            return (self.data + word_of(position, TensorWord.DATA)).load_pointer()
        address = (self.data + position).load_pointer()
        return address.load_pointer() if self.function.number in self.module.recipes else address

    def _slot(self, number: int) -> Ptr:
        """The address of a slot. Steps share it, which halves the code of a call site."""
        if number not in self._slots or not self._slots[number].scope.is_open:
            offset = self.module.entry.offsets[self.function.number][number]
            if isinstance(offset, int):
                return self.frame + offset
            word = self.sizes + self.table.word_of(offset)
            self._slots[number] = self.frame + word.load(constant=True)
        return self._slots[number]

    def _block(self, number: int) -> Ptr:
        return self.sizes + (self.module.entry.first_block + number * blocks.WORDS)

    def _pass(self, places: Sequence[Place]) -> None:
        """Lists the addresses for the next launch or call."""
        self.each(list(enumerate(places, start=1)), _Emitter._store_address)

    def _store_address(self, entry: tuple[int, Place]) -> None:
        word, place = entry
        (self.arguments + word).store_pointer(self._address(place))

    # Kernels

    def _run_kernel(self, step: steps.RunKernel) -> None:
        kernel = self.module.kernel(step.kernel)
        if early_scratch(kernel) is not None:
            self._launch(step, kernel)
            return
        context, block = self.context, self._block(self.module.entry.block_count - 1)
        nbytes = self._checked(dims.round_up(kernel.scratch_bytes, ALIGNMENT), MAX_SIZE >> 11)
        stride = nbytes + (nbytes > PAGE).select(SCRATCH_GAP, 0)
        blocks.allocate(self.b, context, block, nbytes + stride * (self.value(THREADS) - 1))
        usual = context[Context.SCRATCH], context[Context.SCRATCH_STRIDE]
        context[Context.SCRATCH], context[Context.SCRATCH_STRIDE] = block[0], stride
        self._launch(step, kernel)
        context[Context.SCRATCH], context[Context.SCRATCH_STRIDE] = usual
        blocks.free(self.b, block)

    def _launch(self, step: steps.RunKernel, kernel: EmittedKernel) -> None:
        b, extras = self.b, self.arguments + (1 + len(step.places))
        self._pass(step.places)
        if step.may_fail:
            (extras + Extra.CONTEXT).store_pointer(self.context)
            self._clear_outputs(step)
        if self.module.polls:
            routines.poll_if_due(b, self.context, self.schedule.launches[step.launch])
        operands = step.launch, b.address_of(kernel.name), self.arguments, self.value(kernel.tasks)
        if kernel.counts_threads:
            extras[Extra.THREADS] = self.value(THREADS)
        if kernel.rounds is None:
            b.call_routine("launch", routines.launch, self.context, *operands)
            return
        extras[Extra.COMMON] = self.context[Context.SCRATCH]
        launch_rounds = partial(routines.launch_rounds, self.module.polls)
        rounds = self.value(kernel.rounds), extras + Extra.ROUND
        b.call_routine("launch_rounds", launch_rounds, self.context, *operands, *rounds)

    def _clear_outputs(self, step: steps.RunKernel) -> None:
        """The kernel of an extension op need not fill them."""
        site = self.schedule.kernels[step.kernel]
        with self.b.when(routines.has_not_failed(self.context)):
            for output, place in zip(site.outputs, step.places[len(site.inputs) :], strict=True):
                self._address(place).clear(self.value(output.type.nbytes))

    # Checks and sizes

    def _check_indices(self, step: steps.CheckIndices) -> None:
        check = self.schedule.checks[step.check]
        assert isinstance(check, IndexCheck)
        start, count = self._address(step.place).cast(step.dtype), self.value(step.size)
        wrap = self.value(0 if check.is_length else check.extent)
        operands = step.check + 1, start, count, wrap, self.value(check.extent - check.span)
        self.b.call_routine(f"check_{step.dtype}", check_indices, self.context, *operands)

    def _read_size(self, step: steps.ReadSize) -> None:
        check = self.schedule.checks[step.check]
        assert isinstance(check, ReadCheck)
        low, high = (int(min(bound, 2**63 - 1)) for bound in dims.bounds(check.size))
        size = self._address(step.place).cast(DType.int64).load()
        self.sizes[self.table.word_named(step.dim)] = size
        with self.b.when((size < low) | (size > high)):
            routines.fail(self.context, step.check + 1, size)

    def _formulas_of(
        self, step: steps.CheckSizes | steps.SetSizes | steps.CheckArithmetic
    ) -> Formulas:
        formulas = Formulas(self.table)
        match step:
            case steps.CheckSizes(number):
                check = self.schedule.checks[number]
                assert isinstance(check, SizeCheck)
                formulas.require(check.check, number + 1)
            case steps.CheckArithmetic(sizes):
                for size in sizes:
                    formulas.compute(size)
            case steps.SetSizes(names, sizes):
                for name, value in zip(names, [formulas.compute(x) for x in sizes], strict=True):
                    formulas.assign(self.table.word_named(name), value)
        return formulas

    def _checked(self, nbytes: Size, most: int) -> Val:
        """The value of `nbytes`. The run fails if that is more than `most`."""
        formulas = Formulas(self.table)
        value = formulas.compute(nbytes)
        formulas.limit(value, most)
        formulas.evaluate(self.b, self.context)
        return self.sizes[self.table.word_of(value)]
