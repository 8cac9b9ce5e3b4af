"""The kernels of a GPU program, and the steps by which the runtime launches them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from msgspec import structs

from stagec.compiler.codegen.gpu.builder import GpuUnit
from stagec.compiler.codegen.gpu.checks import emit_check, emit_extension
from stagec.compiler.codegen.gpu.generators import emit_kernel
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.passes.accesses import writes_nothing
from stagec.compiler.schedule.launches import (
    LinkageTables,
    host_call_of,
    host_operands,
    is_extension,
    kernel_identity,
)
from stagec.compiler.schedule.plan import Function, Schedule
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.types import BufferType
from stagec.runtime.cuda import steps
from stagec.runtime.cuda.steps import DeviceKernel
from stagec.runtime.program import Linkage, Place, symbol_for
from stagec.runtime.target import GpuTarget


def generate(
    schedule: Schedule, target: GpuTarget, recipes: Linkage
) -> tuple[Any, steps.HostProgram, Linkage]:
    """The MLIR module of the kernels, the steps, and the linkage of `recipes` with theirs added.

    A kernel context must be active.
    """
    functions = list(schedule.functions.values())
    emitter = _Emitter(schedule, GpuUnit(target), recipes)
    host = steps.HostProgram(
        tuple(() if f.number in recipes.entries else tuple(emitter.steps_of(f)) for f in functions),
        tuple(emitter.kernels),
        tuple(isinstance(value.type, BufferType) for value in functions[-1].graph.parameters),
    )
    linkage = structs.replace(
        recipes,
        checks=tuple(emitter.tables.checks),
        launches=tuple(emitter.tables.launches),
        kernels=len(emitter.numbers),
    )
    return emitter.unit.module, host, linkage


class _Emitter:
    """Gives the steps of each function, and emits a kernel when a step first needs it."""

    def __init__(self, schedule: Schedule, unit: GpuUnit, recipes: Linkage) -> None:
        self.schedule, self.unit = schedule, unit
        self.kernels: list[DeviceKernel] = []
        self.numbers: dict[Hashable, int] = {}
        self.tables = LinkageTables(recipes.checks, recipes.launches)
        self._may_fail = any(
            isinstance(node.op, ops.CheckIndices)
            or (isinstance(node.op, ops.Kernel) and is_extension(node.op.body))
            for graph, function in schedule.functions.items()
            if function.number not in recipes.entries
            for node in graph.nodes
        )

    def steps_of(self, function: Function) -> Iterator[steps.Step]:
        self.function = function
        for node in function.graph.nodes:
            match node.op:
                case ops.Prepare():
                    pass
                case ops.Kernel(body) if call := host_call_of(node):
                    places = self._places(host_operands(node))
                    launch = self.tables.add_launch(function.graph, node, body)
                    yield steps.CallHost(self.tables.add_check(call), places, launch)
                case ops.Kernel(body):
                    if not writes_nothing(body.nodes[-1]):
                        yield self._run_kernel(node, body)
                case ops.Call(body):
                    data = self._places(node.inputs), self._places(node.outputs)
                    yield self._call(node, body, *data)
                case ops.Cond(if_true, if_false):
                    operands = self._places(node.inputs)
                    data = operands[1:], self._places(node.outputs)
                    branches = (self._call(node, g, *data) for g in (if_true, if_false))
                    yield steps.Cond(operands[0], *branches)
                case ops.While(test, step):
                    yield from self._loop(node, test, step)
                case ops.CheckIndices():
                    yield self._check_indices(node, node.op)
                case ops.CheckSizes():
                    yield steps.CheckSizes(self.tables.add_size_check(node, node.op))

    def _run_kernel(self, node: Node, graph: Graph) -> steps.RunKernel:
        key = kernel_identity(node, graph)
        if key not in self.numbers:
            name = symbol_for("kernel", len(self.numbers), graph.name)
            dim_names = self.schedule.program.dims
            kernel = GpuKernel(self.unit, name, graph, dim_names, may_fail=self._may_fail)
            self.numbers[key] = len(self.kernels)
            if is_extension(graph):
                self.kernels.append(emit_extension(kernel, self.tables.axis_checks(node)))
            else:
                self.kernels.append(emit_kernel(kernel))
        places = self._places((*node.inputs, *node.outputs))
        launch = self.tables.add_launch(self.function.graph, node, graph)
        return steps.RunKernel(self.numbers[key], places, launch, is_extension(graph))

    def _places(self, values: Sequence[Value]) -> tuple[Place, ...]:
        return tuple(self.function.layout.places[value] for value in values)

    def _call(
        self, node: Node, callee: Graph, parameters: Sequence[Place], results: Sequence[Place]
    ) -> steps.Call:
        return steps.Call(
            self.schedule.functions[callee].number,
            self.function.layout.callee_frames[node],
            self.function.table_starts[node, callee],
            tuple(parameters),
            tuple(results),
        )

    def _loop(self, node: Node, test: Graph, step: Graph) -> Iterator[steps.Step]:
        """The loop's results hold the carried values, and each step writes the next beside them."""
        operands, carried = self._places(node.inputs), self._places(node.outputs)
        flag, *following = self.function.layout.loop_spares[node]
        state = [*carried, *operands[len(carried) :]]
        sizes = [value.type.nbytes for value in node.outputs]
        yield from map(steps.Copy, carried, operands, sizes)
        yield steps.While(
            self._call(node, test, state, [flag]),
            flag,
            self._call(node, step, state, following),
            tuple(c for c in map(steps.Copy, carried, following, sizes) if c.target != c.source),
        )

    def _check_indices(self, node: Node, op: ops.CheckIndices) -> steps.CheckIndices:
        (indices,), number = node.inputs, self.tables.add_index_check(node, op)
        self.kernels.append(emit_check(self.unit, f"check{number}", number, node))
        source, shift = _as_shifted_parameter(indices) or (indices, 0)
        place, origin = self._places((indices, source))
        kernel, size = len(self.kernels) - 1, indices.type.size
        return steps.CheckIndices(kernel, place, indices.dtype, size, number, origin, shift)


def _as_shifted_parameter(indices: Value) -> tuple[Value, Size] | None:
    """The parameter and the size whose sum is `indices`, in the arithmetic of their dtype.

    The host can then check such indices itself, as a `kv_length` that is a position plus a count.
    """
    if not isinstance(indices.op, ops.Kernel) or len(indices.operands) != 1:
        return None
    body, (source,) = indices.op.body, indices.operands
    total = body.results[0]
    if source.op is not None or source.shape != total.shape or total.op != ops.Elementwise("add"):
        return None
    for own, other in (total.operands, total.operands[::-1]):
        while isinstance(other.op, ops.Broadcast):
            (other,) = other.operands
        if isinstance(other.op, ops.Cast) and isinstance(other.operands[0].op, ops.DimValue):
            (other,) = other.operands
        if own is body.parameters[0] and isinstance(other.op, ops.DimValue):
            return source, other.op.size
        if own is body.parameters[0] and isinstance(other.op, ops.Constant):
            return source, int(other.op.evaluate().item())
    return None
