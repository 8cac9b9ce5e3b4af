"""The two products of a tile of queries: by `mma.sync`, by `wgmma`, or by multiply-adds.

Each way, a thread holds parts of a few rows of the scores and of the accumulators.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma, wgmma
from stagec.compiler.codegen.gpu.builder import WARP
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.mma import LEFT, RIGHT, chunked, flatten
from stagec.compiler.codegen.gpu.shared_memory import SwizzledTile, Tile
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

THREADS = 128

#: A thread's part of a matrix, row by row.
Registers = list[list[Val]]


class Config(NamedTuple):
    """How a block multiplies, and what it holds: queries, keys, and columns of keys and values."""

    warp_mma: Callable[[GpuKernel, Config], WarpMma]
    dtype: DType
    queries: int
    keys: int
    depth: int
    columns: int


class WarpMma(Protocol):
    threads_per_row: int
    #: The thread's own queries, keys and columns, within the block.
    rows: list[Size]
    keys: list[Size]
    columns: list[Size]

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        """`scores + q @ k.T`."""

    def set_weights(self, weights: Registers) -> None:
        """Takes the weights for `add_values`. A barrier must come between the two."""

    def add_values(self, v: Tile, acc: Registers) -> Registers:
        """`acc + weights @ v`."""


class TensorCoreMma(WarpMma):
    """Each warp has its own queries, in bands of 16. The weights never leave the registers."""

    threads_per_row = 4

    def __init__(self, kernel: GpuKernel, config: Config) -> None:
        self.dtype = config.dtype
        height = config.queries * WARP // THREADS
        #: The first row of each of the warp's bands.
        self._tops = [kernel.warp * height + down for down in range(0, height, mma.M)]
        own_row, own_column = mma.accumulator_corner(kernel)
        self.rows = [top + own_row + down for top in self._tops for down in (0, 8)]
        self.keys, self.columns = (
            [own_column + right + i for right in range(0, count, mma.N) for i in range(2)]
            for count in (config.keys, config.columns)
        )
        #: For each band, its left fragments.
        self._weights: list[Registers] = []

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        acc = _to_fragments(scores)
        for term in range(0, q.columns, 16):
            lefts = [mma.load_fragments(q, LEFT, top, term, is_k_major=True) for top in self._tops]
            for key in range(0, k.rows, 16):
                rights = mma.load_fragments(k, RIGHT, key, term, is_k_major=True)
                self._multiply(lefts, rights, acc, key)
        return _to_rows(acc)

    def set_weights(self, weights: Registers) -> None:
        """Two accumulator fragments, rounded and packed, are one left fragment."""
        self._weights = [
            chunked([mma.pack(x, y, self.dtype) for x, y in chunked(flatten(band), 2)], 4)
            for band in _to_fragments(weights)
        ]

    def add_values(self, v: Tile, acc: Registers) -> Registers:
        fragments = _to_fragments(acc)
        for key in range(0, v.rows, 16):
            lefts = [band[key // 16] for band in self._weights]
            for column in range(0, v.columns, 16):
                rights = mma.load_fragments(v, RIGHT, column, key, is_k_major=False)
                self._multiply(lefts, rights, fragments, column)
        return _to_rows(fragments)

    def _multiply(
        self, lefts: Registers, rights: list[Val], acc: list[Registers], column: int
    ) -> None:
        """Adds each band's product with two right fragments to its 16 columns from `column` on."""
        for left, band in zip(lefts, acc, strict=True):
            for j, right in enumerate(chunked(rights, 2), column // mma.N):
                band[j] = mma.multiply(self.dtype, left, right, band[j])


class WarpgroupMma(TensorCoreMma):
    """The block is one warpgroup, with 64 queries. Keys and values stay in their tiles."""

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        assert isinstance(q, SwizzledTile) and isinstance(k, SwizzledTile)
        terms = range(0, q.columns, wgmma.K)
        lefts, rights = ([wgmma.describe(x, True, 0, term) for term in terms] for x in (q, k))
        (band,) = _to_fragments(scores)
        return _await_rows(wgmma.multiply(self.dtype, lefts, rights, wgmma.fence(flatten(band))))

    def add_values(self, v: Tile, acc: Registers) -> Registers:
        assert isinstance(v, SwizzledTile)
        (weights,), (band,) = self._weights, _to_fragments(acc)
        fenced, count = wgmma.fence(flatten(weights + band)), 4 * len(weights)
        rights = [wgmma.describe(v, False, 0, key) for key in range(0, v.rows, wgmma.K)]
        lefts = chunked(fenced[:count], 4)
        return _await_rows(wgmma.multiply(self.dtype, lefts, rights, fenced[count:]))


def _await_rows(acc: list[Val]) -> Registers:
    return _to_rows([chunked(wgmma.wait(acc), 4)])


def _to_fragments(rows: Registers) -> list[Registers]:
    """The accumulator fragments of each band: two registers of its upper row, two of its lower."""
    return [
        [upper[i : i + 2] + lower[i : i + 2] for i in range(0, len(upper), 2)]
        for upper, lower in chunked(rows, 2)
    ]


def _to_rows(bands: list[Registers]) -> Registers:
    return [flatten(x[half : half + 2] for x in band) for band in bands for half in (0, 2)]


class SimtMma(WarpMma):
    """A register tile for each thread, fed with whole vectors that its neighbors read as well."""

    threads_per_row = 8

    def __init__(self, kernel: GpuKernel, config: Config) -> None:
        dtype, across = config.dtype, self.threads_per_row
        self.kernel, width = kernel, VECTOR_BYTES // dtype.itemsize
        own_row, in_row = kernel.thread // across, kernel.thread % across
        self.rows = [own_row + down for down in range(0, config.queries, THREADS // across)]
        self.keys = [in_row + key for key in range(0, config.keys, across)]
        starts = range(0, config.columns, across * width)
        self.columns = [start + in_row * width + i for start in starts for i in range(width)]
        size = Tile.bytes_for(dtype, config.queries, config.keys) // dtype.itemsize
        self._weights = Tile(kernel, kernel.shared(dtype, size), config.queries, config.keys)

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        return self._multiply(q, lambda first: self._read_columns(k, self.keys, first), scores)

    def set_weights(self, weights: Registers) -> None:
        for row, own in zip(self.rows, weights, strict=True):
            for key, weight in zip(self.keys, own, strict=True):
                self._weights.at(row, key).store(weight)

    def add_values(self, v: Tile, acc: Registers) -> Registers:
        def values(first: Size) -> Registers:
            keys, starts = [first + i for i in range(v.width)], self.columns[:: v.width]
            return [flatten(v.read(key, start) for start in starts) for key in keys]

        return self._multiply(self._weights, values, acc)

    def _read_columns(self, tile: Tile, rows: list[Size], first: Size) -> Registers:
        """A vector's worth of columns from `first` on, each with its elements in `rows`."""
        vectors = [tile.read(row, first) for row in rows]
        return [list(column) for column in zip(*vectors, strict=True)]

    def _multiply(
        self, left: Tile, right_rows: Callable[[Size], Registers], acc: Registers
    ) -> Registers:
        """Adds a product to `acc`. `right_rows` gives a vector's worth of rows from one on."""
        b, steps = self.kernel.builder, left.columns // left.width

        def step(number: Val, carried: list[Val]) -> list[Val]:
            first = self.kernel.variable(steps, number) * left.width
            columns = self._read_columns(left, self.rows, first)
            for column, row in zip(columns, right_rows(first), strict=True):
                pairs = itertools.product(column, row)
                carried = [b.fma(x, y, z) for (x, y), z in zip(pairs, carried, strict=True)]
            return carried

        return chunked(b.fold(0, steps, flatten(acc), step), len(acc[0]))
