"""How a warp multiplies its share of a stage: by `mma.sync`, by `wgmma`, or by multiply-adds."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma, wgmma
from stagec.compiler.codegen.gpu.builder import WARP
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.loaders import TileLoader
from stagec.compiler.codegen.gpu.mma import LEFT, RIGHT, chunked, flatten
from stagec.compiler.codegen.gpu.shared_memory import SwizzledTile
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import unflatten_index

#: How the threads of a warp that uses no tensor cores lie over its rows and columns.
_LANES = (4, 8)


@dataclass
class WarpMma(ABC):
    """`warps` lie over the rows and columns of a block. A stage is cut along k into slices."""

    kernel: GpuKernel
    loaders: Sequence[TileLoader]
    warps: tuple[int, int]

    def __post_init__(self) -> None:
        self.dtype, self.block_k = self.loaders[LEFT].dtype, self.loaders[LEFT].block_k
        self.is_k_major = [loader.operand.is_k_major for loader in self.loaders]
        #: The rows and columns of a warp's tile, and the first of each in the block's tile.
        self.shape = [x.block_mn // n for x, n in zip(self.loaders, self.warps, strict=True)]
        place = unflatten_index(self.kernel.warp, self.warps)
        self.corner = [i * size for i, size in zip(place, self.shape, strict=True)]

    @property
    @abstractmethod
    def slices(self) -> int:
        """The number of slices in a stage."""

    @abstractmethod
    def zeros(self) -> list[Val]:
        """A thread's accumulators, before any term."""

    @abstractmethod
    def load(self, tiles: Sequence[SwizzledTile], k_slice: int) -> list[Val]:
        """The operands of one slice of a stage, in registers."""

    @abstractmethod
    def multiply(self, operands: list[Val], acc: list[Val]) -> list[Val]:
        """`acc`, with the product of a slice added."""

    @abstractmethod
    def results(self, acc: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        """Vectors of sums, each with its row and its first column in the block's tile."""


class TensorCoreMma(WarpMma):
    """The accumulators are fragments of four registers, row by row."""

    @property
    def slices(self) -> int:
        return self.block_k // mma.k_of(self.dtype)

    def zeros(self) -> list[Val]:
        return [self.kernel.builder.constant(0, DType.float32)] * (math.prod(self.shape) // WARP)

    def load(self, tiles: Sequence[SwizzledTile], k_slice: int) -> list[Val]:
        k, registers = k_slice * mma.k_of(self.dtype), []
        for side, (tile, is_k_major) in enumerate(zip(tiles, self.is_k_major, strict=True)):
            for offset in range(0, self.shape[side], mma.M):
                mn = self.corner[side] + offset
                registers += mma.load_fragments(tile, side, mn, k, is_k_major)
        return registers

    def multiply(self, operands: list[Val], acc: list[Val]) -> list[Val]:
        if self.dtype is DType.float32:
            operands = list(map(mma.to_tf32, operands))
        left_registers = 4 * self.shape[LEFT] // mma.M
        lefts, rights = chunked(operands[:left_registers], 4), chunked(operands[left_registers:], 2)
        rows = chunked(chunked(acc, 4), len(rights))
        for i, (left, row) in enumerate(zip(lefts, rows, strict=True)):
            # Going back and forth lets consecutive instructions share an operand.
            for j in reversed(range(len(row))) if i % 2 else range(len(row)):
                row[j] = mma.multiply(self.dtype, left, rights[j], row[j])
        return flatten(flatten(rows))

    def results(self, acc: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        own_m, own_n = mma.accumulator_corner(self.kernel)
        for number, fragment in enumerate(chunked(acc, 4)):
            i, j = divmod(number, self.shape[RIGHT] // mma.N)
            m, n = self.corner[LEFT] + i * mma.M + own_m, self.corner[RIGHT] + j * mma.N + own_n
            yield m, n, self.kernel.builder.join(fragment[:2])
            yield m + 8, n, self.kernel.builder.join(fragment[2:])


class WarpgroupMma(TensorCoreMma):
    """Each warp has 16 whole rows. A stage is one slice, which stays in shared memory.

    `multiply` only starts the products: see `wgmma.py`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.shape[LEFT] == mma.M and self.warps[RIGHT] == 1
        self._first_row = wgmma.first_row(self.kernel)

    @property
    def slices(self) -> int:
        return 1

    def load(self, tiles: Sequence[SwizzledTile], k_slice: int) -> list[Val]:
        """The descriptors of the left and the right operand, for each `wgmma` in turn."""
        corner: list[Val | int] = [self._first_row, 0]
        return [
            wgmma.describe(tiles[side], self.is_k_major[side], corner[side], k).bits
            for k in range(0, self.block_k, wgmma.K)
            for side in (LEFT, RIGHT)
        ]

    def multiply(self, operands: list[Val], acc: list[Val]) -> list[Val]:
        lefts, rights = (
            [wgmma.Descriptor(bits, self.is_k_major[side]) for bits in operands[side::2]]
            for side in (LEFT, RIGHT)
        )
        return wgmma.multiply(self.dtype, lefts, rights, wgmma.fence(acc))


class SimtMma(WarpMma):
    """The accumulators are a vector of columns for each row. A slice is one vector along k.

    Every read of shared memory is a whole vector, and those of a warp lie in different banks.
    """

    @property
    def slices(self) -> int:
        return self.block_k // self.loaders[LEFT].full_width

    def _run(self, side: int) -> int:
        """How many consecutive rows or columns a thread has."""
        return 1 if self.is_k_major[side] else self.loaders[side].full_width

    def _own(self, side: int) -> list[Size]:
        """The thread's rows or columns."""
        run, lane = self._run(side), unflatten_index(self.kernel.lane, _LANES)[side]
        starts = range(0, self.shape[side], _LANES[side] * run)
        return [self.corner[side] + lane * run + start + i for start in starts for i in range(run)]

    def zeros(self) -> list[Val]:
        zero = self.kernel.builder.constant(0, self.dtype, len(self._own(RIGHT)))
        return [zero] * len(self._own(LEFT))

    def load(self, tiles: Sequence[SwizzledTile], k_slice: int) -> list[Val]:
        """For each side and then each k, a vector over the thread's rows or columns."""
        kernel, by_k = self.kernel, list[Sequence[Val]]()
        for side, tile in enumerate(tiles):
            own, first_k = self._own(side), k_slice * tile.width
            if self.is_k_major[side]:
                by_k += zip(*[tile.read(mn, first_k) for mn in own], strict=True)
            else:
                for k in range(first_k, first_k + tile.width):
                    by_k.append(flatten(tile.read(k, mn) for mn in own[:: tile.width]))
        return [kernel.builder.join(lanes) for lanes in by_k]

    def multiply(self, operands: list[Val], acc: list[Val]) -> list[Val]:
        b, (lefts, rights) = self.kernel.builder, chunked(operands, len(operands) // 2)
        for left, right in zip(lefts, rights, strict=True):
            acc = [b.fma(left.lane(i), right, row) for i, row in enumerate(acc)]
        return acc

    def results(self, acc: list[Val]) -> Iterator[tuple[Size, Size, Val]]:
        run, columns = self._run(RIGHT), self._own(RIGHT)
        for m, row in zip(self._own(LEFT), acc, strict=True):
            for j in range(0, len(columns), run):
                yield m, columns[j], self.kernel.builder.join([row.lane(j + i) for i in range(run)])
