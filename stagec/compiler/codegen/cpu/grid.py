"""Cuts a batch of matrices of results into tasks, more finely the more threads there are."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.common.sizes import Span, sealed
from stagec.compiler.codegen.cpu.kernel import THREADS, Kernel
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import Index

#: The tasks for each thread that even out its load, and those without which it would stand idle.
_AMPLE, NEEDED_TASKS = 16, 3


class Cut(NamedTuple):
    """How an axis of `extent` is cut: at multiples of `unit`, into parts of up to `most`.

    Parts are made no shorter than about `fewest` for the sake of more tasks.
    """

    extent: Size
    unit: int
    fewest: int
    most: Size

    @property
    def blocks(self) -> Size:
        """The fewest parts that there can be."""
        return sealed(dims.ceil_divide(sealed(self.extent), self.most))

    def parts_of_a_block(self, wanted: Size) -> Size:
        least = dims.round_up(self.fewest, self.unit)
        if dims.bounds(self.extent)[1] < 2 * least or dims.bounds(self.most)[1] < 2 * least:
            return 1
        possible = sealed(self.extent) // sealed(dims.maximum(self.blocks * least, 1))
        return sealed(dims.maximum(sealed(dims.minimum(sealed(wanted), sealed(possible))), 1))


def _evened(count: Size, axis: Cut, others: Size) -> Size:
    """`count` parts of `axis`, or a few more, so that the threads get equally many tasks.

    Each part makes `others` tasks. Of nine tasks, one of two threads would wait for the last.
    """
    wanted = sealed(dims.ceil_divide(THREADS, sealed(dims.maximum(others, 1))))
    count = sealed(count)
    step = sealed(dims.maximum(sealed(dims.minimum(wanted, count)), 1))
    units = sealed(dims.ceil_divide(sealed(axis.extent), axis.unit))
    return sealed(dims.minimum(sealed(sealed(dims.ceil_divide(count, step)) * step), units))


def own_block(
    kernel: Kernel, batch: Shape, rows: Cut, columns: Cut, needed: int = NEEDED_TASKS
) -> tuple[Index, Span, Span]:
    """Makes the grid of tasks, and gives the running one's matrix, rows and columns.

    The rows of a block are cut first. Its parts follow each other, so a thread that takes several
    finds their panels in its cache. Columns are cut only to give each thread its `needed` tasks.
    """
    blocks = sealed(dims.maximum(sealed(dims.product([*batch, rows.blocks, columns.blocks])), 1))
    parts = rows.parts_of_a_block(dims.ceil_divide(_AMPLE * THREADS, blocks))
    across = columns.blocks * columns.parts_of_a_block(
        dims.ceil_divide(needed * THREADS, blocks * parts)
    )
    across = _evened(across, columns, sealed(dims.product([*batch, rows.blocks, parts])))
    *matrix, row, column, part = kernel.split_into_tasks(*batch, rows.blocks, across, parts)
    return (
        tuple(map(kernel.bind, matrix, batch)),
        kernel.share(rows.extent, rows.unit, rows.blocks * parts, row * parts + part),
        kernel.share(columns.extent, columns.unit, across, column),
    )
