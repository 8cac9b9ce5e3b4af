"""Chooses the loops of elementwise, layout and reduction kernels."""

from __future__ import annotations

from stagec.codegen.cpu.grid import distribute
from stagec.codegen.cpu.kernel import Kernel
from stagec.codegen.cpu.rows import Rows
from stagec.codegen.cpu.transposes import Tiles
from stagec.codegen.kernel.base import count_of
from stagec.codegen.kernel.crossings import find_crossings

#: A loop this cheap spends its time on looping, unless it takes several vectors at a time.
_MERE_COPY = 4


def emit_loops(kernel: Kernel) -> None:
    reads, reductions = kernel.choose_domain()
    index, shape = reads.domain.index, reads.domain.shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if reductions:
        Rows(kernel, reads, reductions, axes).emit()
    elif crossings := find_crossings(kernel, reads, axes):
        Tiles(kernel, reads, axes, crossings).emit()
    else:
        columns = reads.inner_run(axes, index, shape)
        rows = axes[: len(axes) - len(columns)]
        length = count_of(shape, columns)
        width = kernel.width_for(reads.cost, length) if axes else 1
        if (
            reads.cost <= _MERE_COPY
            and isinstance(length, int)
            and length % (4 * kernel.width) == 0
        ):
            width = 4 * kernel.width
        distribute(kernel, shape, rows, columns, width, reads.cost, kernel.write)
