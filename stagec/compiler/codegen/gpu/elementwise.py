"""Chooses the threads of elementwise, layout and reduction kernels."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.reads import Crossing, Reads, TileAxes, find_crossings
from stagec.compiler.codegen.common.sizes import (
    Span,
    count_of,
    index_along,
    multiple_of,
    power_of_two,
    with_axes,
)
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.reduction import Rows
from stagec.compiler.codegen.gpu.widths import load_ahead, vector_width
from stagec.compiler.passes.accesses import division_depth
from stagec.ir import dims
from stagec.ir.graph import Value

_THREADS = 256


def emit_loops(kernel: GpuKernel) -> None:
    reads, reductions = kernel.choose_domain()
    width = vector_width(kernel, reads)
    if reductions:
        Rows(kernel, reads, reductions, width).emit()
    elif crossings := find_crossings(kernel.elements, reads):
        Tiles(kernel, reads, crossings, width).emit()
    else:
        _write_vectors(kernel, reads, *_choose_vectors(kernel, reads, width))


def _choose_vectors(kernel: GpuKernel, reads: Reads, width: int) -> tuple[Sequence[int], int]:
    """The axes that the vectors lie along, and their lanes: up to `width`."""
    shape, axes = reads.domain.shape, reads.axes
    # A small kernel waits for its slowest thread, so it takes more threads with fewer lanes.
    most = dims.bounds(dims.product(shape))[1]
    while width > 1 and most < width * kernel.target.multiprocessors * _THREADS // 4:
        width //= 2
    columns = reads.inner_run(axes)
    length = count_of(shape, columns)
    if isinstance(length, int) and length % width:
        # Vectors that cross the ends of rows stay aligned in the result and its like.
        return (columns, 1) if division_depth(*reads.offsets) else (axes, width)
    return columns, width


def _write_vectors(kernel: GpuKernel, reads: Reads, columns: Sequence[int], width: int) -> None:
    """Each thread writes one vector, and neighbors write neighboring ones."""
    shape, indexer = reads.domain.shape, kernel.indexer
    rows, length = reads.axes[: len(reads.axes) - len(columns)], count_of(shape, columns)
    grid = count_of(shape, rows), dims.ceil_divide(length, width)
    (block,) = kernel.split_into_blocks(_THREADS, dims.ceil_divide(dims.product(grid), _THREADS))
    with kernel.within(dims.add(kernel.thread, block, _THREADS), dims.product(grid)) as position:
        row, number = kernel.unflatten(position, grid)
        index = index_along(shape, rows, row)
        with kernel.within(number, dims.floor_divide(length, width)) as whole:
            if dims.bounds(length)[1] >= width:
                lanes = indexer.vector_variable(length, whole, width)
                point = with_axes(index, shape, columns, lanes)
                load_ahead(kernel, reads, point)
                kernel.write(point, None)
        if dims.modulo(length, width) != 0:
            first = kernel.bind(dims.multiply(number, width), length)
            is_partial = indexer.value(first) + width > indexer.value(length)
            with (
                kernel.builder.when(is_partial),
                kernel.each(Span(length, first, length)) as column,
            ):
                kernel.write(with_axes(index, shape, columns, column), None)


_TILE_THREADS = 256
#: The side of a square tile, and that of a tensor too small to give each multiprocessor one.
_SIDE, _SMALL_SIDE = 64, 32
#: Any further operands are read where they lie.
_MOST_TURNED = 4


class Tiles(TileAxes):
    """The launch of a kernel with `crossings`, whose vectors have up to `width` lanes."""

    def __init__(
        self, kernel: GpuKernel, reads: Reads, crossings: Sequence[Crossing], width: int
    ) -> None:
        super().__init__(reads, crossings[0])
        self.kernel, self.width = kernel, width
        self.turned = [crossing.value for crossing in crossings[:_MOST_TURNED]]
        self.height, self.length = self._tile_shape()
        #: An odd distance between rows spreads a column over the banks.
        self.pitch = self.length | 1
        grid = dims.ceil_divide(self.rows, self.height), dims.ceil_divide(self.columns, self.length)
        self.matrix, *place = kernel.split_into_blocks(_TILE_THREADS, self.matrices, *grid)
        self.down, self.across = map(kernel.bind, place, grid)

    def _tile_shape(self) -> tuple[int, int]:
        """A square, or as many elements along one side where the other is short."""
        elements = dims.bounds(dims.product(self.shape))[1]
        is_small = elements < self.kernel.target.multiprocessors * _SIDE**2
        is_bulky = sum(value.dtype.widened.itemsize for value in self.turned) > 8
        side = _SMALL_SIDE if is_small or is_bulky else _SIDE
        rows, columns = dims.bounds(self.rows)[1], dims.bounds(self.columns)[1]
        length = power_of_two(columns, side**2 // power_of_two(rows, side))
        return power_of_two(rows, side**2 // length), length

    def emit(self) -> None:
        kernel = self.kernel
        room = self.height * self.pitch
        tiles = {value: kernel.shared(value.dtype.widened, room) for value in self.turned}
        for value, tile in tiles.items():
            self._fill(tile, value)
        kernel.barrier()
        self._write(tiles)

    def _fill(self, tile: Ptr, value: Value) -> None:
        """Neighboring threads load neighboring rows. Past an edge they load the edge again."""
        kernel, width = self.kernel, multiple_of(self.rows, min(self.width, self.height))
        vectors, loaded = self.height // width, []
        for first in range(0, vectors * self.length, _TILE_THREADS):
            own, mask = kernel.nearest(dims.add(kernel.thread, first), vectors * self.length)
            j, i = kernel.unflatten(own, (self.length, vectors))
            number, _ = kernel.nearest(
                dims.add(i, self.down, vectors), dims.floor_divide(self.rows, width)
            )
            column, _ = kernel.nearest(dims.add(j, self.across, self.length), self.columns)
            row = kernel.indexer.vector_variable(self.rows, number, width)
            point = self.point(self.matrix, row, column)
            element = kernel.elements.at(value, self.reads.index_at(value, point)).spread(width)
            loaded.append((kernel.pointer(tile, dims.add(j, i, width * self.pitch)), element, mask))
        for place, element, mask in loaded:
            for lane in range(width):
                (place + lane * self.pitch).store(element.lane(lane), mask and mask.lanes)

    def _write(self, tiles: dict[Value, Ptr]) -> None:
        kernel, width = self.kernel, multiple_of(self.columns, min(self.width, self.length))
        vectors = self.length // width
        count = self.height * vectors
        with (
            kernel.each(Span.whole(dims.ceil_divide(count, _TILE_THREADS))) as step,
            kernel.within(dims.add(kernel.thread, step, _TILE_THREADS), count) as own,
        ):
            i, j = kernel.unflatten(own, (self.height, vectors))
            with (
                kernel.within(dims.add(i, self.down, self.height), self.rows) as row,
                kernel.within(
                    dims.add(j, self.across, vectors), dims.floor_divide(self.columns, width)
                ) as number,
            ):
                for value, tile in tiles.items():
                    place = kernel.pointer(
                        tile, dims.multiply(i, self.pitch), dims.multiply(j, width)
                    )
                    kernel.elements.given[value] = kernel.builder.join(
                        [place[lane] for lane in range(width)]
                    )
                column = kernel.indexer.vector_variable(self.columns, number, width)
                kernel.write(self.point(self.matrix, row, column), None)
