"""The launches around an extension op's kernel: one clears its outputs, and one ends a bad run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from stagec.compiler.codegen.extensions.kernels import emit_gpu_kernel, verify_extensions
from stagec.compiler.codegen.extensions.memory import CheckNumbers, Guard
from stagec.compiler.codegen.gpu.builder import GpuUnit
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Room
from stagec.compiler.codegen.gpu.threads import thread_for_each
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.indices import unflatten_index
from stagec.runtime.cuda.launches import DeviceKernel, Status


def emit_extension(
    unit: GpuUnit, name: str, graph: Graph, dim_names: Sequence[str], numbers: CheckNumbers
) -> DeviceKernel:
    """A failure waits in scratch memory, since a block's threads must agree on the status."""
    kernel = GpuKernel(unit, name, graph, dim_names, may_fail=True)
    failure = kernel.reserve(DType.int64, len(Status))
    _clear(kernel, failure)
    kernel.next_launch()
    emit_gpu_kernel(kernel, Guard(kernel.scratch(failure), numbers))
    kernel.next_launch()
    verify_extensions(unit, graph)
    with thread_for_each(kernel, ()):
        for word in Status:
            kernel.status[word] = kernel.scratch(failure)[word]
    return kernel.finish()


def _clear(kernel: GpuKernel, failure: Room) -> None:
    outputs, b = kernel.graph.results, kernel.builder
    widths = [VECTOR_BYTES // output.dtype.widened.itemsize for output in outputs]
    counts = map(dims.ceil_divide, (output.type.size for output in outputs), widths)
    threads: Size = reduce(dims.maximum, [1, *counts])
    with thread_for_each(kernel, (threads,)) as (number,):
        with kernel.within(number, 1):
            kernel.scratch(failure).store(b.constant(0, DType.int64, len(Status)))
        for output, width in zip(outputs, widths, strict=True):
            if 0 not in output.shape:
                position, mask = kernel.vector(output.type.size, number, width)
                zeros = b.constant(0, output.dtype.widened, width)
                kernel.store(output, unflatten_index(position, output.shape), zeros, mask)
