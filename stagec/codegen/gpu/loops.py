"""Chooses the threads of elementwise, layout and reduction kernels."""

from __future__ import annotations

from stagec.codegen.gpu.kernel import GpuKernel
from stagec.codegen.kernel import count_of, with_axes
from stagec.codegen.reads import Reads
from stagec.ir import dims


def emit_loops(kernel: GpuKernel) -> None:
    reads = Reads(kernel.graph)
    shape = reads.domain.shape
    axes = range(len(shape))
    count = count_of(shape, axes)
    (block,) = kernel.split_into_blocks(256, dims.ceil_divide(count, 1024))
    position, mask = kernel.vector(count, dims.add(kernel.thread, block, 256), 4)
    kernel.write(with_axes((0,) * len(shape), shape, axes, position), mask)
