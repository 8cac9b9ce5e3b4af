"""The generator of elementwise and layout kernels, which has two kinds of loop.

Most kernels take one vector after another, by `vector_loops.py`. If an operand is read transposed,
the domain is cut into tiles instead. That operand's tile is transposed in registers, into scratch
memory that stays in the first cache, and the kernel's own loop reads it there. A plain copy goes
straight to its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.reads import (
    Reads,
    TileAxes,
    TransposedRead,
    find_transposed_reads,
)
from stagec.compiler.codegen.common.sizes import Span, exceeds
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, points_in_task
from stagec.compiler.codegen.cpu.reductions import emit_reductions
from stagec.compiler.codegen.cpu.transposing import transpose
from stagec.compiler.codegen.cpu.vector_loops import VectorLoops, unrolled_axes
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.indices import flatten_index

_TILE_SIDE = 64
#: A copy of more bytes than this misses the caches, and gains from longer runs of memory.
_CACHED_BYTES, _LARGE_TILE_SIDE = 12 << 20, 256
#: Lines that lie a multiple of this apart compete for a few places in the first cache.
_SET_BYTES = 2048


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
        is_copy = value in kernel.graph.results and not self._crowds_the_cache()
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

    @property
    def _result_pitch(self) -> Size:
        return dims.product(self.shape[self.row_axes[-1] + 1 :])

    def _crowds_the_cache(self) -> bool:
        """Whether the lines of a tile would share a set of the cache on both sides of a copy."""
        read = self.transposed_reads[0]
        gaps = (size * read.value.dtype.itemsize for size in (read.stride, self._result_pitch))
        is_cached = dims.bounds(read.value.type.nbytes)[1] <= _CACHED_BYTES
        return is_cached and all(gap % _SET_BYTES == 0 for gap in gaps)

    def _transpose(self, read: TransposedRead, tile: _Tile, target: Ptr, pitch: Size) -> None:
        """Copies an operand's part of `tile` to `target`, whose rows lie `pitch` apart."""
        kernel, value = self.kernel, read.value
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        address = kernel.elements.address(value, self.reads.index_at(value, corner))
        assert address is not None
        sizes = (read.stride, pitch, tile.rows.length, tile.columns.length)
        transpose(kernel.pointer(*address), target, *map(kernel.value, sizes))

    def _copy(self, tile: _Tile) -> None:
        (read,), kernel = self.transposed_reads, self.kernel
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        offset = dims.expand_remainders(flatten_index(corner, self.shape))
        target = kernel.pointer(kernel.memory[read.value], offset)
        self._transpose(read, tile, target, self._result_pitch)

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
