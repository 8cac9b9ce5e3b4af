"""How many elements a thread takes at a time, and how many registers it may use."""

from __future__ import annotations

from stagec.codegen.gpu.indexer import VECTOR_BYTES
from stagec.codegen.gpu.kernel import GpuKernel
from stagec.codegen.reads import Reads
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.op import Index
from stagec.schedule.accesses import division_depth

#: The cost of a thread's straight code. More would only take registers and time to compile.
MOST_COST = 2048
_FEW_TENSORS, _MODEST_COST = 5, 64
#: This many threads on a multiprocessor leave each 64 registers.
_RESIDENT_THREADS = 1024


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


def limit_registers(kernel: GpuKernel, reads: Reads) -> None:
    """Keeps room for many threads if each needs few values. Their loads then keep memory busy."""
    is_narrow = all(value.dtype.itemsize < 8 for value in kernel.memory)
    is_plain = is_narrow and not reads.positions and not division_depth(*reads.offsets)
    if is_plain and len(kernel.memory) <= _FEW_TENSORS and reads.cost <= _MODEST_COST:
        kernel.resident_blocks = _RESIDENT_THREADS // kernel.threads


def load_ahead(kernel: GpuKernel, reads: Reads, point: Index) -> None:
    """Starts the loads for `point` together. Each would otherwise wait for the code before it."""
    # Under a pad or a concat, the point might lie outside an operand.
    if not any(isinstance(node.op, ops.Pad | ops.Concat) for node in kernel.graph.nodes):
        for value in filter(reads.follows_domain, kernel.graph.parameters):
            kernel.elements.at(value, reads.index_at(value, point))


def power_of_two(count: float, most: int) -> int:
    """The least power of two that reaches `count`, or `most` if that is less."""
    power = 1
    while power < min(count, most):
        power *= 2
    return power


def _rough(size: Size) -> int:
    """`size` if its dims were all large."""
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), 1024))
