"""How many elements a thread takes at a time, and when it loads them."""

from __future__ import annotations

from stagec.codegen.gpu.indexer import VECTOR_BYTES
from stagec.codegen.gpu.kernel import GpuKernel
from stagec.codegen.kernel.reads import Reads
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.indices import Index

#: The cost of a thread's straight code. More would only take registers and time to compile.
MOST_COST = 2048


def vector_width(kernel: GpuKernel, reads: Reads) -> int:
    """The lanes that fill one access to the widest of the tensors that the kernel streams."""
    graph, written = kernel.graph, kernel.written
    reduced = [node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Reduce)]
    points = max(_rough(value.type.size) for value in (written, *reduced))
    streamed = [x for x in (*graph.parameters, written) if 2 * _rough(x.type.size) > points]
    width = VECTOR_BYTES // max(x.dtype.itemsize for x in streamed or [written])
    while width > 1 and 2 * width * reads.cost > MOST_COST:
        width //= 2
    return width


def load_ahead(kernel: GpuKernel, reads: Reads, point: Index) -> None:
    """Starts the loads for `point` together. Each would otherwise wait for the code before it."""
    if not reads.has_margins:
        for value in filter(reads.follows_domain, kernel.graph.parameters):
            kernel.elements.at(value, reads.index_at(value, point))


def _rough(size: Size) -> int:
    """`size` if its dims were all large."""
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), 1024))
