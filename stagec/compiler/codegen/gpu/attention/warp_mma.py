"""The two products of a tile of queries: with the keys, and with the values.

Either way a thread holds a few rows of the scores and of the sums, each shared with its neighbors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma, wgmma
from stagec.compiler.codegen.gpu.attention.operands import SwizzledTile, Tile, narrow_dtype
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.compiler.codegen.gpu.wgmma import STRIP
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

THREADS = 128
#: The longest row of a tile of queries or keys. Longer ones are multiplied in parts.
_DEPTH_BYTES = 512
#: The most columns of values that a block takes. Further ones go to other blocks.
_MOST_COLUMNS = 128


class Blocking(NamedTuple):
    """What a block holds at once: queries, keys, terms of their products, and columns of values."""

    dtype: DType
    queries: int
    keys: int
    depth: int
    columns: int
    #: The warpgroups that multiply by `wgmma`, if any.
    warp_groups: int = 0
    #: The blocks that a multiprocessor must have the registers for.
    residents: int = 1

    @property
    def threads(self) -> int:
        return THREADS * max(self.warp_groups, 1)


def choose_blocking(kernel: GpuKernel, node: Node) -> Blocking:
    """The largest tiles that fit the registers, with fewer queries if blocks would be scarce."""
    dtype = _multiplied_dtype(kernel, node)
    *batch, queries, value_size = node.output.shape
    depth = _covering(node.inputs[0].shape[-1], 16, _DEPTH_BYTES // dtype.itemsize)
    columns = _covering(value_size, 32 if dtype is DType.float32 else 16, _MOST_COLUMNS)
    keys = 64 if max(depth, columns) <= 64 else 32

    def may_fill_gpu(height: int) -> bool:
        blocks = dims.product((*batch, dims.floor_divide(queries, height)))
        return dims.bounds(blocks)[1] >= 2 * kernel.target.multiprocessors

    if dtype is DType.float64:
        return Blocking(dtype, 32, 32, depth, min(columns, _MOST_COLUMNS // 2))
    if dtype is DType.float32:
        return Blocking(dtype, 64 if may_fill_gpu(64) else 32, keys, depth, columns)
    # Tall tiles halve the reads of shared memory, but leave no registers for a mask or for bounds.
    is_plain = all(dims.product(x.shape[-2:]) == 1 or x.dtype.is_integer for x in node.inputs[3:])
    fills_strips = node.inputs[0].shape[-1] == depth and {depth, columns} <= {STRIP, 2 * STRIP}
    if kernel.target.is_hopper and is_plain and fills_strips:
        return Blocking(dtype, 64, 64, depth, columns, warp_groups=1)
    if is_plain and depth <= 128 and isinstance(queries, int) and may_fill_gpu(128):
        return Blocking(dtype, 128, keys, depth, columns)
    return Blocking(dtype, 64, 64, depth, columns)


def _multiplied_dtype(kernel: GpuKernel, node: Node) -> DType:
    """A 16-bit float if the operands are, and the result is rounded as the weights then will be."""
    dtype, *others = {narrow_dtype(value) for value in node.inputs[:3]}
    readers = [reader.op for reader in kernel.graph.readers()[node.output]]
    return dtype if not others and readers == [ops.Cast(dtype)] else node.output.dtype


def _covering(size: Size, multiple: int, most: int) -> int:
    """A tile's side for an axis of `size`. For a symbolic one it is a middling guess."""
    wanted = min(max(size, 1), most) if isinstance(size, int) else most // 2
    return -(-wanted // multiple) * multiple


#: A thread's part of a matrix, row by row.
Registers = list[list[Val]]


class Products(Protocol):
    #: The neighbors that share a row.
    sharers: int
    #: The thread's own queries, keys and columns, within the block.
    rows: list[Size]
    keys: list[Size]
    columns: list[Size]

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        """`scores + q @ k.T`."""

    def publish(self, weights: Registers) -> None:
        """Takes the weights for `add_values`. A barrier must come between the two."""

    def add_values(self, v: Tile, sums: Registers) -> Registers:
        """`sums + weights @ v`."""


class TensorCores:
    """Each warp has its own queries, in bands of 16. The weights never leave the registers."""

    sharers = 4

    def __init__(self, kernel: GpuKernel, blocking: Blocking) -> None:
        self.kernel, self.dtype = kernel, blocking.dtype
        height = blocking.queries * WARP // THREADS
        self._first_row = dims.multiply(kernel.warp, height)
        own_row = dims.add(self._first_row, dims.floor_divide(kernel.lane, 4))
        pair = dims.multiply(dims.modulo(kernel.lane, 4), 2)
        self.rows = [dims.add(own_row, down) for down in range(0, height, 8)]
        self.keys, self.columns = (
            [dims.add(pair, right + i) for right in range(0, count, 8) for i in range(2)]
            for count in (blocking.keys, blocking.columns)
        )
        self._weights: Registers = []

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        scores = [list(row) for row in scores]
        for term in range(0, q.columns, 16):
            bands = [
                self._square(q, dims.add(self._first_row, down), term, down_first=True)
                for down in range(0, 8 * len(self.rows), 16)
            ]
            for key in range(0, k.rows, 16):
                self._multiply(bands, self._square(k, key, term, down_first=False), scores, key)
        return scores

    def publish(self, weights: Registers) -> None:
        self._weights = [
            [mma.pack(row[i], row[i + 1], self.dtype) for i in range(0, len(row), 2)]
            for row in weights
        ]

    def add_values(self, v: Tile, sums: Registers) -> Registers:
        sums = [list(row) for row in sums]
        for key in range(0, v.rows, 16):
            pair = key // 8
            bands = [
                [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]]
                for upper, lower in zip(self._weights[::2], self._weights[1::2], strict=True)
            ]
            for column in range(0, v.columns, 16):
                square = self._square(v, key, column, down_first=True, transposed=True)
                self._multiply(bands, square, sums, column)
        return sums

    def _square(
        self, tile: Tile, row: Size, column: int, *, down_first: bool, transposed: bool = False
    ) -> list[Val]:
        """The quarters of 16 x 16 elements. The second is below the first if `down_first`."""
        lane = self.kernel.lane
        halves = dims.modulo(dims.floor_divide(lane, 8), 2), dims.floor_divide(lane, 16)
        lower, right = halves if down_first else reversed(halves)
        own_row = dims.add(dims.add(row, dims.modulo(lane, 8)), lower, 8)
        place = tile.at(self.kernel, own_row, dims.add(column, right, 8))
        return mma.load_matrices(place, transposed=transposed)

    def _multiply(self, bands: Registers, square: list[Val], sums: Registers, column: int) -> None:
        """Adds the product of each band with a square to the 16 columns of `sums` at `column`."""
        for band, upper, lower in zip(bands, sums[::2], sums[1::2], strict=True):
            for half in (0, 2):
                pair = slice(column // 4 + half, column // 4 + half + 2)
                right = square[half : half + 2]
                added = mma.multiply(self.dtype, band, right, upper[pair] + lower[pair])
                upper[pair], lower[pair] = added[:2], added[2:]


class WarpGroups(TensorCores):
    """Four warps multiply 64 queries at a time, by keys and values that stay in their tiles."""

    def __init__(self, kernel: GpuKernel, blocking: Blocking) -> None:
        super().__init__(kernel, blocking)
        own_row = dims.add(dims.floor_divide(kernel.lane, 4), kernel.warp, 16)
        bands = range(0, blocking.queries, blocking.warp_groups * wgmma.ROWS)
        self.rows = [dims.add(own_row, band + down) for band in bands for down in (0, 8)]
        first_row = wgmma.first_row(kernel)
        self._bands = [first_row + band for band in bands]

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        assert isinstance(q, SwizzledTile) and isinstance(k, SwizzledTile)
        b, terms = self.kernel.builder, range(0, q.columns, wgmma.DEPTH)
        left = [[wgmma.describe(q.strips, True, row, i) for i in terms] for row in self._bands]
        right = [wgmma.describe(k.strips, True, 0, i) for i in terms]
        return self._products(left, right, wgmma.begin(b, _as_fragments(scores)))

    def add_values(self, v: Tile, sums: Registers) -> Registers:
        assert isinstance(v, SwizzledTile)
        weights = _as_fragments(self._weights, 1)
        ready = wgmma.begin(self.kernel.builder, [*weights, *_as_fragments(sums)])
        fragments = in_rows(ready[: len(weights)], len(weights) // 4)
        right = [wgmma.describe(v.strips, False, 0, i) for i in range(0, v.rows, wgmma.DEPTH)]
        left = [fragments[i : i + len(right)] for i in range(0, len(fragments), len(right))]
        return self._products(left, right, ready[len(weights) :])

    def _products(
        self,
        left: Sequence[Sequence[wgmma.Descriptor | list[Val]]],
        right: Sequence[wgmma.Descriptor],
        sums: list[Val],
    ) -> Registers:
        """Adds to each band of `sums` the products of its operands with `right`."""
        b, started = self.kernel.builder, []
        for operands, band in zip(left, in_rows(sums, len(left)), strict=True):
            for pair in zip(operands, right, strict=True):
                band = wgmma.multiply(self.dtype, *pair, band)
            started += band
        wgmma.commit(b)
        return [
            [x for first in range(half, len(band), 4) for x in band[first : first + 2]]
            for band in in_rows(wgmma.wait(b, started), len(left))
            for half in (0, 2)
        ]


def _as_fragments(rows: Registers, run: int = 2) -> list[Val]:
    """The registers of each band, in which `run` of its upper row and of its lower alternate."""
    return [
        x
        for band in zip(rows[::2], rows[1::2], strict=True)
        for first in range(0, len(band[0]), run)
        for row in band
        for x in row[first : first + run]
    ]


class MultiplyAdds:
    """A register tile for each thread, fed with whole vectors that its neighbors read as well."""

    sharers = 8

    def __init__(self, kernel: GpuKernel, blocking: Blocking) -> None:
        dtype = blocking.dtype
        self.kernel, self.width = kernel, VECTOR_BYTES // dtype.itemsize
        own_row = dims.floor_divide(kernel.thread, self.sharers)
        sharer = dims.modulo(kernel.thread, self.sharers)
        downs = range(0, blocking.queries, THREADS // self.sharers)
        self.rows = [dims.add(own_row, down) for down in downs]
        self.keys = [dims.add(sharer, key) for key in range(0, blocking.keys, self.sharers)]
        self.columns = [
            dims.add(right + i, sharer, self.width)
            for right in range(0, blocking.columns, self.sharers * self.width)
            for i in range(self.width)
        ]
        size = Tile.bytes_for(dtype, blocking.queries, blocking.keys)
        room = kernel.shared(dtype, size // dtype.itemsize)
        self._weights = Tile(room, blocking.queries, blocking.keys)

    def score(self, q: Tile, k: Tile, scores: Registers) -> Registers:
        def terms_of_keys(first: Size) -> Registers:
            return transposed([self._vector(k, key, first) for key in self.keys])

        return self._multiply(q, terms_of_keys, scores)

    def publish(self, weights: Registers) -> None:
        for row, own in zip(self.rows, weights, strict=True):
            for key, weight in zip(self.keys, own, strict=True):
                self._weights.at(self.kernel, row, key).store(weight)

    def add_values(self, v: Tile, sums: Registers) -> Registers:
        def values(first: Size) -> Registers:
            keys, starts = (dims.add(first, i) for i in range(self.width)), self.columns
            return [
                [x for column in starts[:: self.width] for x in self._vector(v, key, column)]
                for key in keys
            ]

        return self._multiply(self._weights, values, sums)

    def _vector(self, tile: Tile, row: Size, column: Size) -> list[Val]:
        vector = tile.at(self.kernel, row, column).load(self.width)
        return [vector.lane(i) for i in range(self.width)]

    def _multiply(
        self, left: Tile, right_rows: Callable[[Size], Registers], sums: Registers
    ) -> Registers:
        """Adds a product to `sums`. `right_rows` gives a vector's worth of rows from a term on."""
        b, steps = self.kernel.builder, left.columns // self.width

        def step(number: Val, carried: list[Val]) -> list[Val]:
            first = dims.multiply(self.kernel.indexer.variable(steps, number), self.width)
            factors = transposed([self._vector(left, row, first) for row in self.rows])
            for column, row in zip(factors, right_rows(first), strict=True):
                pairs = ((x, y) for x in column for y in row)
                carried = [b.fma(x, y, z) for (x, y), z in zip(pairs, carried, strict=True)]
            return carried

        return in_rows(b.fold(0, steps, flat(sums), step), len(sums))


def flat(rows: Registers) -> list[Val]:
    return [x for row in rows for x in row]


def in_rows(values: Sequence[Val], rows: int) -> Registers:
    length = len(values) // rows
    return [list(values[i : i + length]) for i in range(0, len(values), length)]


def transposed(rows: Registers) -> Registers:
    return [list(column) for column in zip(*rows, strict=True)]
