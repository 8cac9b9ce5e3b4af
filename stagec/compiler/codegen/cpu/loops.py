"""Chooses the loops of elementwise, layout and reduction kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder, Parameters, Routine
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.reads import Crossing, Reads, TileAxes, find_crossings
from stagec.compiler.codegen.common.sizes import Span, count_of, exceeds
from stagec.compiler.codegen.cpu.kernel import (
    MOST_VECTORS,
    Kernel,
    Lanes,
    distribute,
    points_in_task,
)
from stagec.compiler.codegen.cpu.reductions import Rows
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import flatten_index

#: A loop this cheap spends its time on looping, unless it takes several vectors at a time.
_MERE_COPY = 4


def emit_loops(kernel: Kernel) -> None:
    reads, reductions = kernel.choose_domain()
    if reductions:
        Rows(kernel, reads, reductions).emit()
    elif crossings := find_crossings(kernel.elements, reads):
        Tiles(kernel, reads, crossings).emit()
    else:
        _emit_vectors(kernel, reads)


def _emit_vectors(kernel: Kernel, reads: Reads) -> None:
    shape, axes = reads.domain.shape, reads.axes
    columns = reads.inner_run(axes)
    length, widest = count_of(shape, columns), MOST_VECTORS * kernel.width
    if reads.cost <= _MERE_COPY and isinstance(length, int) and length % widest == 0:
        width = widest
    else:
        width = kernel.width_for(reads.cost, length) if axes else 1
    rows = axes[: len(axes) - len(columns)]
    distribute(kernel, shape, rows, columns, width, reads.cost, kernel.write)


_TILE_SIDE = 64
#: A copy of more bytes than this misses the caches, and gains from longer runs of memory.
_CACHED_BYTES, _LARGE_TILE_SIDE = 12 << 20, 256
#: The side of a square that is turned in registers.
_MOST_SQUARE_SIDE = 8
_MOVED_AS = {1: DType.uint8, 2: DType.uint16, 4: DType.uint32, 8: DType.uint64}


class _Tile(NamedTuple):
    """Some rows and columns of one matrix."""

    matrix: Size
    rows: Span
    columns: Span


class Tiles(TileAxes):
    """The loops of a kernel with `crossings`."""

    def __init__(self, kernel: Kernel, reads: Reads, crossings: Sequence[Crossing]) -> None:
        super().__init__(reads, crossings[0])
        self.kernel, self.crossings = kernel, crossings

    def emit(self) -> None:
        kernel, rows, columns = self.kernel, self.rows, self.columns
        value = self.crossings[0].value
        is_copy = value in kernel.graph.results
        one_if_large = exceeds(value.type.nbytes, _CACHED_BYTES) if is_copy else 0
        side = dims.add(_TILE_SIDE, one_if_large, _LARGE_TILE_SIDE - _TILE_SIDE)
        height, length = _tile_side(rows, columns, side), _tile_side(columns, rows, side)
        length = dims.round_up(length, kernel.width)
        down, across = dims.ceil_divide(rows, height), dims.ceil_divide(columns, length)
        tiles = dims.product([self.matrices, down, across])
        batch = points_in_task(tiles, dims.product([height, length, self.reads.cost + 2]))
        (task,) = kernel.split_into_tasks(dims.ceil_divide(tiles, batch))
        with kernel.each(kernel.block(tiles, batch, task)) as number:
            matrix, row, column = kernel.unflatten(number, (self.matrices, down, across))
            tile = _Tile(
                matrix, kernel.block(rows, height, row), kernel.block(columns, length, column)
            )
            if is_copy:
                self._copy(tile)
            else:
                self._compute(tile, height, length)

    def _turn(self, crossing: Crossing, tile: _Tile, target: Ptr, pitch: Size) -> None:
        """Copies an operand's part of `tile` to `target`, whose rows lie `pitch` apart."""
        kernel, value = self.kernel, crossing.value
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        address = kernel.elements.address(value, self.reads.index_at(value, corner))
        assert address is not None
        sizes = (crossing.stride, pitch, tile.rows.length, tile.columns.length)
        routine = _turn_routine(kernel.builder, value.dtype)
        source = kernel.pointer(*address)
        kernel.builder.call(routine, source, target, *map(kernel.indexer.value, sizes))

    def _copy(self, tile: _Tile) -> None:
        (crossing,), kernel = self.crossings, self.kernel
        corner = self.point(tile.matrix, tile.rows.start, tile.columns.start)
        offset = dims.expand_remainders(flatten_index(corner, self.shape))
        target = kernel.pointer(kernel.memory[crossing.value], offset)
        self._turn(crossing, tile, target, dims.product(self.shape[self.row_axes[-1] + 1 :]))

    def _compute(self, tile: _Tile, height: Size, pitch: Size) -> None:
        kernel, turned = self.kernel, {}
        for crossing in self.crossings:
            memory = kernel.scratch(crossing.value.dtype, dims.multiply(height, pitch))
            self._turn(crossing, tile, memory, pitch)
            turned[crossing.value] = memory
        with kernel.each(tile.rows) as row:
            start = dims.multiply(dims.subtract(row, tile.rows.start), pitch)

            def write(lanes: Lanes) -> None:
                for value, memory in turned.items():
                    loaded = kernel.pointer(memory, start, lanes.offset).load(lanes.width)
                    kernel.elements.given[value] = conversions.from_storage(loaded)
                kernel.write(self.point(tile.matrix, row, lanes.position), lanes.mask)

            kernel.sweep(tile.columns, kernel.width, write)


def _tile_side(extent: Size, other_extent: Size, side: Size) -> Size:
    """The side of a tile along `extent`. It grows where the other side has to be short."""
    other = dims.maximum(dims.minimum(other_extent, side), 1)
    longest = dims.multiply(dims.floor_divide(side, other), side)
    return dims.maximum(dims.minimum(extent, longest), 1)


def _turn_routine(builder: Builder, dtype: DType) -> Routine:
    """`target[row * pitch + column] = source[column * stride + row]`, for any dtype of a size."""
    bits = _MOVED_AS[dtype.itemsize]
    side = min(builder.target.lanes(bits), _MOST_SQUARE_SIDE)

    def body(
        b: Builder, source: Ptr, target: Ptr, stride: Val, pitch: Val, rows: Val, columns: Val
    ) -> None:
        whole_rows, whole_columns = rows & -side, columns & -side
        is_large = rows.minimum(columns) > _TILE_SIDE
        with b.loop(0, whole_rows, side) as row, b.loop(0, whole_columns, side) as column:
            start, end = source + row + column * stride, target + row * pitch + column
            square = [(start + stride * line).load(side) for line in range(side)]
            with b.when(is_large):
                for line in range(side):
                    (start + stride * line + CACHE_LINE // bits.itemsize).prefetch(2)
            for line, vector in enumerate(_turned(square)):
                (end + pitch * line).store(vector)
        with b.loop(whole_rows, rows) as row, b.loop(0, whole_columns, side) as column:
            start = source + row + column * stride
            lanes = [start[stride * lane] for lane in range(side)]
            (target + row * pitch + column).store(b.join(lanes))
        with b.loop(whole_columns, columns) as column, b.loop(0, rows) as row:
            (target + column)[row * pitch] = (source + column * stride)[row]

    parameters: Parameters = (PointerTo(bits),) * 2 + (DType.int64,) * 4
    return builder.unit.routine(f"turn_{bits.bits}", parameters, body)


def _turned(square: list[Val]) -> list[Val]:
    """Transposes a square of vectors, by swapping the off-diagonal blocks of each size in turn."""
    side = len(square)
    step = side // 2
    while step:
        low = [lane + (side - step if lane & step else 0) for lane in range(side)]
        high = [lane + step for lane in low]
        square = [
            square[line & ~step].shuffle(square[line | step], high if line & step else low)
            for line in range(side)
        ]
        step //= 2
    return square
