"""Chooses the threads of elementwise, layout and reduction kernels."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.codegen.common.reads import Reads, find_crossings
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, with_axes
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.rows import Rows
from stagec.compiler.codegen.gpu.transposes import Tiles
from stagec.compiler.codegen.gpu.widths import load_ahead, vector_width
from stagec.compiler.passes.accesses import division_depth
from stagec.ir import dims

_THREADS = 256


def emit_loops(kernel: GpuKernel) -> None:
    reads, reductions = kernel.choose_domain()
    width = vector_width(kernel, reads)
    if reductions:
        Rows(kernel, reads, reductions, width).emit()
    elif crossings := find_crossings(kernel.elements, reads):
        Tiles(kernel, reads, crossings, width).emit()
    else:
        _write_vectors(kernel, reads, *_choose_vectors(kernel, reads, width))


def _choose_vectors(kernel: GpuKernel, reads: Reads, width: int) -> tuple[Sequence[int], int]:
    """The axes that the vectors lie along, and their lanes: up to `width`."""
    shape, axes = reads.domain.shape, reads.axes
    # A small kernel waits for its slowest thread, so it takes more threads with fewer lanes.
    most = dims.bounds(dims.product(shape))[1]
    while width > 1 and most < width * kernel.target.multiprocessors * _THREADS // 4:
        width //= 2
    columns = reads.inner_run(axes)
    length = count_of(shape, columns)
    if isinstance(length, int) and length % width:
        # Vectors that cross the ends of rows stay aligned in the result and its like.
        return (columns, 1) if division_depth(*reads.offsets) else (axes, width)
    return columns, width


def _write_vectors(kernel: GpuKernel, reads: Reads, columns: Sequence[int], width: int) -> None:
    """Each thread writes one vector, and neighbors write neighboring ones."""
    shape, indexer = reads.domain.shape, kernel.indexer
    rows, length = reads.axes[: len(reads.axes) - len(columns)], count_of(shape, columns)
    grid = count_of(shape, rows), dims.ceil_divide(length, width)
    (block,) = kernel.split_into_blocks(_THREADS, dims.ceil_divide(dims.product(grid), _THREADS))
    with kernel.within(dims.add(kernel.thread, block, _THREADS), dims.product(grid)) as position:
        row, number = kernel.unflatten(position, grid)
        index = index_along(shape, rows, row)
        with kernel.within(number, dims.floor_divide(length, width)) as whole:
            if dims.bounds(length)[1] >= width:
                lanes = indexer.vector_variable(length, whole, width)
                point = with_axes(index, shape, columns, lanes)
                load_ahead(kernel, reads, point)
                kernel.write(point, None)
        if dims.modulo(length, width) != 0:
            first = kernel.bind(dims.multiply(number, width), length)
            is_partial = indexer.value(first) + width > indexer.value(length)
            with (
                kernel.builder.when(is_partial),
                kernel.each(Span(length, first, length)) as column,
            ):
                kernel.write(with_axes(index, shape, columns, column), None)
