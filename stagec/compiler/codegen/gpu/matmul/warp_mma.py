"""How a warp multiplies its share of two tiles: on the tensor cores, or by fused multiply-adds.

A block of the depth is cut into slices. `load` reads one slice's operands into registers, and
`multiply` adds their product to the sums.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma, wgmma
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.loaders import Tile
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import unflatten_index

#: The rows and columns of one `mma.sync`.
_ROWS, _COLUMNS = 16, 8
#: How the threads of a warp that multiplies by itself lie over its rows and columns.
_LANES = (4, 8)


@dataclass
class Core(ABC):
    """`warps` lie over the rows and columns of a block, whose operands are `tiles`."""

    kernel: GpuKernel
    tiles: tuple[Tile, Tile]
    warps: tuple[int, int]

    @property
    @abstractmethod
    def slices(self) -> int:
        """How many a stage has."""

    @abstractmethod
    def zeros(self) -> list[Val]:
        """A thread's sums, before any term."""

    @abstractmethod
    def load(self, stages: Sequence[Ptr], number: int) -> list[Val]:
        """The operands of one slice of `stages`."""

    @abstractmethod
    def multiply(self, operands: list[Val], sums: list[Val]) -> list[Val]:
        """`sums`, with the product of a slice added."""

    @abstractmethod
    def results(self, sums: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        """The row and the first column in the block of each run of sums."""

    def _extent(self, side: int) -> int:
        """The lines that a warp has of one operand."""
        return self.tiles[side].lines // self.warps[side]

    def _first(self, side: int) -> Size:
        place = unflatten_index(self.kernel.warp, self.warps)
        return dims.multiply(place[side], self._extent(side))


class TensorCore(Core):
    """The sums are fragments, row by row."""

    @property
    def slices(self) -> int:
        return self.tiles[0].depth // mma.depth_of(self.tiles[0].dtype)

    def zeros(self) -> list[Val]:
        count = self._extent(0) * self._extent(1) // (_ROWS * _COLUMNS)
        return [self.kernel.builder.constant(0, DType.float32)] * (4 * count)

    def load(self, stages: Sequence[Ptr], number: int) -> list[Val]:
        return [
            register
            for side in (0, 1)
            for line in range(0, self._extent(side), _ROWS)
            for register in self._fragments(side, stages[side], line, number)
        ]

    def _fragments(self, side: int, stage: Ptr, line: int, number: int) -> list[Val]:
        """16 lines of a slice: one fragment of the left operand, or two of the right one."""
        kernel, tile = self.kernel, self.tiles[side]
        first = dims.add(self._first(side), line)

        def address(quarter: Size, line: Size, term: Size) -> Ptr:
            halves = unflatten_index(quarter, (2, 2))
            line = dims.add(dims.add(first, line), halves[1 - side], _COLUMNS)
            term = dims.add(term, dims.add(halves[side], 2 * number), tile.chunk)
            return tile.address(kernel, stage, line, term)

        quarter, row = unflatten_index(kernel.lane, (4, 8))
        if tile.operand.is_depth_major:
            return mma.load_matrices(address(quarter, row, 0))
        if tile.dtype.is_half:
            return mma.load_matrices(address(quarter, 0, row), transposed=True)
        place = unflatten_index(kernel.lane, (8, 4))  # `ldmatrix` cannot turn 32-bit elements.
        return [address(i, *place).cast(DType.uint32).load() for i in range(4)]

    def multiply(self, operands: list[Val], sums: list[Val]) -> list[Val]:
        dtype, down, across = self.tiles[0].dtype, *self._fragment_counts
        if dtype is DType.float32:
            operands = list(map(mma.to_tf32, operands))
        left, right, sums = operands[: 4 * down], operands[4 * down :], list(sums)
        for i in range(down):
            # Going back and forth lets consecutive instructions share an operand.
            for j in range(across)[:: -1 if i % 2 else 1]:
                place = slice(4 * (i * across + j), 4 * (i * across + j + 1))
                factors = left[4 * i : 4 * i + 4], right[2 * j : 2 * j + 2]
                sums[place] = mma.multiply(dtype, *factors, sums[place])
        return sums

    def results(self, sums: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        group, pair = unflatten_index(self.kernel.lane, (8, 4))
        row, column = dims.add(self._first(0), group), dims.add(self._first(1), pair, 2)
        for number in range(0, len(sums), 2):
            i, j = divmod(number // 4, self._fragment_counts[1])
            lower = number // 2 % 2 * _ROWS // 2
            run = self.kernel.builder.join(sums[number : number + 2])
            yield dims.add(row, i * self._band_step + lower), dims.add(column, j * _COLUMNS), run

    @property
    def _band_step(self) -> int:
        """The rows from one of a warp's fragments to the next below it."""
        return _ROWS

    @property
    def _fragment_counts(self) -> tuple[int, int]:
        return self._extent(0) // _ROWS, self._extent(1) // _COLUMNS


class WarpGroupCore(TensorCore):
    """Each warp has whole rows, in bands of 16. A stage is one slice, which stays where it is.

    `multiply` only starts the products: see `wgmma.py`.
    """

    def __init__(self, kernel: GpuKernel, tiles: tuple[Tile, Tile], warps: tuple[int, int]) -> None:
        super().__init__(kernel, tiles, warps)
        self._first_row = wgmma.first_row(kernel)

    @property
    def slices(self) -> int:
        return 1

    @property
    def _band_step(self) -> int:
        return self.warps[0] * _ROWS

    def _first(self, side: int) -> Size:
        return 0 if side else dims.multiply(self.kernel.warp, _ROWS)

    def load(self, stages: Sequence[Ptr], number: int) -> list[Val]:
        """For each 16 terms, the descriptors of the right operand and of each band of the left."""

        def describe(side: int, line: Val | int, term: int) -> Val:
            tile = self.tiles[side]
            matrix = tile.in_stage(stages[side])
            return wgmma.describe(matrix, tile.operand.is_depth_major, line, term).bits

        bands = [self._first_row + i for i in range(0, self.tiles[0].lines, self._band_step)]
        descriptors = []
        for term in range(0, self.tiles[0].depth, wgmma.DEPTH):
            descriptors += [describe(1, 0, term), *(describe(0, row, term) for row in bands)]
        return descriptors

    def multiply(self, operands: list[Val], sums: list[Val]) -> list[Val]:
        b, bands = self.kernel.builder, self._fragment_counts[0]
        majors, length = [tile.operand.is_depth_major for tile in self.tiles], len(sums) // bands
        sums = wgmma.begin(b, sums)
        for first in range(0, len(operands), 1 + bands):
            right = wgmma.Descriptor(operands[first], majors[1])
            for band in range(bands):
                left = wgmma.Descriptor(operands[first + 1 + band], majors[0])
                own = slice(band * length, (band + 1) * length)
                sums[own] = wgmma.multiply(self.tiles[0].dtype, left, right, sums[own])
        wgmma.commit(b)
        return sums


class ScalarCore(Core):
    """The sums are a vector of columns for each row. A slice is the terms of one chunk.

    Every read of shared memory is a whole chunk, and those of a warp lie in different banks.
    """

    @property
    def slices(self) -> int:
        return self.tiles[0].depth // self.tiles[0].chunk

    def _run(self, side: int) -> int:
        """How many consecutive lines a thread has."""
        tile = self.tiles[side]
        return 1 if tile.operand.is_depth_major else tile.chunk

    def _lines(self, side: int) -> list[Size]:
        run, lane = self._run(side), unflatten_index(self.kernel.lane, _LANES)[side]
        first = dims.add(self._first(side), lane, run)
        starts = range(0, self._extent(side), _LANES[side] * run)
        return [dims.add(first, start + i) for start in starts for i in range(run)]

    def zeros(self) -> list[Val]:
        zero = self.kernel.builder.constant(0, self.tiles[0].dtype, len(self._lines(1)))
        return [zero] * len(self._lines(0))

    def load(self, stages: Sequence[Ptr], number: int) -> list[Val]:
        """For each side and then each term, a vector of the thread's lines."""
        kernel, vectors = self.kernel, []
        for side, (tile, stage) in enumerate(zip(self.tiles, stages, strict=True)):
            size, lines = tile.chunk, self._lines(side)
            terms = range(number * size, (number + 1) * size)
            if tile.operand.is_depth_major:
                chunks = [tile.address(kernel, stage, line, terms[0]).load(size) for line in lines]
                vectors += [kernel.builder.join([c.lane(i) for c in chunks]) for i in range(size)]
                continue
            for term in terms:
                chunks = [tile.address(kernel, stage, i, term).load(size) for i in lines[::size]]
                vectors.append(
                    kernel.builder.join([c.lane(i) for c in chunks for i in range(size)])
                )
        return vectors

    def multiply(self, operands: list[Val], sums: list[Val]) -> list[Val]:
        b, terms = self.kernel.builder, len(operands) // 2
        for rows, columns in zip(operands[:terms], operands[terms:], strict=True):
            sums = [b.fma(rows.lane(i), columns, total) for i, total in enumerate(sums)]
        return sums

    def results(self, sums: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        run, columns = self._run(1), self._lines(1)
        for row, vector in zip(self._lines(0), sums, strict=True):
            for j in range(0, len(columns), run):
                lanes = [vector.lane(j + i) for i in range(run)]
                yield row, columns[j], self.kernel.builder.join(lanes)
