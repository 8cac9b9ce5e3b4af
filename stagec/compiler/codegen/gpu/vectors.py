"""How many elements a thread takes at a time, and when it loads them."""

from __future__ import annotations

from stagec.compiler.codegen.common.reads import Reads
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.indices import Index

#: The cost of a thread's unrolled code. More would only take registers and time to compile.
MOST_COST = 2048
_REGISTER_HUNGRY = tuple(map(ops.Elementwise, ("sin", "cos", "tan", "pow")))


def vector_width(kernel: GpuKernel, reads: Reads) -> int:
    """The lanes that fill one access to the widest of the tensors that the kernel streams."""
    graph, written = kernel.graph, kernel.written
    reduced = [node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Reduce)]
    points = max(_typical(value.type.size) for value in (written, *reduced))
    streamed = [x for x in (*graph.parameters, written) if 2 * _typical(x.type.size) > points]
    width = VECTOR_BYTES // max(x.dtype.itemsize for x in streamed or [written])
    while width > 1 and 2 * width * reads.cost > MOST_COST:
        width //= 2
    return width


def load_ahead(kernel: GpuKernel, reads: Reads, point: Index) -> None:
    """Starts the loads for `point` together. Each would otherwise wait for the code before it."""
    if not reads.has_margins:
        for value in filter(reads.follows_domain, kernel.graph.parameters):
            kernel.elements.at(value, reads.index_at(value, point))


def may_take_all_registers(graph: Graph) -> bool:
    """Whether the kernel's arithmetic may spill if it has only half of a thread's registers."""
    return any(
        node.op in _REGISTER_HUNGRY
        or isinstance(node.op, ops.Foreign)
        or any(value.dtype is DType.float64 for value in node.outputs)
        for node in graph.nodes
    )


def _typical(size: Size) -> int:
    """`size` if its dims were all large."""
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), 1024))
