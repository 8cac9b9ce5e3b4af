"""How a depthwise convolution along the channels is cut into strips, bands and chunks."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.stencil import TILE
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.indices import Index

Count = TypeVar("Count", int, Val)

#: The bytes of a chunk's channels in one pixel, where the number of filters leaves the choice.
_CHUNK_BYTES = 64
#: The ring should take no more than this.
_RING_BYTES = 32 << 10
#: A band of a fused expansion has about this many input pixels, which are the rows of a matmul.
_BAND_PIXELS = 128
#: What a fused projection reads should take no more than this, to stay in the second cache.
_PROJECTED_BYTES = 128 << 10
_MOST_ROWS = _MOST_COLUMNS = 64
#: Strips get shorter until there are this many tasks.
_TASKS = 128
#: But a task makes at least this many products.
_LEAST_PRODUCTS = 1 << 16
#: And it has this many input rows for each that it shares, if they are copied or if computed.
_ROWS_PER_COPIED, _ROWS_PER_COMPUTED = 2, 7


class Strip(NamedTuple):
    """The outputs of the running task, and the inputs that they read."""

    image: Size
    plane: Size
    #: The first row, and the number of rows.
    top: Size
    height: Val
    #: The first column, and the number of columns.
    left: Size
    length: Val
    chunks: Span
    #: The rows whose inputs are brought into the ring together.
    band: Val
    #: The pixels of a line of the ring, and how many of them are no padding.
    places: Val
    inputs: Val
    deep: Stretch
    down: Stretch
    across: Stretch


class Cuts:
    """The sizes of the parts, which follow from the shapes and the target alone."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.kernel = problem, problem.kernel
        lanes, itemsize = problem.lanes, problem.dtype.itemsize
        #: Whether all lanes of a vector are of one group, so that they read the same number.
        self.broadcasts = problem.group_filters == lanes
        is_plain = problem.depth == problem.group_filters == 1
        #: The filters that one step of an epilogue takes.
        self.width = lanes * (2 if is_plain and problem.filters % (2 * lanes) == 0 else 1)
        #: The filters whose inputs one step of the copy takes: whole groups and whole vectors.
        self.step = math.lcm(problem.group_filters, self.width)
        copies = 1 if self.broadcasts else problem.depth
        wanted = min(max(_CHUNK_BYTES // itemsize // copies, 1), problem.filters)
        unit = int(problem.expansion.inputs[1].shape[-1]) if problem.expansion else self.step
        #: The filters of a chunk.
        self.chunk = int(dims.round_up(wanted, math.lcm(unit, self.step)))
        #: The elements that the inputs of a vector of filters take in the ring, and of a chunk.
        self.vector_size = problem.depth * (1 if self.broadcasts else lanes)
        self.pixel_size = int(dims.round_up(self.chunk // lanes * self.vector_size, lanes))
        self.most_columns = self._most_columns()
        self.most_rows = int(min(_MOST_ROWS, dims.bounds(problem.rows.outputs)[1]))
        lengths = range(TILE, self.most_columns + 1, TILE)
        #: The most input pixels of a band, with those that it shares with the one before.
        self.band_pixels = max(
            self.lines_for(min(max(self._band(n), 1), self.most_rows)) * problem.columns.reach(n)
            for n in lengths
        )
        self.ring_size = self.band_pixels * problem.planes.window * self.pixel_size

    def _most_columns(self) -> int:
        problem, columns = self.problem, self.problem.columns
        lines = problem.rows.window * problem.planes.window
        fitting = _RING_BYTES // (lines * self.pixel_size * problem.dtype.itemsize)
        length = max(min(fitting, _MOST_COLUMNS), 2 * columns.halo, 1) // columns.stride
        return int(dims.round_up(max(int(min(length, dims.bounds(columns.outputs)[1])), 1), TILE))

    def lines_for(self, rows: Count) -> Count:
        """The input rows that so many rows of a strip read."""
        return (rows - 1) * self.problem.rows.stride + self.problem.rows.window

    def _band(self, length: Count) -> Count:
        """The rows of a band in a strip of so many columns, or 0 if even one row is many."""
        problem = self.problem
        pixels = _BAND_PIXELS if problem.expansion else 0
        return (length * 0 + pixels) // (length * (problem.rows.stride * problem.columns.stride))

    def split(self) -> Strip:
        """Makes the kernel's tasks, and gives the running one's strip."""
        problem, kernel, value = self.problem, self.kernel, self.kernel.value
        rows, columns = problem.rows, problem.columns
        across = dims.ceil_divide(columns.outputs, self.most_columns)
        length = dims.round_up(_share(columns.outputs, across), TILE)
        all_chunks = int(dims.ceil_divide(problem.filters, self.chunk))
        phase_rows = dims.ceil_divide(rows.outputs, rows.dilation)
        chunks = all_chunks if problem.projection else self._chunks_of_task(phase_rows * length)
        blocks = dims.ceil_divide(all_chunks, chunks)
        sheets = problem.images, problem.planes.outputs, dims.minimum(rows.dilation, rows.outputs)
        others = dims.product(sheets) * across * blocks
        down = self._strips(phase_rows, others, length, chunks)
        image, plane, phase, row_block, column_block, block = kernel.split_into_tasks(
            *sheets, down, across, blocks
        )
        image, plane = kernel.bind(image, sheets[0]), kernel.bind(plane, sheets[1])
        own_rows = value(rows.outputs - phase).ceil_divide(rows.dilation)
        count = value(down).maximum(1)
        first, stop = (value(row_block + i) * own_rows // count for i in range(2))
        top = kernel.variable(rows.outputs, value(phase) + first * rows.dilation)
        left = kernel.bind(kernel.bind(column_block, across) * length, columns.outputs)
        own_length = value(columns.outputs - left).minimum(value(length))
        whole_tiles = own_length.ceil_divide(TILE) * TILE
        places = (whole_tiles - 1) * columns.stride + columns.halo + 1
        along = problem.stretch(columns, left, places)
        return Strip(
            image,
            plane,
            top,
            stop - first,
            left,
            own_length,
            kernel.block(all_chunks, chunks, block),
            self._band(whole_tiles.maximum(1)).maximum(1).minimum(self.most_rows),
            places,
            along.stop - along.start,
            problem.stretch(problem.planes, plane, problem.planes.window, problem.planes.dilation),
            problem.stretch(rows, top, self.lines_for(stop - first), rows.dilation),
            along,
        )

    def _products(self) -> int:
        """The products that one output of the convolution costs, with the matmuls beside it."""
        problem = self.problem
        products = problem.terms
        if problem.expansion:
            pixels = problem.rows.stride * problem.columns.stride
            products += int(problem.expansion.inputs[0].shape[-1]) * pixels
        return products + (int(problem.projection.output.shape[-1]) if problem.projection else 0)

    def _chunks_of_task(self, pixels: Size) -> Size:
        """One, unless all the `pixels` of a chunk are too little work."""
        least_pixels = _LEAST_PRODUCTS // (self._products() * self.chunk)
        return dims.maximum(least_pixels // dims.maximum(pixels, 1), 1)

    def _strips(self, rows: Size, others: Size, length: Size, chunks: Size) -> Size:
        """How many strips `rows` are cut into, if the other axes give so many tasks."""
        problem, axis = self.problem, self.problem.rows
        per_shared = _ROWS_PER_COMPUTED if problem.expansion else _ROWS_PER_COPIED
        for_halo = math.ceil(per_shared * (axis.window - axis.stride) / axis.stride)
        least_outputs = _LEAST_PRODUCTS // (self._products() * self.chunk)
        least_rows = dims.maximum(
            least_outputs // dims.maximum(length * chunks, 1), max(for_halo, 1)
        )
        wanted = dims.ceil_divide(_TASKS, dims.maximum(others, 1))
        fewest = dims.ceil_divide(rows, self.tallest(length))
        return dims.maximum(dims.minimum(wanted, rows // least_rows), fewest)

    def tallest(self, length: Size) -> Size:
        """The most rows of a strip of so many columns."""
        if not self.problem.projection:
            return self.most_rows
        return dims.minimum(self.projected_pixels // dims.maximum(length, 1), self.most_rows)

    @property
    def projected_pixels(self) -> int:
        """The most pixels of a strip that is projected."""
        fitting = _PROJECTED_BYTES // (self.problem.filters * self.problem.dtype.itemsize)
        return min(max(fitting, self.most_columns), self.most_rows * self.most_columns)

    def pixel(self, strip: Strip, row: Val, column: Val) -> Index:
        """The image, plane, row and column of an output of `strip`."""
        kernel, rows, columns = self.kernel, self.problem.rows, self.problem.columns
        y = kernel.variable(rows.outputs, kernel.value(strip.top) + row * rows.dilation)
        x = kernel.variable(columns.outputs, kernel.value(strip.left) + column)
        return strip.image, strip.plane, y, x


def _share(total: Size, parts: Size) -> Size:
    return dims.ceil_divide(total, dims.maximum(parts, 1))
