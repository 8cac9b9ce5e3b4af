"""Grids with one thread for each element, and launches that only some sizes need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.codegen.gpu.kernel import GpuKernel
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.op import Index

_THREADS = 128


@contextmanager
def thread_for_each(kernel: GpuKernel, shape: Shape) -> Iterator[Index]:
    """Makes the grid, and gives the running thread's element of `shape`."""
    count = dims.product(shape)
    (block,) = kernel.split_into_blocks(_THREADS, dims.ceil_divide(count, _THREADS))
    with kernel.within(dims.add(kernel.thread, block, _THREADS), count) as position:
        yield kernel.unflatten(position, shape)


def exceeds(size: Size, limit: Size) -> Size:
    """1 if `size > limit`, and else 0. As a factor of a grid, it switches a launch on and off."""
    return dims.minimum(dims.maximum(dims.subtract(size, limit), 0), 1)
