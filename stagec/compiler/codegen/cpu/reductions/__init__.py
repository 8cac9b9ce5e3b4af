"""The generators of kernels with reductions: sums over any axes, pooling, softmax and norms.

Tasks share the axes that the reductions depend on, which are called the rows. For each row, the
reductions run one after another, and then the results along its other axes are written.

The lanes of a vector lie along one row if that is contiguous, in `rows.py`, or in `short_rows.py`
for rows of a few vectors. Otherwise each lane has a row of its own, in `bands.py`, or in
`few_terms.py` for rows like a pool's windows. `folds.py` has the loops of one reduction.
"""

from __future__ import annotations

from stagec.compiler.codegen.common.reads import Reads, RowAxes, terms_per_result
from stagec.compiler.codegen.common.sizes import count_of
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.reductions.bands import Bands
from stagec.compiler.codegen.cpu.reductions.few_terms import FewTerms, has_few_terms
from stagec.compiler.codegen.cpu.reductions.rows import Rows
from stagec.compiler.codegen.cpu.reductions.short_rows import ShortRows, has_short_rows
from stagec.ir.graph import Node


def emit_reductions(kernel: Kernel, reads: Reads, reductions: list[Node]) -> None:
    axes = RowAxes(reads, reductions, kernel.width)
    row_cost = count_of(axes.shape, axes.serial) * reads.cost_of_pass(kernel.root)
    for node in reductions:
        row_cost = row_cost + terms_per_result(node) * reads.cost_of_pass(node)
    if axes.columns:
        (FewTerms if all(map(has_few_terms, reductions)) else Bands)(kernel, axes, row_cost).emit()
    else:
        (ShortRows if has_short_rows(axes, kernel.width) else Rows)(kernel, axes, row_cost).emit()
