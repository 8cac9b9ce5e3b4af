"""The kernels that the steps of a GPU program launch."""

from __future__ import annotations

from typing import Any

from msgspec import structs

from stagec.compiler.codegen.gpu.builder import GpuUnit
from stagec.compiler.codegen.gpu.checks import emit_check, emit_extension
from stagec.compiler.codegen.gpu.generators import emit_kernel
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.schedule.launches import LinkageTables
from stagec.compiler.schedule.plan import Schedule
from stagec.ir.types import BufferType
from stagec.runtime.cuda.steps import DeviceKernel, HostProgram
from stagec.runtime.program import Linkage, symbol_for
from stagec.runtime.steps import CheckIndices, RunKernel, with_nested
from stagec.runtime.target import GpuTarget


def generate(
    schedule: Schedule, target: GpuTarget, recipes: Linkage
) -> tuple[Any, HostProgram, Linkage]:
    """The MLIR module of the kernels, the steps, and the linkage of `recipes` with theirs added.

    A kernel context must be active.
    """
    unit, tables = GpuUnit(target), LinkageTables(recipes.checks, recipes.launches)
    functions = tuple(() if i in recipes.entries else own for i, own in enumerate(schedule.steps))
    steps = (step for function in functions for step in with_nested(function))
    users = {step.kernel: step for step in steps if isinstance(step, RunKernel | CheckIndices)}
    may_fail = any(isinstance(step, CheckIndices) or step.may_fail for step in users.values())
    kernels, count = [DeviceKernel((), 0)] * len(schedule.kernels), 0
    for number, step in users.items():
        node = schedule.kernels[number]
        if isinstance(step, CheckIndices):
            kernels[number] = emit_check(unit, f"check{step.check}", step.check, node)
            continue
        (graph,) = node.op.graphs
        name, count = symbol_for("kernel", count, graph.name), count + 1
        kernel = GpuKernel(unit, name, graph, schedule.program.all_dims, may_fail=may_fail)
        numbers = tables.axis_checks(node)
        kernels[number] = emit_extension(kernel, numbers) if step.may_fail else emit_kernel(kernel)
    is_buffer = [isinstance(value.type, BufferType) for value in schedule.entry.graph.parameters]
    host = HostProgram(functions, tuple(kernels), tuple(is_buffer))
    return unit.module, host, structs.replace(recipes, checks=tuple(tables.checks), kernels=count)
