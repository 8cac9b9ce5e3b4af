"""Reductions along rows of a few vectors, such as a layer norm over the channels of each pixel.

Such a row would spend most of its time on joining the lanes of its totals, and on waiting for one
square root. So each pass runs over a batch of as many rows as a vector has lanes. Their totals are
joined together into one vector, from which the statistics of all the rows follow at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.reads import RowAxes, terms_per_result
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, multiple_of
from stagec.compiler.codegen.cpu.kernel import Kernel, split_evenly
from stagec.compiler.codegen.cpu.reductions.rows import Rows
from stagec.compiler.codegen.cpu.transposing import exchange_blocks
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

#: The longest row that gains. Its sum is also too short to need a wider dtype.
_MOST_VECTORS = 16


def has_short_rows(axes: RowAxes, width: int) -> bool:
    """Whether the kernel has several passes over short rows, and rows enough for a batch."""

    def is_short(node: Node) -> bool:
        assert isinstance(node.op, ops.Reduce)
        is_one_run = len(axes.reads.inner_axes(node)) == len(node.op.axes)
        return is_one_run and dims.bounds(terms_per_result(node))[1] <= _MOST_VECTORS * width

    passes = len(axes.reductions) + bool(axes.serial)
    rows = dims.bounds(count_of(axes.shape, axes.shared))[1]
    return passes > 1 and rows >= width and all(map(is_short, axes.reductions))


class ShortRows(Rows):
    """Finishes each batch of rows before it begins the next."""

    def __init__(self, kernel: Kernel, axes: RowAxes, cost: Size) -> None:
        super().__init__(kernel, axes, cost)
        #: The reductions and statistics so far, with a lane for each row, and copies in memory.
        self._statistics: dict[Value, tuple[Val, Ptr]] = {}
        #: Where each saved value has its first row.
        self._saved: dict[Value, Ptr] = {}

    def emit(self) -> None:
        kernel, width = self.kernel, self.kernel.width
        self.save_costly_values(rows=width)
        self._saved.update((value, row.memory) for value, row in kernel.elements.saved_rows.items())
        rows, batch_cost = count_of(self.shape, self.axes.shared), self.cost * width
        with kernel.each(split_evenly(kernel, dims.ceil_divide(rows, width), batch_cost)) as number:
            batch = kernel.block(rows, width, number)
            for node in self.axes.reductions:
                self._keep_statistics(node, self._reduce_batch(node, batch), batch)
            with self._each_row(batch) as (index, _):
                self.write(index, self._vectors_to_write())

    def _vectors_to_write(self) -> int:
        """As many vectors as make a good step, if the row is a whole number of such steps."""
        width, inner = self.kernel.width, self.reads.inner_run(self.axes.serial)
        most = self.kernel.vectors_for(self.reads.cost_of_pass(self.kernel.root))
        return max(multiple_of(count_of(self.shape, inner), most * width) // width, 1)

    def _keep_statistics(self, node: Node, results: Val, batch: Span) -> None:
        """Stores the `results` of the reduction `node`, and all that follows from those alone."""
        kernel, given = self.kernel, self.kernel.elements.given
        given.update((value, vector) for value, (vector, _) in self._statistics.items())
        given[node.output] = results
        first_row = index_along(self.shape, self.axes.shared, batch.start)
        self.axes.derive_statistics(kernel.elements, first_row)
        for value, vector in given.items():
            if value not in self._statistics:
                memory = kernel.scratch(vector.dtype, kernel.width)
                memory.store(vector.spread(kernel.width))
                self._statistics[value] = vector, memory

    def _reduce_batch(self, node: Node, batch: Span) -> Val:
        """A vector with the result of `node` for each row. The lanes past those mean nothing."""
        kernel, width = self.kernel, self.kernel.width
        # The totals of a short row stay in the dtype that it is computed in.
        memory = kernel.scratch(node.output.dtype.widened, width * width)
        with self._each_row(batch) as (index, place):
            accumulator, totals = self.reduce(node, index, rows_ahead=width)
            (memory + place * width).store(totals)
        return accumulator.finish(_joined(memory, width, 1, accumulator.combine))

    @contextmanager
    def _each_row(self, batch: Span) -> Iterator[tuple[Index, Val]]:
        """A loop that gives each row's index and its place in the batch, and sets its values."""
        kernel, elements = self.kernel, self.kernel.elements
        with kernel.each(batch) as row:
            place = kernel.value(row - batch.start)
            for value, (_, memory) in self._statistics.items():
                elements.given[value] = memory[place]
            for value, saved in elements.saved_rows.items():
                room = dims.round_up(self.shape[saved.axis], kernel.width)
                saved.memory = self._saved[value] + place * kernel.value(room)
            yield index_along(self.shape, self.axes.shared, row), place


def _joined(rows: Ptr, width: int, step: int, combine: Combine) -> Val:
    """One vector in which every `step`-th of `width` vectors is folded down to `step` lanes."""
    if step == width:
        return rows.load(width)
    upper = _joined(rows, width, 2 * step, combine)
    lower = _joined(rows + step * width, width, 2 * step, combine)
    return combine(*exchange_blocks(upper, lower, step))
