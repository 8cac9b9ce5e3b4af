"""Runs the code by which extension ops build their kernels. What they get wrong is an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stagec.compiler.codegen.builder.values import Val as OwnVal
from stagec.compiler.codegen.extensions.arithmetic import MathBuilder
from stagec.compiler.codegen.extensions.bounds import Guard
from stagec.compiler.codegen.extensions.kernels import CpuKernel, GpuKernel, KernelBuilder
from stagec.compiler.codegen.extensions.values import Val, as_own, describe
from stagec.compiler.codegen.numerics import conversions
from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir import ops
from stagec.ir.extensions.failures import blaming
from stagec.ir.graph import Graph, Node

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.core import Builder
    from stagec.compiler.codegen.builder.unit import Unit
    from stagec.compiler.codegen.cpu.kernel import Kernel as OwnCpuKernel
    from stagec.compiler.codegen.gpu.kernel import GpuKernel as OwnGpuKernel
    from stagec.compiler.codegen.kernel.base import KernelBase


def apply_elemental(
    b: Builder, node: Node, op: ops.ExtensionMap, operands: Sequence[OwnVal]
) -> OwnVal:
    """The op's output for one element, or one vector, of each operand."""
    lanes, dtype = max(x.lanes for x in operands), op.dtypes[op.output]
    with blaming(op.family, "elemental", node.location):
        b.checks_operands = True
        values = [Val(x.spread(lanes)) for x in operands]
        outputs = op.definition.op.elemental(MathBuilder(b), *values)
        if not isinstance(outputs, list | tuple):
            raise InvalidTypeError(f"it must return a list of values, not {describe(outputs)}")
        if len(outputs) != len(op.dtypes):
            raise InvalidValueError(
                f"it returned {len(outputs)} outputs, but declares {len(op.dtypes)}"
            )
        result = as_own(b, outputs[op.output], dtype)
        if result.dtype is not dtype.widened:
            raise InvalidTypeError(
                f"output {op.output} is {result.dtype}, but {dtype} was inferred; cast it"
            )
        return conversions.round_to(result.spread(lanes), dtype)


def emit_cpu_kernel(kernel: OwnCpuKernel, guard: Guard) -> None:
    _emit(CpuKernel(kernel, guard), kernel, "cpu_kernel")


def emit_gpu_kernel(kernel: OwnGpuKernel, guard: Guard) -> None:
    _emit(GpuKernel(kernel, guard), kernel, "gpu_kernel")


def _emit(builder: KernelBuilder, kernel: KernelBase, method: str) -> None:
    node = kernel.root
    assert isinstance(node.op, ops.Extension)
    with blaming(node.op.family, method, node.location):
        kernel.builder.checks_operands = True
        builder._run(getattr(node.op.definition.op, method), kernel)


def verify_extensions(unit: Unit, kernel: Graph) -> None:
    """Verifies the function that has just been built for `kernel`, if an extension had a part."""
    nodes = {node.op.family: node for node in kernel.nodes if isinstance(node.op, ops.Foreign)}
    if nodes:
        with blaming(" or ".join(nodes), "a kernel", next(iter(nodes.values())).location):
            unit.body.operations[len(unit.body.operations) - 1].operation.verify()
