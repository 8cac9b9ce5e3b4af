"""The instructions of AArch64's i8mm, and the register tiles that multiply with them.

One multiplies eight terms of two rows with those of two columns, which is twice the work of `sdot`.
A vector of sums is thus a square of 2 by 2, and the squares are made rows again at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.dots import DotTiling
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget


def _pair_zeros(b: Builder, rows: int, columns: int) -> list[Val]:
    """The sums that `_add_pairs` begins with: a vector for each two rows and two columns."""
    return [b.constant(0, DType.int32, 4)] * ((rows + 1) // 2 * columns // 2)


def _add_pairs(instruction: str, rows: list[Val], columns: list[Val], sums: list[Val]) -> list[Val]:
    """Adds one step, which is a word of each of `rows`, and two words in each of `columns`."""
    b, totals = rows[0].builder, iter(sums)
    pairs = (b.join([rows[i], rows[min(i + 1, len(rows) - 1)]]) for i in range(0, len(rows), 2))
    return [multiply_pairs(instruction, x, y, next(totals)) for x in pairs for y in columns]


def multiply_pairs(instruction: str, rows: Val, columns: Val, sums: Val) -> Val:
    """Adds the 2 by 2 product of two rows and two columns to `sums`, row by row."""
    operands = [sums.builder.reinterpret(x, DType.int8) for x in (rows, columns)]
    name = f"llvm.aarch64.neon.{instruction}"
    return sums.builder.intrinsic(name, [sums, *operands], sums.dtype, sums.lanes)


def _rows_of_pairs(sums: list[Val], rows: int) -> list[list[Val]]:
    """The `sums` of `_add_pairs`, as the vectors of each row."""
    across = len(sums) // ((rows + 1) // 2)

    def vectors(row: int) -> list[Val]:
        own, lane = sums[row // 2 * across :][:across], row % 2 * 2
        lanes = [lane, lane + 1, lane + 4, lane + 5]
        return [x.shuffle(y, lanes) for x, y in zip(own[::2], own[1::2], strict=True)]

    return list(map(vectors, range(rows)))


def sum_group(
    rows: list[Ptr], steps: int, columns_at: Callable[[Val], list[Val]], width: int
) -> list[list[Val]]:
    """The vectors of each row's sums, for an even number of `steps` and `width` signed columns."""
    b = rows[0].builder

    def turn(first: Val, sums: list[Val]) -> list[Val]:
        words = [(row.cast(DType.int64) + first).load(2) for row in rows]
        for i in range(2):
            sums = _add_pairs("smmla", [x.lane(i) for x in words], columns_at(first + i), sums)
        return sums

    zeros = _pair_zeros(b, len(rows), width)
    return _rows_of_pairs(b.fold(0, steps, zeros, turn, 2, runs=True), len(rows))


class PairTiling(DotTiling):
    """Tiles for an instruction of `ROW_PAIRS`. Their words have 64 bits."""

    def __init__(self, target: CpuTarget, rows: Size, instruction: str, width: int) -> None:
        super().__init__(target, rows, instruction, width)
        self._unroll = 2  # One load has two steps of a row.

    def _panels_for(self, height: int) -> int:
        return super()._panels_for(height + height % 2)

    def _load_row(self, place: Ptr) -> Val:
        return place.load(self._piece)

    def _zeros(self, b: Builder, height: int, pieces: int) -> list[Val]:
        return _pair_zeros(b, height, pieces * self._piece)

    def _add_step(self, factors: Iterator[Val], pieces: list[Val], sums: list[Val]) -> list[Val]:
        columns = [x.shuffle(x, [i, i + 1]) for x in pieces for i in range(0, x.lanes, 2)]
        return _add_pairs(self.instruction, list(factors), columns, sums)

    def _in_order(self, sums: list[Val], height: int) -> list[Val]:
        vectors = [vector for row in _rows_of_pairs(sums, height) for vector in row]
        while vectors[0].lanes < self._piece:
            lanes = list(range(2 * vectors[0].lanes))
            vectors = [
                x.shuffle(y, lanes) for x, y in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors
