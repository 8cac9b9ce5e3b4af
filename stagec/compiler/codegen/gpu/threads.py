"""Grids with one thread for each element, and launches that only some sizes need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index

_THREADS = 128


@contextmanager
def thread_for_each(kernel: GpuKernel, shape: Shape) -> Iterator[Index]:
    """Makes the grid, and gives the running thread's element of `shape`."""
    count = dims.product(shape)
    (block,) = kernel.split_into_blocks(_THREADS, dims.ceil_divide(count, _THREADS))
    with kernel.within(dims.add(kernel.thread, block, _THREADS), count) as position:
        yield kernel.unflatten(position, shape)


def enter_grid(kernel: GpuKernel, threads: int, gate: Size, *counts: Size) -> Index:
    """`split_into_blocks` for a launch that is skipped unless `gate` is 1."""
    (block,) = kernel.split_into_blocks(threads, dims.product((gate, *counts)))
    indexer, places = kernel.indexer, list[Size]()
    rest = indexer.value(block).to(DType.uint32)
    for axis, count in reversed(list(enumerate(counts))):
        divisor = indexer.value(count).to(DType.uint32)
        place = rest if dims.product(counts[:axis]) == 1 else rest % divisor
        places.insert(0, indexer.variable(count, place.to(DType.int64)))
        rest //= divisor
    return tuple(places)
