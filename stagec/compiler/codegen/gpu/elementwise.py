"""The generator of kernels with only elementwise and layout ops, including transposes."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.reads import (
    Reads,
    TileAxes,
    TransposedRead,
    find_transposed_reads,
)
from stagec.compiler.codegen.common.sizes import (
    Span,
    count_of,
    index_along,
    multiple_of,
    power_of_two,
    with_axes,
)
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import MOST_COST, GpuKernel
from stagec.compiler.passes.accesses import division_depth
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.indices import Index

_THREADS = 256
#: The side of a square tile, and that of a tensor too small to give each multiprocessor one.
_SIDE, _SMALL_SIDE = 64, 32
#: The most operands that get a tile. Further ones are read straight from global memory.
_MOST_TRANSPOSED = 4


def emit_elementwise(kernel: GpuKernel, reads: Reads) -> None:
    width = vector_width(kernel, reads)
    if transposed_reads := find_transposed_reads(kernel.elements, reads):
        _Transpose(kernel, reads, transposed_reads, width).emit()
    else:
        _write_vectors(kernel, reads, *_choose_vectors(kernel, reads, width))


def vector_width(kernel: GpuKernel, reads: Reads) -> int:
    """The lanes that fill one access to the widest of the tensors that the kernel streams."""
    graph, written = kernel.graph, kernel.written
    reduced = [node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Reduce)]
    points = max(_typical(value.type.size) for value in (written, *reduced))
    streamed = [x for x in (*graph.parameters, written) if 2 * _typical(x.type.size) > points]
    width = VECTOR_BYTES // max(x.dtype.itemsize for x in streamed or [written])
    while width > 1 and 2 * width * reads.cost > MOST_COST:
        width //= 2
    return width


def load_ahead(kernel: GpuKernel, reads: Reads, point: Index) -> None:
    """Starts the loads for `point` together. Each would otherwise wait for the code before it."""
    if not reads.has_margins:
        for value in filter(reads.follows_domain, kernel.graph.parameters):
            kernel.elements.at(value, reads.index_at(value, point))


def _typical(size: Size) -> int:
    """`size` if its dims were all large."""
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), 1024))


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
        # Vectors over all the axes cross the ends of rows, and so stay aligned in the result.
        return (columns, 1) if division_depth(*reads.offsets) else (axes, width)
    return columns, width


def _write_vectors(kernel: GpuKernel, reads: Reads, columns: Sequence[int], width: int) -> None:
    """Each thread writes one vector, and neighbors write neighboring ones."""
    shape = reads.domain.shape
    rows, length = reads.axes[: len(reads.axes) - len(columns)], count_of(shape, columns)
    vectors = count_of(shape, rows), dims.ceil_divide(length, width)
    with kernel.thread_per_element(vectors, _THREADS) as (row, number):
        index = index_along(shape, rows, row)
        with kernel.within(number, length // width) as whole:
            if dims.bounds(length)[1] >= width:
                lanes = kernel.indexer.vector_variable(length, whole, width)
                point = with_axes(index, shape, columns, lanes)
                load_ahead(kernel, reads, point)
                kernel.write(point, None)
        if length % width != 0:
            first = kernel.bind(number * width, length)
            is_tail = kernel.value(first) + width > kernel.value(length)
            with kernel.builder.when(is_tail), kernel.each(Span(length, first, length)) as column:
                kernel.write(with_axes(index, shape, columns, column), None)


class _Transpose(TileAxes):
    """A block transposes a tile of each such operand in shared memory, to coalesce its reads."""

    def __init__(
        self,
        kernel: GpuKernel,
        reads: Reads,
        transposed_reads: Sequence[TransposedRead],
        width: int,
    ) -> None:
        super().__init__(reads, transposed_reads[0])
        self.kernel, self.width = kernel, width
        self.operands = [read.value for read in transposed_reads[:_MOST_TRANSPOSED]]
        self.height, self.length = self._tile_shape()
        #: An odd distance between rows spreads a column over the banks.
        self.pitch = self.length | 1
        grid = dims.ceil_divide(self.rows, self.height), dims.ceil_divide(self.columns, self.length)
        self.matrix, self.tile_row, self.tile_column = kernel.grid(_THREADS, self.matrices, *grid)

    def _tile_shape(self) -> tuple[int, int]:
        """A square, or as many elements along one side where the other is short."""
        elements = dims.bounds(dims.product(self.shape))[1]
        is_small = elements < self.kernel.target.multiprocessors * _SIDE**2
        is_bulky = sum(value.dtype.widened.itemsize for value in self.operands) > 8
        side = _SMALL_SIDE if is_small or is_bulky else _SIDE
        rows, columns = dims.bounds(self.rows)[1], dims.bounds(self.columns)[1]
        length = power_of_two(columns, side**2 // power_of_two(rows, side))
        return power_of_two(rows, side**2 // length), length

    def emit(self) -> None:
        kernel, size = self.kernel, self.height * self.pitch
        tiles = {value: kernel.shared(value.dtype.widened, size) for value in self.operands}
        for value, tile in tiles.items():
            self._fill(tile, value)
        kernel.barrier()
        self._write(tiles)

    def _fill(self, tile: Ptr, value: Value) -> None:
        """Neighboring threads load neighboring rows. Past an edge they load the edge again."""
        kernel, width = self.kernel, multiple_of(self.rows, min(self.width, self.height))
        vectors, loaded = self.height // width, []
        for first in range(0, vectors * self.length, _THREADS):
            own, mask = kernel.clamp(first + kernel.thread, vectors * self.length)
            j, i = kernel.unflatten(own, (self.length, vectors))
            number, _ = kernel.clamp(self.tile_row * vectors + i, self.rows // width)
            column, _ = kernel.clamp(self.tile_column * self.length + j, self.columns)
            rows = kernel.indexer.vector_variable(self.rows, number, width)
            index = self.reads.index_at(value, self.point(self.matrix, rows, column))
            vector = kernel.elements.at(value, index).spread(width)
            loaded.append((kernel.pointer(tile, i * width * self.pitch + j), vector, mask))
        for place, vector, mask in loaded:
            for lane in range(width):
                (place + lane * self.pitch).store(vector.lane(lane), mask and mask.lanes)

    def _write(self, tiles: dict[Value, Ptr]) -> None:
        """Neighboring threads write neighboring columns."""
        kernel, width = self.kernel, multiple_of(self.columns, min(self.width, self.length))
        vectors = self.length // width
        count = self.height * vectors
        with (
            kernel.each(Span.whole(dims.ceil_divide(count, _THREADS))) as step,
            kernel.within(step * _THREADS + kernel.thread, count) as own,
        ):
            i, j = kernel.unflatten(own, (self.height, vectors))
            with (
                kernel.within(self.tile_row * self.height + i, self.rows) as row,
                kernel.within(self.tile_column * vectors + j, self.columns // width) as number,
            ):
                for value, tile in tiles.items():
                    place = kernel.pointer(tile, i * self.pitch, j * width)
                    lanes = [place[lane] for lane in range(width)]
                    kernel.elements.given[value] = kernel.builder.join(lanes)
                columns = kernel.indexer.vector_variable(self.columns, number, width)
                kernel.write(self.point(self.matrix, row, columns), None)
