"""The host code of a program: one function for each graph, which launches its kernels in order.

A function is `void f(context, frame, weights, *parameters, *results)`. A call site thus adds one
call, and passes its own part of the table of weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from stagec.codegen.builder.core import Builder, Routine
from stagec.codegen.builder.pointers import PointerTo, Ptr
from stagec.codegen.builder.unit import Unit
from stagec.codegen.builder.values import Val
from stagec.codegen.cpu import support
from stagec.codegen.cpu.generators import EmittedKernel, emit_kernel, load_dims
from stagec.codegen.cpu.support import WORDS
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.program import (
    Context,
    Fallible,
    HostCall,
    IndexCheck,
    Launch,
    Linkage,
    Place,
    SizeCheck,
    symbol_text,
)
from stagec.schedule.accesses import writes_nothing
from stagec.schedule.plan import Function, Schedule
from stagec.schedule.work import describe_work, host_call_of, host_operands
from stagec.target import CpuTarget


def generate(
    schedule: Schedule, target: CpuTarget, *, only_recipes: bool = False
) -> tuple[Any, Linkage]:
    """The MLIR module of a whole program, or of its recipes. A kernel context must be active."""
    module = _ModuleEmitter(schedule, Unit(target))
    recipes = {item.recipe for item in schedule.program.stored}
    entries, launched = {}, set()
    for function in schedule.functions.values():
        if only_recipes and function.number not in recipes:
            continue
        module.emit_function(function)
        if function.number in recipes or function.number == len(schedule.functions) - 1:
            entries[function.number] = module.emit_entry(function).name
        if function.number not in recipes:
            launched |= {
                node.op.body
                for node in function.graph.nodes
                if isinstance(node.op, ops.Kernel) and not host_call_of(node)
            }
    kernels = module.kernels.values()
    return module.unit.module, Linkage(
        entries=entries,
        scratch=frozenset(kernel.scratch_bytes for kernel in kernels),
        checks=tuple(module.checks),
        launches=tuple(module.launches),
        is_parallel=any(dims.bounds(kernel.tasks)[1] > 1 for kernel in kernels),
        kernels=len(launched),
    )


def _symbol(kind: str, number: int, name: str) -> str:
    return f"{kind}{number}_{symbol_text(name)}"


class _ModuleEmitter:
    def __init__(self, schedule: Schedule, unit: Unit) -> None:
        self.program, self.unit = schedule.program, unit
        self.functions: dict[Graph, Routine] = {}
        self.kernels: dict[Graph, EmittedKernel] = {}
        self.checks: list[Fallible] = []
        self.launches: list[Launch] = []
        self.work = cache(describe_work)

    def kernel(self, graph: Graph) -> EmittedKernel:
        if graph not in self.kernels:
            name = _symbol("kernel", len(self.kernels), graph.name)
            self.kernels[graph] = emit_kernel(self.unit, name, graph, self.program.dims)
        return self.kernels[graph]

    def emit_function(self, function: Function) -> None:
        graph = function.graph
        types = [
            WORDS,
            PointerTo(),
            WORDS,
            *(PointerTo() for _ in (*graph.parameters, *graph.results)),
        ]
        self.functions[graph] = self.unit.routine(
            _symbol("function", function.number, graph.name),
            types,
            lambda b, *pointers: _FunctionEmitter(self, function, b, *pointers).emit(),
        )

    def emit_entry(self, function: Function) -> Routine:
        def body(b: Builder, context: Ptr, arguments: Ptr) -> None:
            context[Context.FAILED_CHECK] = 0
            count = len(function.graph.parameters) + len(function.graph.results)
            data = [(arguments + word).load_pointer().load_pointer() for word in range(count)]
            frame, weights = (
                (context + word).load_pointer() for word in (Context.ARENA, Context.WEIGHTS)
            )
            b.call(self.functions[function.graph], context, frame, weights, *data)

        return self.unit.routine(
            f"stagec_entry{function.number}", [WORDS, WORDS], body, exported=True
        )


class _FunctionEmitter:
    def __init__(
        self,
        module: _ModuleEmitter,
        function: Function,
        b: Builder,
        context: Ptr,
        frame: Ptr,
        weights: Ptr,
        *data: Ptr,
    ) -> None:
        self.module, self.function, self.b = module, function, b
        self.context, self.weights, self.data = context, weights, data
        self.sizes = (context + Context.SIZES).load_pointer(DType.int64)
        self.value = load_dims(b, self.sizes, module.program.dims).value
        first_word = module.program.first_slot_word(function.number)
        slots = range(len(module.program.frames[function.number].slots))
        self.slots = [frame + self.sizes[first_word + slot] for slot in slots]
        launches = [node for node in function.graph.nodes if isinstance(node.op, ops.Kernel)]
        taken = (host_operands(n) if host_call_of(n) else n.inputs + n.outputs for n in launches)
        most = max(map(len, taken), default=0)
        self.arguments = b.stack(DType.int64, 1 + most)
        self.arguments.store_pointer(self.sizes)

    def emit(self) -> None:
        for node in self.function.graph.nodes:
            match node.op:
                case ops.Prepare():
                    pass
                case ops.Kernel(body) if call := host_call_of(node):
                    self._call_host(node, body, call)
                case ops.Kernel(body):
                    self._launch(node, body)
                case ops.Call(body):
                    self._call(node, body, self._addresses(*node.inputs, *node.outputs))
                case ops.Cond(if_true, if_false):
                    predicate, *data = self._addresses(*node.inputs, *node.outputs)
                    branches = (
                        partial(self._call, node, graph, data) for graph in (if_true, if_false)
                    )
                    self.b.choose(predicate.cast(DType.bool).load(), *branches)
                case ops.While(test, step):
                    self._loop(node, test, step)
                case ops.CheckIndices():
                    self._check_indices(node, node.op)
                case ops.CheckSizes():
                    self._check_sizes(node, node.op)

    def _address(self, place: Place) -> Ptr:
        if place.kind == "slot":
            base = self.slots[place.number]
        elif place.kind == "weight":
            base = (self.weights + place.number).load_pointer()
        else:
            skipped = len(self.function.graph.parameters) if place.kind == "result" else 0
            base = self.data[skipped + place.number]
        return base if place.offset == 0 else base + self.value(place.offset)

    def _addresses(self, *values: Value) -> list[Ptr]:
        return [self._address(self.function.layout.places[value]) for value in values]

    def _launch(self, node: Node, graph: Graph) -> None:
        if writes_nothing(graph.nodes[-1]):
            return
        kernel = self.module.kernel(graph)
        number = self._prepare_launch(node, graph, (*node.inputs, *node.outputs))
        code = self.b.address_of(kernel.routine)
        support.launch(self.b, self.context, number, code, self.arguments, self.value(kernel.tasks))

    def _call_host(self, node: Node, graph: Graph, call: HostCall) -> None:
        number = self._prepare_launch(node, graph, host_operands(node))
        support.call_host(self.b, self.context, number, len(self.module.checks), self.arguments)
        self.module.checks.append(call)

    def _prepare_launch(self, node: Node, graph: Graph, data: Sequence[Value]) -> int:
        """Stores the arguments of a launch, and gives its number."""
        for word, pointer in enumerate(self._addresses(*data), start=1):
            (self.arguments + word).store_pointer(pointer)
        work = self.module.work(graph)
        self.module.launches.append(
            work._replace(body=self.function.graph.name, location=node.location)
        )
        return len(self.module.launches) - 1

    def _call(self, node: Node, graph: Graph, data: Sequence[Ptr]) -> list[Val]:
        frame = self._address(self.function.layout.callee_frames[node])
        weights = self.weights + self.function.table_starts[node, graph]
        self.b.call(self.module.functions[graph], self.context, frame, weights, *data)
        return []

    def _loop(self, node: Node, test: Graph, step: Graph) -> None:
        """The loop's results hold the carried values, and each step writes the next beside them."""
        operands, carried = self._addresses(*node.inputs), self._addresses(*node.outputs)
        layout = self.function.layout
        flag, *following = map(self._address, layout.loop_spares[node])
        moved = [layout.places[value] not in layout.loop_spares[node] for value in node.outputs]
        state = [*carried, *operands[len(carried) :]]

        def carry(sources: Sequence[Ptr], chosen: Iterable[bool]) -> list[Val]:
            copies = zip(node.outputs, carried, sources, strict=False)
            for value, target, source in itertools.compress(copies, chosen):
                size = self.value(value.type.nbytes)
                self.b.emit("llvm.intr.memcpy", [target, source, size], [], {"isVolatile": "false"})
            return []

        def goes_on(_: list[Val]) -> Val:
            self._call(node, test, [*state, flag])
            return flag.cast(DType.bool).load() & support.is_healthy(self.context)

        def advance(_: list[Val]) -> list[Val]:
            self._call(node, step, [*state, *following])
            return carry(following, moved)

        self.b.repeat(carry(operands, itertools.repeat(True)), goes_on, advance)

    def _check_sizes(self, node: Node, op: ops.CheckSizes) -> None:
        self.module.checks.append(SizeCheck(op.check, node.location))
        left, right = self.value(op.left), self.value(op.right)
        fails = left.ne(right) if op.is_equality else left < right
        with self.b.when(fails & support.is_healthy(self.context)):
            self.context[Context.FAILED_CHECK] = len(self.module.checks)

    def _check_indices(self, node: Node, op: ops.CheckIndices) -> None:
        (indices,), checks = node.inputs, self.module.checks
        checks.append(
            IndexCheck(op.extent, op.span, op.is_length, indices.dtype.is_signed, node.location)
        )
        support.check_indices(
            self.b,
            self.context,
            len(checks) - 1,
            self._addresses(indices)[0].cast(indices.dtype),
            count=self.value(indices.type.size),
            wrap=self.value(0 if op.is_length else op.extent),
            highest=self.value(dims.subtract(op.extent, op.span)),
        )
