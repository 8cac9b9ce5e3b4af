"""The kernels that check run-time indices, and record the first bad one in the status words."""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu.builder import GpuUnit
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.runtime.cuda.launches import DeviceKernel, Status

_THREADS = 256
#: The indices of one block. Fewer than this need only the launch that reports.
_SHARE = 32 * _THREADS
#: The position of the first bad index where there is none.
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
    shares = dims.floor_divide(count, _SHARE)
    findings = kernel.reserve(DType.int64, shares)
    if shares != 0:
        (block,) = kernel.split_into_blocks(_THREADS, shares)
        start = dims.multiply(block, _SHARE)
        first = kernel.reduce(_first_bad(kernel, op, start, dims.add(start, _SHARE)), Val.minimum)
        with kernel.within(kernel.thread, 1):
            kernel.pointer(kernel.scratch(findings), block).store(first)
        kernel.next_launch()

    kernel.split_into_blocks(WARP if dims.bounds(count)[1] <= WARP else _THREADS)
    b, value = kernel.builder, kernel.indexer.value
    first = _first_bad(kernel, op, dims.multiply(shares, _SHARE), count)
    if shares != 0:
        (first,) = b.fold(
            value(kernel.thread),
            value(shares),
            [first],
            lambda share, least: [least[0].minimum(kernel.scratch(findings)[share])],
            kernel.threads,
        )
    first = kernel.reduce(first, Val.minimum)
    with b.when(first.ne(_NOWHERE) & value(kernel.thread).eq(0)):
        kernel.status[Status.FAILED_CHECK] = number + 1
        kernel.status[Status.BAD_INDEX] = _index_at(kernel, first)
    return kernel.finish()


def _index_at(kernel: GpuKernel, position: Val) -> Val:
    indices = kernel.memory[kernel.graph.parameters[0]]
    return (indices + position).load(constant=True).to(DType.int64)


def _first_bad(kernel: GpuKernel, op: ops.CheckIndices, start: Size, stop: Size) -> Val:
    """The first position of a bad index among this thread's, from `start` to `stop`."""
    b, value = kernel.builder, kernel.indexer.value
    wraps = kernel.graph.parameters[0].dtype.is_signed and not op.is_length

    def visit(position: Val, first: list[Val]) -> list[Val]:
        index = _index_at(kernel, position)
        if wraps:
            index = (index < 0).select(index + value(op.extent), index)
        is_bad = (index < 0) | (index > value(dims.subtract(op.extent, op.span)))
        return [is_bad.select(position, _NOWHERE).minimum(first[0])]

    own = value(dims.add(start, kernel.thread))
    return b.fold(own, value(stop), [b.index(_NOWHERE)], visit, kernel.threads)[0]
