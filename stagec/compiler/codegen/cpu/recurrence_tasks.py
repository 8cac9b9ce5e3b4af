"""Cuts the steps of a recurrent layer into tasks and rounds.

A step needs the whole hidden state of the one before. A task that has all the units of its batch
rows therefore waits for no other, and runs many steps in a round. That is how a small matrix runs,
and any whose directions and rows keep the threads busy. Otherwise the units are shared out too, and
each step is a round of its own. A thread meets the same tasks in each, and so the same weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, one_if_zero
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.kernel import THREADS, Kernel
from stagec.ir import dims
from stagec.ir.dims import Size

#: The most steps in a round. Between rounds, a run can be interrupted.
_MOST_STEPS = 256
#: The most rows of a task. Four keep the multipliers busy on a matrix in the second cache.
_ROWS_IF_SMALL, _ROWS_IF_LARGE = 4, 24
#: A task multiplies at least this many bytes of its matrix before it runs the cell on the sums.
_STRIP_BYTES = 64 << 10
#: The work of a step is counted in bytes of the matrix, once for each pair of rows. A task has at
#: least the first amount, a microsecond's worth. Beyond the second, threads get several tasks.
_LEAST_WORK, _MUCH_WORK = 128 << 10, 2 << 20


class RecurrenceTask:
    """The running task: a direction, some batch rows, and some strips of the units.

    Each of `directions` has a matrix of `matrix_bytes`. A strip has a multiple of `fewest` units.
    """

    def __init__(
        self,
        kernel: Kernel,
        directions: int,
        batch: Size,
        units: int,
        fewest: int,
        matrix_bytes: int,
    ) -> None:
        self._kernel, self._units = kernel, units
        is_small = matrix_bytes <= blocking_for(kernel.target).second_cache // 2
        least = min(math.ceil(units * _STRIP_BYTES / matrix_bytes), units)
        #: No strip has more units, and no task more rows.
        self.most_units = int(dims.round_up(least, fewest))
        self.most_rows = dims.minimum(batch, _ROWS_IF_SMALL if is_small else _ROWS_IF_LARGE)
        strips, rows = dims.ceil_divide(units, self.most_units), self.most_rows
        if is_small:
            rows = dims.minimum(rows, dims.ceil_divide(batch * directions, THREADS))
        rows = dims.maximum(rows, 1)
        row_blocks = dims.ceil_divide(batch, rows)
        work = matrix_bytes * dims.ceil_divide(rows, 2)
        shares = 1 if is_small else _shares(work, directions * row_blocks, strips)
        self.direction, share, row_block = kernel.split_into_tasks(directions, shares, row_blocks)
        self.rows = kernel.block(batch, rows, row_block)
        self._strips = kernel.share(strips, 1, shares, share)
        self.steps_in_round = 1 + (_MOST_STEPS - 1) * one_if_zero(shares - 1)

    @contextmanager
    def each_strip(self, step: Val) -> Iterator[Span]:
        """A loop over the task's units. Odd steps go backwards, to begin with what is in cache."""
        kernel, strips = self._kernel, self._strips
        with kernel.each(strips) as number:
            mirrored = kernel.value(strips.start + strips.stop - 1 - number)
            strip = (step & 1).eq(0).select(kernel.value(number), mirrored)
            yield kernel.block(self._units, self.most_units, kernel.variable(strips.extent, strip))


def _shares(work: Size, blocks: Size, strips: Size) -> Size:
    """How many tasks share the `strips` of each of `blocks`, which has so much `work` in a step."""
    for_each_thread = dims.ceil_divide(work * blocks, THREADS * _MUCH_WORK)
    wanted = dims.ceil_divide(THREADS * for_each_thread, dims.maximum(blocks, 1))
    return dims.maximum(dims.minimum(dims.minimum(wanted, work // _LEAST_WORK), strips), 1)
