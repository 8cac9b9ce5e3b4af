"""The host code of a program: one function for each graph, which launches its kernels in order.

A function is `void f(context, frame, weights, data)`, where `data` lists the addresses of its
parameters and results. A call site thus adds one call, and passes its own part of the table of
weights. A long function is cut into parts, since LLVM's time grows faster than a function's length.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import host_routines as routines
from stagec.compiler.codegen.cpu.generators import EmittedKernel, emit_kernel, load_dims
from stagec.compiler.codegen.cpu.index_check import check_indices
from stagec.compiler.codegen.cpu.kernel import THREADS, Extra
from stagec.compiler.passes.accesses import writes_nothing
from stagec.compiler.schedule.launches import (
    LinkageTables,
    host_call_of,
    host_operands,
    is_extension,
    kernel_identity,
)
from stagec.compiler.schedule.plan import Function, Schedule
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.program import Context, HostCall, Linkage, Place, symbol_for
from stagec.runtime.target import CpuTarget

T = TypeVar("T")

#: The launches, calls, copies or stores of addresses that one routine makes itself.
_MOST_STEPS = 32
_WORDS = PointerTo(DType.int64)
#: The parameters of a function: its context, frame, weights and data.
_POINTERS = (_WORDS, PointerTo(), _WORDS, _WORDS)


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
    module = _ModuleEmitter(schedule, Unit(target), not only_recipes, after_kernel)
    recipes = {item.recipe for item in schedule.program.stored}
    entries, launched = {}, set()
    for function in schedule.functions.values():
        if only_recipes and function.number not in recipes:
            continue
        is_main = function.number == len(schedule.functions) - 1
        if is_main or function.number in recipes:
            entries[function.number] = module.emit_entry(function)
        else:
            module.functions[function.graph] = module.emit_function(function, is_entry=False)
        if function.number not in recipes:
            steps = (node for node in function.graph.nodes if not host_call_of(node))
            launched |= {node.op.body for node in steps if isinstance(node.op, ops.Kernel)}
    kernels = module.kernels.values()
    return module.unit.module, Linkage(
        entries=entries,
        scratch=frozenset(kernel.scratch_bytes for kernel in kernels),
        checks=tuple(module.tables.checks),
        launches=tuple(module.tables.launches),
        is_parallel=any(dims.bounds(kernel.tasks)[1] > 1 for kernel in kernels),
        kernels=len(launched),
        polls=module.polls,
    )


class _ModuleEmitter:
    """Emits the functions of a module, and holds what they share."""

    def __init__(
        self, schedule: Schedule, unit: Unit, may_poll: bool, after_kernel: Callable[[Unit], None]
    ) -> None:
        self.program, self.unit, self._after_kernel = schedule.program, unit, after_kernel
        self.functions: dict[Graph, str] = {}
        self.kernels: dict[Hashable, EmittedKernel] = {}
        self.tables = LinkageTables()
        self.first_slot_words = self.program.first_slot_words()
        self.part_numbers = itertools.count()
        self.polls = may_poll and routines.may_run_long(schedule, self.tables.work_of)

    def kernel(self, site: Node, graph: Graph) -> EmittedKernel:
        key = kernel_identity(site, graph)
        if key not in self.kernels:
            name = symbol_for("kernel", len(self.kernels), graph.name)
            numbers = self.tables.axis_checks(site)
            self.kernels[key] = emit_kernel(self.unit, name, graph, self.program.dims, numbers)
            self._after_kernel(self.unit)
        return self.kernels[key]

    def emit_function(self, function: Function, is_entry: bool) -> str:
        def body(b: Builder, context: Ptr, *pointers: Ptr) -> None:
            nodes = list(filter(_is_step, function.graph.nodes))
            arguments = b.stack(DType.int64, 1 + max(map(_most_addresses, nodes), default=0))
            arguments.store_pointer((context + Context.SIZES).load_pointer())
            emitter = _FunctionEmitter(self, function, is_entry, b, context, *pointers, arguments)
            emitter.each(nodes, _FunctionEmitter.step)

        name = symbol_for("function", function.number, function.graph.name)
        return self.unit.routine(name, _POINTERS, body)

    def emit_entry(self, function: Function) -> str:
        routine = self.emit_function(function, is_entry=True)

        def body(b: Builder, context: Ptr, data: Ptr) -> None:
            context[Context.FAILED_CHECK] = 0
            if self.polls:
                routines.start_polling(context)
            frame = (context + Context.ARENA).load_pointer()
            weights = (context + Context.WEIGHTS).load_pointer()
            b.call(routine, context, frame, weights, data)

        name = f"stagec_entry{function.number}"
        return self.unit.routine(name, [_WORDS, _WORDS], body, exported=True)


def _is_step(node: Node) -> bool:
    return isinstance(node.op, ops.Nested | ops.RunCheck) and not isinstance(node.op, ops.Prepare)


def _most_addresses(node: Node) -> int:
    """How many addresses a step may pass on. A loop's test and some kernels take a few more."""
    if host_call_of(node):
        return len(host_operands(node))
    return len(node.inputs) + len(node.outputs) + len(Extra)


def _leave_unoptimized(unit: Unit) -> None:
    """Marks the latest function, whose time goes to its calls. LLVM then takes a third as long."""
    function = unit.body.operations[len(unit.body.operations) - 1]
    for name in ("no_inline", "optimize_none"):
        function.attributes[name] = unit.attribute("unit")


class _FunctionEmitter:
    """Emits a function, or a part of one. `arguments` is room for what its steps pass on."""

    def __init__(
        self, module: _ModuleEmitter, function: Function, is_entry: bool, b: Builder, *pointers: Ptr
    ) -> None:
        self.module, self.function, self.is_entry, self.b = module, function, is_entry, b
        self.pointers = pointers
        self.context, self.frame, self.weights, self.data, self.arguments = pointers
        self.sizes = (self.context + Context.SIZES).load_pointer(DType.int64)
        threads = self.context + Context.THREADS
        self.value = load_dims(b, self.sizes, module.program.dims, threads).value
        self._slots: dict[int, Ptr] = {}

    def each(self, items: Sequence[T], emit: Callable[[_FunctionEmitter, T], None]) -> None:
        """Emits code for the items in order: here, or if they are many in parts that this calls."""
        if len(items) <= _MOST_STEPS:
            for item in items:
                emit(self, item)
            return

        def part(some: Sequence[T], b: Builder, *pointers: Ptr) -> None:
            emitter = _FunctionEmitter(self.module, self.function, self.is_entry, b, *pointers)
            emitter.each(some, emit)

        length = _MOST_STEPS
        while length * _MOST_STEPS < len(items):
            length *= _MOST_STEPS
        for start in range(0, len(items), length):
            name, some = f"part{next(self.module.part_numbers)}", items[start : start + length]
            self.b.call_routine(name, partial(part, some), *self.pointers)
            _leave_unoptimized(self.module.unit)

    def step(self, node: Node) -> None:
        match node.op:
            case ops.Kernel(body) if call := host_call_of(node):
                self._call_host(node, body, call)
            case ops.Kernel(body):
                self._launch(node, body)
            case ops.Call(body):
                self._pass(self._places(*node.inputs, *node.outputs))
                self._call(node, body)
            case ops.Cond(if_true, if_false):
                predicate, *data = self._places(*node.inputs, *node.outputs)
                self._pass(data)
                branches = (partial(self._call, node, graph) for graph in (if_true, if_false))
                self.b.branch(self._address(predicate).cast(DType.bool).load(), *branches)
            case ops.While(test, step):
                self._loop(node, test, step)
            case ops.CheckIndices():
                self._check_indices(node, node.op)
            case ops.CheckSizes():
                self._check_sizes(node, node.op)

    def _address(self, place: Place) -> Ptr:
        if place.kind == "slot":
            base = self._slot(place.number)
        elif place.kind == "weight":
            base = (self.weights + place.number).load_pointer()
        else:
            skipped = len(self.function.graph.parameters) if place.kind == "result" else 0
            base = (self.data + (skipped + place.number)).load_pointer()
            if self.is_entry:  # The entry gets a pointer to each address.
                base = base.load_pointer()
        return base if place.offset == 0 else base + self.value(place.offset)

    def _slot(self, number: int) -> Ptr:
        """The address of a slot. Steps share it, which halves the code of a call site."""
        if number not in self._slots or not self._slots[number].scope.is_open:
            word = self.sizes + (self.module.first_slot_words[self.function.number] + number)
            self._slots[number] = self.frame + word.load(constant=True)
        return self._slots[number]

    def _places(self, *values: Value) -> list[Place]:
        return [self.function.layout.places[value] for value in values]

    def _pass(self, places: Sequence[Place]) -> None:
        """Lists the addresses for the next launch or call."""
        self.each(list(enumerate(places, start=1)), _FunctionEmitter._store_address)

    def _store_address(self, entry: tuple[int, Place]) -> None:
        word, place = entry
        (self.arguments + word).store_pointer(self._address(place))

    def _launch(self, node: Node, graph: Graph) -> None:
        if writes_nothing(graph.nodes[-1]):
            return
        kernel = self.module.kernel(node, graph)
        number = self._prepare_launch(node, graph, (*node.inputs, *node.outputs))
        if is_extension(graph):
            self._prepare_extension(node)
        if self.module.polls:
            routines.poll_if_due(self.b, self.context, self.module.tables.work_of(graph))
        operands = number, self.b.address_of(kernel.name), self.arguments, self.value(kernel.tasks)
        extras = self._extras(node)
        if kernel.counts_threads:
            extras[Extra.THREADS] = self.value(THREADS)
        if kernel.rounds is None:
            self.b.call_routine("launch", routines.launch, self.context, *operands)
            return
        extras[Extra.COMMON] = self.context[Context.SCRATCH]
        launch_rounds = partial(routines.launch_rounds, self.module.polls)
        rounds = self.value(kernel.rounds), extras + Extra.ROUND
        self.b.call_routine("launch_rounds", launch_rounds, self.context, *operands, *rounds)

    def _extras(self, node: Node) -> Ptr:
        return self.arguments + (1 + len(node.inputs) + len(node.outputs))

    def _prepare_extension(self, node: Node) -> None:
        """Clears the outputs, which its kernel need not fill, and passes it the context."""
        (self._extras(node) + Extra.CONTEXT).store_pointer(self.context)
        with self.b.when(routines.has_not_failed(self.context)):
            for output, place in zip(node.outputs, self._places(*node.outputs), strict=True):
                self._address(place).clear(self.value(output.type.nbytes))

    def _call_host(self, node: Node, graph: Graph, call: HostCall) -> None:
        number = self._prepare_launch(node, graph, host_operands(node))
        check = self.module.tables.add_check(call)
        routines.call_host(self.b, self.context, number, check, self.arguments)

    def _prepare_launch(self, node: Node, graph: Graph, data: Sequence[Value]) -> int:
        """Stores the arguments of a launch, and gives its number."""
        self._pass(self._places(*data))
        return self.module.tables.add_launch(self.function.graph, node, graph)

    def _call(self, node: Node, graph: Graph) -> None:
        frame = self._address(self.function.layout.callee_frames[node])
        weights = self.weights + self.function.table_starts[node, graph]
        self.b.call(self.module.functions[graph], self.context, frame, weights, self.arguments + 1)

    def _loop(self, node: Node, test: Graph, step: Graph) -> None:
        """The loop's results hold the carried values, and each step writes the next beside them."""
        operands, carried = self._places(*node.inputs), self._places(*node.outputs)
        flag, *following = self.function.layout.loop_spares[node]
        state = [*carried, *operands[len(carried) :]]

        def carry(sources: Sequence[Place]) -> list[Val]:
            copies = zip(node.outputs, carried, sources, strict=False)
            moved = [(value, to, source) for value, to, source in copies if to != source]
            self.each(moved, _FunctionEmitter._copy)
            return []

        def goes_on(_: list[Val]) -> Val:
            self._pass([*state, flag])
            self._call(node, test)
            holds = self._address(flag).cast(DType.bool).load()
            return holds & routines.has_not_failed(self.context)

        def advance(_: list[Val]) -> list[Val]:
            self._pass([*state, *following])
            self._call(node, step)
            return carry(following)

        self.b.repeat(carry(operands), goes_on, advance)

    def _copy(self, copy: tuple[Value, Place, Place]) -> None:
        value, target, source = copy
        operands = [self._address(target), self._address(source), self.value(value.type.nbytes)]
        self.b.emit("llvm.intr.memcpy", operands, [], {"isVolatile": "false"})

    def _check_sizes(self, node: Node, op: ops.CheckSizes) -> None:
        number = self.module.tables.add_size_check(node, op)
        left, right = self.value(op.left), self.value(op.right)
        fails = left.ne(right) if op.is_equality else left < right
        with self.b.when(fails & routines.has_not_failed(self.context)):
            self.context[Context.FAILED_CHECK] = number + 1

    def _check_indices(self, node: Node, op: ops.CheckIndices) -> None:
        (indices,), code = node.inputs, self.module.tables.add_index_check(node, op) + 1
        start = self._address(*self._places(indices)).cast(indices.dtype)
        count, wrap = self.value(indices.type.size), self.value(0 if op.is_length else op.extent)
        operands = self.context, code, start, count, wrap, self.value(op.extent - op.span)
        self.b.call_routine(f"check_{indices.dtype}", check_indices, *operands)
