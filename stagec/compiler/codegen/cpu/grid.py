"""Shares the points of a kernel's domain among tasks, by their number and cost alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.kernel.axes import Span, count_of, index_along, with_axes
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import Index

#: A task covers elements whose costs add up to about this: several microseconds of work, against
#: well under one to hand it to a thread.
_TASK_COST = 1 << 17
#: Rather than being more than this many, tasks grow, as long runs of memory are read faster.
_ENOUGH_TASKS = 16
_MOST_GROWTH = 32


class Block(NamedTuple):
    """The rows and columns of the running task. No task has more than `most_columns`."""

    rows: Span
    columns: Span
    most_columns: Size


def points_in_task(count: Size, point_cost: Size) -> Size:
    """How many of `count` points make a task."""
    least = dims.floor_divide(_TASK_COST, dims.maximum(point_cost, 1))
    most = dims.floor_divide(_TASK_COST * _MOST_GROWTH, dims.maximum(point_cost, 1))
    grown = dims.minimum(dims.floor_divide(count, _ENOUGH_TASKS), most)
    return dims.maximum(dims.maximum(least, grown), 1)


def claim_block(
    kernel: Kernel, rows: Size, columns: Size, width: int, point_cost: Size, least_columns: Size = 1
) -> Block:
    """Cuts a grid into tasks, at columns that are multiples of `width`."""
    points = points_in_task(dims.multiply(rows, columns), point_cost)
    block_width = dims.round_up(dims.maximum(points, least_columns), width)
    covered = dims.maximum(dims.minimum(block_width, columns), 1)
    block_height = dims.maximum(dims.floor_divide(points, covered), 1)
    row_block, column_block = kernel.split_into_tasks(
        dims.ceil_divide(rows, block_height), dims.ceil_divide(columns, block_width)
    )
    return Block(
        kernel.block(rows, block_height, row_block),
        kernel.block(columns, block_width, column_block),
        dims.round_up(covered, width),
    )


def distribute(
    kernel: Kernel,
    shape: Shape,
    row_axes: Sequence[int],
    column_axes: Sequence[int],
    width: int,
    point_cost: Size,
    body: Callable[[Index, Mask | None], object],
) -> None:
    """Runs `body` at every point, with vectors of `width` along the columns.

    Each task takes a block of rows and columns. The entries of other axes are 0 in the index.
    """
    rows, columns = count_of(shape, row_axes), count_of(shape, column_axes)
    block = claim_block(kernel, rows, columns, width, point_cost)
    with kernel.each(block.rows) as row:
        index = index_along(shape, row_axes, row)
        kernel.sweep(
            block.columns,
            width,
            lambda lanes: body(with_axes(index, shape, column_axes, lanes.position), lanes.mask),
        )
