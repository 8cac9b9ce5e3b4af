"""Chooses the loops of elementwise, layout and reduction kernels."""

from __future__ import annotations

from stagec.codegen.cpu.grid import distribute
from stagec.codegen.cpu.kernel import Kernel, count_of
from stagec.codegen.cpu.rows import Rows
from stagec.codegen.cpu.transposes import Tiles, find_crossings
from stagec.codegen.reads import Reads
from stagec.ir import dims, ops
from stagec.schedule.accesses import division_depth

#: At these costs a loop waits on one long chain of instructions, so it takes two vectors at a time.
_WORTH_PAIRING = range(20, 100)


def emit_loops(kernel: Kernel) -> None:
    reads = Reads(kernel.graph)
    reductions = [node for node in kernel.graph.nodes if isinstance(node.op, ops.Reduce)]
    if not reductions and division_depth(*reads.offsets) and kernel.skip_final_reshape():
        reads = Reads(kernel.graph)
    index, shape = reads.domain.index, reads.domain.shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if reductions:
        Rows(kernel, reads, reductions, axes).emit()
    elif crossings := find_crossings(kernel, reads, axes):
        Tiles(kernel, reads, axes, crossings).emit()
    else:
        columns = reads.inner_run(axes, index, shape)
        rows = axes[: len(axes) - len(columns)]
        width = kernel.width if axes else 1
        if reads.cost in _WORTH_PAIRING and dims.bounds(count_of(shape, columns))[1] >= 8 * width:
            width *= 2
        distribute(kernel, shape, rows, columns, width, reads.cost, kernel.write)
