"""Chooses the loops of elementwise, layout and reduction kernels."""

from __future__ import annotations

from stagec.compiler.codegen.cpu.grid import distribute
from stagec.compiler.codegen.cpu.kernel import MOST_VECTORS, Kernel
from stagec.compiler.codegen.cpu.rows import Rows
from stagec.compiler.codegen.cpu.transposes import Tiles
from stagec.compiler.codegen.kernel.axes import count_of
from stagec.compiler.codegen.kernel.crossings import find_crossings
from stagec.compiler.codegen.kernel.reads import Reads

#: A loop this cheap spends its time on looping, unless it takes several vectors at a time.
_MERE_COPY = 4


def emit_loops(kernel: Kernel) -> None:
    reads, reductions = kernel.choose_domain()
    if reductions:
        Rows(kernel, reads, reductions).emit()
    elif crossings := find_crossings(kernel, reads):
        Tiles(kernel, reads, crossings).emit()
    else:
        _emit_vectors(kernel, reads)


def _emit_vectors(kernel: Kernel, reads: Reads) -> None:
    shape, axes = reads.domain.shape, reads.axes
    columns = reads.inner_run(axes)
    length, widest = count_of(shape, columns), MOST_VECTORS * kernel.width
    if reads.cost <= _MERE_COPY and isinstance(length, int) and length % widest == 0:
        width = widest
    else:
        width = kernel.width_for(reads.cost, length) if axes else 1
    rows = axes[: len(axes) - len(columns)]
    distribute(kernel, shape, rows, columns, width, reads.cost, kernel.write)
