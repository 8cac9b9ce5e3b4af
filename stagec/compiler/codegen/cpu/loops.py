"""The generator of elementwise and layout kernels, which has two kinds of loop.

Most kernels take one vector after another, by `vector_loops.py`. If an operand is read transposed,
the domain is cut into tiles instead. That operand's tile is transposed in registers, into scratch
memory that stays in the first cache, and the kernel's own loop reads it there. A plain copy goes
straight to its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.reads import (
    Reads,
    TileAxes,
    TransposedRead,
    find_transposed_reads,
)
from stagec.compiler.codegen.common.sizes import Span, exceeds
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, points_in_task
from stagec.compiler.codegen.cpu.reductions import emit_reductions
from stagec.compiler.codegen.cpu.vector_loops import VectorLoops, unrolled_axes
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import flatten_index

_TILE_SIDE = 64
#: A copy of more bytes than this misses the caches, and gains from longer runs of memory.
_CACHED_BYTES, _LARGE_TILE_SIDE = 12 << 20, 256
#: The side of a square that is transposed in registers.
_MOST_SQUARE_SIDE = 8
_MOVED_AS = {1: DType.uint8, 2: DType.uint16, 4: DType.uint32, 8: DType.uint64}


def emit_loops(kernel: Kernel) -> None:
    """Emits a kernel that has no op with a generator of its own."""
    reads, reductions = kernel.choose_domain()
    if reductions:
        emit_reductions(kernel, reads, reductions)
        return
    transposed_reads = find_transposed_reads(kernel.elements, reads)
    if transposed_reads and not unrolled_axes(kernel, reads):
        _Transposing(kernel, reads, transposed_reads).emit()
    else:
        VectorLoops(kernel, reads).emit()


class _Tile(NamedTuple):
    """Some rows and columns of one matrix."""

    matrix: Size
    rows: Span
    columns: Span


class _Transposing(TileAxes):
    """The loops of a kernel that reads operands transposed."""

    def __init__(
        self, kernel: Kernel, reads: Reads, transposed_reads: Sequence[TransposedRead]
    ) -> None:
        super().__init__(reads, transposed_reads[0])
        self.kernel, self.transposed_reads = kernel, transposed_reads

    def emit(self) -> None:
        kernel, rows, columns = self.kernel, self.rows, self.columns
        value = self.transposed_reads[0].value
        is_copy = value in kernel.graph.results
        one_if_large = exceeds(value.type.nbytes, _CACHED_BYTES) if is_copy else 0
        side = _TILE_SIDE + one_if_large * (_LARGE_TILE_SIDE - _TILE_SIDE)
        height, length = _tile_side(rows, columns, side), _tile_side(columns, rows, side)
        length = dims.round_up(length, kernel.width)
        down, across = dims.ceil_divide(rows, height), dims.ceil_divide(columns, length)
        tiles = self.matrices * down * across
        tiles_per_task = points_in_task(tiles, height * length * (self.reads.cost + 2))
        (task,) = kernel.split_into_tasks(dims.ceil_divide(tiles, tiles_per_task))
        with kernel.each(kernel.block(tiles, tiles_per_task, task)) as number:
            matrix, row, column = kernel.unflatten(number, (self.matrices, down, across))
            own_rows = kernel.block(rows, height, row)
            tile = _Tile(matrix, own_rows, kernel.block(columns, length, column))
            if is_copy:
                self._copy(tile)
            else:
                self._compute(tile, height, length)

    def _transpose(self, read: TransposedRead, tile: _Tile, target: Ptr, pitch: Size) -> None:
        """Copies an operand's part of `tile` to `target`, whose rows lie `pitch` apart."""
        kernel, value = self.kernel, read.value
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        address = kernel.elements.address(value, self.reads.index_at(value, corner))
        assert address is not None
        sizes = (read.stride, pitch, tile.rows.length, tile.columns.length)
        bits = _MOVED_AS[value.dtype.itemsize]  # One routine serves all dtypes of a size.
        operands = kernel.pointer(*address).cast(bits), target.cast(bits), *map(kernel.value, sizes)
        kernel.builder.call_routine(f"transpose_{bits.bits}", _transpose, *operands)

    def _copy(self, tile: _Tile) -> None:
        (read,), kernel = self.transposed_reads, self.kernel
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        offset = dims.expand_remainders(flatten_index(corner, self.shape))
        target = kernel.pointer(kernel.memory[read.value], offset)
        self._transpose(read, tile, target, dims.product(self.shape[self.row_axes[-1] + 1 :]))

    def _compute(self, tile: _Tile, height: Size, pitch: Size) -> None:
        kernel, transposed = self.kernel, {}
        for read in self.transposed_reads:
            memory = kernel.scratch(read.value.dtype, height * pitch)
            self._transpose(read, tile, memory, pitch)
            transposed[read.value] = memory
        with kernel.each(tile.rows) as row:
            start = (row - tile.rows.start) * pitch

            def write(lanes: Lanes) -> None:
                for value, memory in transposed.items():
                    loaded = kernel.pointer(memory, start, lanes.offset).load(lanes.width)
                    kernel.elements.given[value] = conversions.from_storage(loaded)
                kernel.write(self.point(tile.matrix, row, lanes.position), lanes.mask)

            kernel.sweep(tile.columns, kernel.width, write)


def _tile_side(extent: Size, other_extent: Size, side: Size) -> Size:
    """The side of a tile along `extent`. It grows where the other side has to be short."""
    other = dims.maximum(dims.minimum(other_extent, side), 1)
    longest = side // other * side
    return dims.maximum(dims.minimum(extent, longest), 1)


def _transpose(
    b: Builder, source: Ptr, target: Ptr, stride: Val, pitch: Val, rows: Val, columns: Val
) -> None:
    """`target[row * pitch + column] = source[column * stride + row]`."""
    side = min(b.target.lanes(source.dtype), _MOST_SQUARE_SIDE)
    whole_rows, whole_columns = rows.round_down(side), columns.round_down(side)
    is_large = rows.minimum(columns) > _TILE_SIDE
    with b.loop(0, whole_rows, side) as row, b.loop(0, whole_columns, side) as column:
        start, end = source + row + column * stride, target + row * pitch + column
        square = [(start + stride * line).load(side) for line in range(side)]
        with b.when(is_large):
            for line in range(side):
                (start + stride * line + CACHE_LINE // source.dtype.itemsize).prefetch(2)
        for line, vector in enumerate(_transposed(square)):
            (end + pitch * line).store(vector)
    # The edges that make no whole square: the last rows, and then the last columns.
    with b.loop(whole_rows, rows) as row, b.loop(0, whole_columns, side) as column:
        start = source + row + column * stride
        lanes = [start[stride * lane] for lane in range(side)]
        (target + row * pitch + column).store(b.join(lanes))
    with b.loop(whole_columns, columns) as column, b.loop(0, rows) as row:
        (target + column)[row * pitch] = (source + column * stride)[row]


def _transposed(square: list[Val]) -> list[Val]:
    """Transposes a square of vectors, by swapping the off-diagonal blocks of each size in turn."""
    side = len(square)
    block = side // 2
    while block:
        # Two vectors that are `block` apart exchange blocks of lanes. The upper one gets the even
        # blocks of both, and the lower one the odd blocks. Lanes from `side` on are the lower's.
        even = [side + lane - block if lane & block else lane for lane in range(side)]
        odd = [lane + block for lane in even]
        swapped = []
        for line in range(side):
            upper, lower = square[line & ~block], square[line | block]
            swapped.append(upper.shuffle(lower, odd if line & block else even))
        square, block = swapped, block // 2
    return square
