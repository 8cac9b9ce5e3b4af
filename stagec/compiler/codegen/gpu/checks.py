"""The kernels that can fail a run: checks of run-time indices, and the kernels of extension ops.

A failure is recorded in the status words, after which every later kernel returns at once.
"""

from __future__ import annotations

from functools import reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.extension import verify_extensions
from stagec.compiler.codegen.extensions.memory import CheckNumbers, Guard
from stagec.compiler.codegen.gpu.builder import WARP, GpuUnit
from stagec.compiler.codegen.gpu.extension import emit_gpu_kernel
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel, Scratch
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.indices import unflatten_index
from stagec.runtime.cuda.interface import Status
from stagec.runtime.cuda.steps import DeviceKernel

_THREADS = 256
#: The indices that one block checks. For fewer than this, the last launch is the only one.
_PER_BLOCK = 32 * _THREADS
#: Stands for the position of the first bad index if all are good.
_NOWHERE = 2**63 - 1


def emit_check(unit: GpuUnit, name: str, number: int, node: Node) -> DeviceKernel:
    """The kernel of a `CheckIndices` that is the program's check `number`."""
    op, (indices,) = node.op, node.inputs
    assert isinstance(op, ops.CheckIndices)
    graph = Graph(name, [indices.type])
    graph.add(op, graph.parameters)
    count = indices.type.size
    dim_names = list(dims.symbols(count, op.extent, op.span))
    kernel = GpuKernel(unit, name, graph, dim_names, may_fail=True)
    blocks = count // _PER_BLOCK
    findings = kernel.reserve(DType.int64, blocks)
    if blocks != 0:
        (block,) = kernel.grid(_THREADS, blocks)
        own = _first_bad(kernel, op, block * _PER_BLOCK, (block + 1) * _PER_BLOCK)
        first = kernel.block_reduce(own, Val.minimum)
        with kernel.within(kernel.thread, 1):
            kernel.scratch(findings, block).store(first)

    # One block checks the remaining indices, and reports the first bad one of all.
    kernel.new_launch()
    kernel.grid(WARP if dims.bounds(count)[1] <= WARP else _THREADS)
    b, value = kernel.builder, kernel.value

    def include(block: Val, first: list[Val]) -> list[Val]:
        return [first[0].minimum(kernel.scratch(findings)[block])]

    own = _first_bad(kernel, op, blocks * _PER_BLOCK, count)
    if blocks != 0:
        (own,) = b.fold(value(kernel.thread), value(blocks), [own], include, kernel.threads)
    first = kernel.block_reduce(own, Val.minimum)
    with b.when(first.ne(_NOWHERE) & value(kernel.thread).eq(0)):
        kernel.status[Status.FAILED_CHECK] = number + 1
        kernel.status[Status.BAD_INDEX] = _index_at(kernel, first)
    return kernel.finish()


def _index_at(kernel: GpuKernel, position: Val) -> Val:
    indices = kernel.memory[kernel.graph.parameters[0]]
    return (indices + position).load(constant=True).to(DType.int64)


def _first_bad(kernel: GpuKernel, op: ops.CheckIndices, start: Size, stop: Size) -> Val:
    """The first position of a bad index among this thread's, from `start` to `stop`."""
    b, value = kernel.builder, kernel.value
    wraps = kernel.graph.parameters[0].dtype.is_signed and not op.is_length

    def visit(position: Val, first: list[Val]) -> list[Val]:
        index = _index_at(kernel, position)
        if wraps:
            index = (index < 0).select(index + value(op.extent), index)
        is_bad = (index < 0) | (index > value(op.extent - op.span))
        return [is_bad.select(position, _NOWHERE).minimum(first[0])]

    own = value(start + kernel.thread)
    return b.fold(own, value(stop), [b.index(_NOWHERE)], visit, kernel.threads)[0]


def emit_extension(kernel: GpuKernel, numbers: CheckNumbers) -> DeviceKernel:
    """Three launches: one clears the outputs, one is the op's own, and one reports a bad access.

    The op's launch notes a failure in scratch memory. If it wrote the status words, only some of a
    block's threads might see that and return, and the others would hang at a barrier.
    """
    failure = kernel.reserve(DType.int64, len(Status))
    _clear(kernel, failure)
    kernel.new_launch()
    emit_gpu_kernel(kernel, Guard(kernel.scratch(failure), numbers))
    kernel.new_launch()
    verify_extensions(kernel.unit, kernel.graph)
    with kernel.thread_per_element(()):
        for word in Status:
            kernel.status[word] = kernel.scratch(failure)[word]
    return kernel.finish()


def _clear(kernel: GpuKernel, failure: Scratch) -> None:
    outputs, b = kernel.graph.results, kernel.builder
    widths = [VECTOR_BYTES // output.dtype.widened.itemsize for output in outputs]
    counts = map(dims.ceil_divide, (output.type.size for output in outputs), widths)
    threads: Size = reduce(dims.maximum, [1, *counts])
    with kernel.thread_per_element((threads,)) as (number,):
        with kernel.within(number, 1):
            kernel.scratch(failure).store(b.constant(0, DType.int64, len(Status)))
        for output, width in zip(outputs, widths, strict=True):
            if 0 not in output.shape:
                position, mask = kernel.vector(output.type.size, number, width)
                zeros = b.constant(0, output.dtype.widened, width)
                kernel.store(output, unflatten_index(position, output.shape), zeros, mask)
