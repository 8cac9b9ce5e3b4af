"""The forms in which the register tiles read the rows of a left operand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: Given a step `k` of a run, gives the factor of each row of a tile. In a turn of several steps
#: from `k` on, it is also given which of those is meant.
Factors: TypeAlias = Callable[[Val, int | None], Iterator[Val]]
#: Adds a run of steps to the sums, given its first step, its length, its factors and the sums.
_AddRun: TypeAlias = Callable[[Val, Val, Factors, list[Val]], list[Val]]


def consecutive(rows: list[Ptr], k: Val, shift: int | None) -> Iterator[Val]:
    """The `Factors` of `rows` whose terms follow each other."""
    assert isinstance(k.builder.target, CpuTarget)
    blocking = blocking_for(k.builder.target)
    if shift is not None and blocking.multiplies_by_lane:
        lanes = min(blocking.unroll, blocking.vector_bytes // rows[0].dtype.itemsize)
        first, lane = shift - shift % lanes, shift % lanes
        return ((row + k + first).load(lanes, constant=True).lane(lane) for row in rows)
    return ((row + k)[shift or 0] for row in rows)


class Matrix(NamedTuple):
    """Rows, or panels, that are `stride` elements apart."""

    start: Ptr
    stride: Val

    def row(self, number: Val) -> Ptr:
        return self.start + number * self.stride

    def from_row(self, number: Val) -> Matrix:
        return self._replace(start=self.row(number))

    def fold(self, height: int, depth: Val, sums: list[Val], add: _AddRun) -> list[Val]:
        """Passes the first `height` rows to `add`."""
        # If LLVM saw the stride, it would add up the addresses anew in each step.
        rows = [depth.builder.opaque(self.start + self.stride * row) for row in range(height)]
        return add(depth.like(0), depth, partial(consecutive, rows), sums)


class Runs(NamedTuple):
    """Rows whose terms lie in runs of `length`, as a window has a run of channels for each tap.

    `table` has a row of addresses for each row. `model` only tells the dtype behind them.
    """

    table: Matrix
    length: Val
    model: Ptr

    def from_row(self, number: Val) -> Runs:
        return self._replace(table=self.table.from_row(number))

    def fold(self, height: int, depth: Val, sums: list[Val], add: _AddRun) -> list[Val]:
        def add_run(number: Val, sums: list[Val]) -> list[Val]:
            entries = (self.table.start + number + self.table.stride * i for i in range(height))
            rows = [entry.load_pointer(self.model.dtype) for entry in entries]
            return add(number * self.length, self.length, partial(consecutive, rows), sums)

        count = depth.to(DType.uint32) // self.length.to(DType.uint32)
        return depth.builder.fold(0, count, sums, add_run, runs=True)


class Scattered(NamedTuple):
    """Rows whose terms lie anywhere: the term `k` of a row is `base[rows[row] + terms[k]]`."""

    base: Ptr
    rows: Ptr
    terms: Ptr

    def from_row(self, number: Val) -> Scattered:
        return self._replace(rows=self.rows + number)

    def fold(self, height: int, depth: Val, sums: list[Val], add: _AddRun) -> list[Val]:
        rows = [self.base + self.rows[row] for row in range(height)]

        def factors(k: Val, shift: int | None) -> Iterator[Val]:
            return consecutive(rows, (self.terms + k)[shift or 0], None)

        return add(depth.like(0), depth, factors, sums)


#: The forms in which tiles read a left operand.
Rows: TypeAlias = Matrix | Runs | Scattered
