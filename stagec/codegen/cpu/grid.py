"""Shares the points of a kernel's domain among tasks, by their number and cost alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.codegen.cpu.kernel import Kernel, count_of, with_axes
from stagec.codegen.indexer import Mask
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.op import Index

#: A task covers elements whose costs add up to about this: several microseconds of work, against
#: well under one to hand it to a thread.
_TASK_COST = 1 << 17


def distribute(
    kernel: Kernel,
    shape: Shape,
    row_axes: Sequence[int],
    column_axes: Sequence[int],
    width: int,
    point_cost: Size,
    body: Callable[[Index, Mask | None], object],
    most_columns: int | None = None,
) -> None:
    """Runs `body` at every point, with vectors of `width` along the columns.

    Each task takes a block of rows and columns. The entries of other axes are 0 in the index.
    """
    rows, columns = count_of(shape, row_axes), count_of(shape, column_axes)
    points = dims.maximum(dims.floor_divide(_TASK_COST, dims.maximum(point_cost, 1)), 1)
    block_width = dims.round_up(most_columns or points, width)
    covered = dims.maximum(dims.minimum(block_width, columns), 1)
    block_height = dims.maximum(dims.floor_divide(points, covered), 1)
    row_block, column_block = kernel.split_into_tasks(
        dims.ceil_divide(rows, block_height), dims.ceil_divide(columns, block_width)
    )
    with kernel.each(kernel.block(rows, block_height, row_block)) as row:
        index = with_axes((0,) * len(shape), shape, row_axes, row)
        kernel.sweep(
            kernel.block(columns, block_width, column_block),
            width,
            lambda lanes: body(with_axes(index, shape, column_axes, lanes.position), lanes.mask),
        )
