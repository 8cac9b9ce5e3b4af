"""Lets the tiles read the windows of a convolution where they lie, through tables of addresses.

With many channels, each tap of a window is a run in memory, and a tap in the padding gets the
address of a run of padding. With few, the input has been stored with its padding, so that a term is
as far from the start of its window in every row.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, power_of_two
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, Runs, Scattered
from stagec.compiler.passes.accesses import stride_of, variables_in
from stagec.compiler.passes.patterns import SHORTEST_RUN, windows_behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import flatten_index
from stagec.ir.op import View

#: A row of the table is computed as one vector, so a block of the depth has at most so many runs.
MOST_RUNS = 16


class _Place(NamedTuple):
    """Where an element lies. It is the `fill` of the padding instead if a margin is negative."""

    base: Ptr
    offset: Size
    margins: list[Size]
    fill: Value | None


class WindowTables:
    """The left operand `left`, of `rows` by `depth`, whose rows may join runs of `run` terms."""

    def __init__(self, left: Operand, rows: Size, depth: Size, run: int | None) -> None:
        self.left, self.kernel, self.rows, self.depth = left, left.kernel, rows, depth
        self.run, self.windows = run, windows_behind(left.value)

    def best_form(self) -> type[Rows] | None:
        """The form in which the tiles can read it; None if it has to be copied."""
        if self.windows is None or self.left.value.dtype is not self.left.dtype:
            return None
        if self._has_runs():
            return Runs
        return Scattered if self.left.terms == 1 and self._is_separable() else None

    def _place(self, row: Size, term: Size) -> _Place | None:
        value, index, margins = self.left.value, self.left.index(row, term), []
        fill: Value | None = None
        while value.node is not None:
            op = value.op
            if isinstance(op, View):
                index = op.source_index(index, value.operands[0].shape)
            elif isinstance(op, ops.Pad) and fill in (None, value.operands[1]):
                fill = value.operands[1]
                index = tuple(map(dims.subtract, index, op.before))
                ends = zip(index, value.operands[0].shape, op.after, strict=True)
                margins += [at for at, before in zip(index, op.before, strict=True) if before != 0]
                margins += [size - 1 - at for at, size, after in ends if after != 0]
            else:
                return None
            value = value.operands[0]
        offset = dims.expand_remainders(flatten_index(index, value.shape))
        return _Place(self.kernel.memory[value], offset, margins, fill)

    def _has_runs(self) -> bool:
        if self.run is None or self.run < SHORTEST_RUN:
            return False
        shape = self.rows, self.depth // self.run, self.run
        row, number, term = self.kernel.indexer.variables.over(shape)
        place = self._place(row, number * self.run + term)
        if place is None or stride_of(place.offset, term) != 1:
            return False
        return variables_in((term,)).isdisjoint(variables_in(tuple(place.margins)))

    def _is_separable(self) -> bool:
        row, term = self.kernel.indexer.variables.over((self.rows, self.depth))
        places = [self._place(*index) for index in [(row, term), (row, 0), (0, term), (0, 0)]]
        offsets = [place.offset for place in places if place and not place.margins]
        return len(offsets) == 4 and offsets[0] == offsets[1] + offsets[2] - offsets[3]

    def fill(
        self, form: type[Rows], rows: Span, depth: Span, most_rows: int, most_depth: int
    ) -> Rows:
        """Writes the tables of a block, for the best form."""
        return (self._runs if form is Runs else self._scattered)(rows, depth, most_rows, most_depth)

    def _scattered(self, rows: Span, depth: Span, most_rows: int, most_depth: int) -> Rows:
        kernel, corner = self.kernel, self._known_place(0, 0)
        starts, terms = (kernel.scratch(DType.int64, size) for size in (most_rows, most_depth))
        with self._each_row(rows) as row:
            starts[kernel.value(row - rows.start)] = kernel.value(self._known_place(row, 0).offset)
        with kernel.each(depth) as term:
            distance = self._known_place(0, term).offset - corner.offset
            terms[kernel.value(term - depth.start)] = kernel.value(distance)
        return Scattered(corner.base, starts, terms)

    def _known_place(self, row: Size, term: Size) -> _Place:
        place = self._place(row, term)
        assert place is not None
        return place

    def _runs(self, rows: Span, depth: Span, most_rows: int, most_depth: int) -> Rows:
        assert self.run is not None
        kernel, b, run = self.kernel, self.kernel.builder, self.run
        lanes, count = power_of_two(most_depth // run, MOST_RUNS), self.depth // run
        table = Matrix(kernel.scratch(DType.int64, most_rows * lanes), b.index(lanes))
        padding = kernel.scratch(self.left.dtype, dims.round_up(run, kernel.width))
        if (fill := self._known_place(0, 0).fill) is not None:
            element = self.left.as_factor(kernel.elements.at(fill, ()))
            padding.fill(0, run, element.spread(kernel.width))
        numbers = b.vector(range(lanes), DType.int64) + kernel.value(depth.start // run)
        number = kernel.variable(count, numbers.minimum(kernel.value(count - 1)))
        with self._each_row(rows) as row:
            base, offset, margins, _ = self._known_place(row, number * run)
            addresses = self._vector(base.to_integer(), offset * base.dtype.itemsize)
            if margins:  # The sign of their union says whether one is negative.
                signs = reduce(operator.or_, (self._vector(b.index(0), x) for x in margins))
                addresses = (signs < 0).select(padding.to_integer(), addresses)
            table.row(kernel.value(row - rows.start)).store(addresses.spread(lanes))
        return Runs(table, b.index(run), padding)

    def _vector(self, start: Val, size: Size) -> Val:
        """`start + size`. The part that differs among the lanes is summed outside the loops."""
        terms, width = dims.terms_of(size), self.kernel.indexer.width
        by_lane = [term for term in terms if width(*map(dims.from_atom, term)) > 1]
        varying = dims.from_terms({term: terms[term] for term in by_lane})
        return start + self.kernel.value(size - varying) + self.kernel.value(varying)

    @contextmanager
    def _each_row(self, rows: Span) -> Iterator[Size]:
        """A loop over `rows` that goes line by line, so that no row costs a division."""
        assert self.windows is not None and isinstance(self.windows.op, ops.Windows)
        kernel, line = self.kernel, self.windows.shape[max(self.windows.op.axes)]
        if (self.rows // line) * line != self.rows:
            with kernel.each(rows) as row:
                yield row
            return
        lines = Span(self.rows // line, rows.start // line, dims.ceil_divide(rows.stop, line))
        with kernel.each(lines) as number:
            first = number * line
            start, stop = dims.maximum(rows.start - first, 0), dims.minimum(rows.stop - first, line)
            with kernel.each(Span(line, start, stop)) as position:
                yield first + position
