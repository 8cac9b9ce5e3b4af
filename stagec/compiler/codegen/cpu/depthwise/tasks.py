"""How a depthwise convolution along the channels is cut into strips, bands and chunks.

A *strip* is the rows and columns of one task, a *chunk* the filters that it takes at a time, and a
*band* the rows whose inputs it fetches together.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from stagec.compiler.codegen.builder.pointers import CACHE_LINE
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.stencil import TILE
from stagec.compiler.codegen.cpu.kernel import WANTED_TASKS
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.indices import Index

Count = TypeVar("Count", int, Val)

_MOST_ROWS = 64
#: The input columns of a strip, where the first cache and the window leave the choice.
_COLUMNS, _COLUMNS_OF_ONE_ROW = 64, 256
#: A band of an expansion has about this many input pixels, so that few of its tiles are partial.
_BAND_PIXELS = 128


class _Least(NamedTuple):
    """What a task must have to be worth the inputs that it fetches as its neighbor does."""

    products: int
    #: Its own input rows for each of those that it shares.
    rows_per_shared: int


_IF_COPIED, _IF_EXPANDED = _Least(1 << 16, 2), _Least(1 << 18, 4)


class Strip(NamedTuple):
    """The outputs of the running task, and the inputs that they read."""

    image: Size
    plane: Size
    #: The first row, and the number of rows.
    top: Val
    height: Val
    #: The first column, and the number of columns.
    left: Val
    length: Val
    chunks: Span
    #: The rows of a band.
    band: Val
    #: The pixels of a line of the ring.
    places: Val
    deep: Stretch
    down: Stretch
    across: Stretch


class Cuts:
    """The sizes of the parts, which follow from the shapes and the target alone."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.kernel = problem, problem.kernel
        lanes, itemsize = problem.lanes, problem.dtype.itemsize
        blocking = blocking_for(self.kernel.target)
        #: Whether all lanes of a vector are of one group, so that they read the same number.
        self.broadcasts = problem.group_filters == lanes
        pair = min(2 * lanes, max(CACHE_LINE // itemsize, lanes))
        is_paired = problem.depth == problem.group_filters == 1 and problem.filters % pair == 0
        #: The filters that one step of an epilogue takes.
        self.width = pair if is_paired else lanes
        #: The filters whose inputs one step of the copy takes: whole groups and whole vectors.
        self.step = math.lcm(problem.group_filters, self.width)
        #: The elements that the inputs of one vector of filters take in a pixel of the ring.
        self.vector_size = problem.depth * (1 if self.broadcasts else lanes)
        # A chunk fills one cache line of a pixel. With more, the ring would outgrow the cache.
        wanted = min(math.ceil(CACHE_LINE // itemsize / self.vector_size) * lanes, problem.filters)
        panel = int(problem.expansion.inputs[1].shape[-1]) if problem.expansion else 1
        self.chunk = int(dims.round_up(wanted, math.lcm(panel, self.step)))
        self.pixel_size = int(dims.round_up(self.chunk // lanes * self.vector_size, lanes))
        self.most_columns = self._most_columns(blocking.first_cache // (self.pixel_size * itemsize))
        self.most_rows = problem.rows.at_most(_MOST_ROWS)
        #: The most pixels of a strip that is projected. They take a part of the second cache.
        self.projected_pixels = min(
            max(blocking.second_cache // 4 // (problem.filters * itemsize), self.most_columns),
            self.most_rows * self.most_columns,
        )
        strides = problem.rows.stride * problem.columns.stride
        self._band_outputs = _BAND_PIXELS // strides if problem.expansion else 0
        #: The most pixels of the ring, for each plane of the window.
        self.ring_pixels = max(
            self.lines_for(min(max(self._band_outputs // length, 1), self.most_rows))
            * problem.columns.reach(length)
            for length in range(TILE, self.most_columns + 1, TILE)
        )

    def _most_columns(self, cached_pixels: int) -> int:
        problem, columns = self.problem, self.problem.columns
        lines = problem.rows.window * problem.planes.window
        usual = min(_COLUMNS if lines > 1 else _COLUMNS_OF_ONE_ROW, cached_pixels // lines)
        length = columns.at_most(max(usual, 2 * columns.halo) // columns.stride)
        return int(dims.round_up(length, TILE))

    def lines_for(self, rows: Count) -> Count:
        """The input rows that so many rows of a strip read."""
        return (rows - 1) * self.problem.rows.stride + self.problem.rows.window

    def split(self) -> Strip:
        """Makes the kernel's tasks, and gives the running one's strip."""
        problem, kernel, value = self.problem, self.kernel, self.kernel.value
        rows, columns = problem.rows, problem.columns
        across = dims.ceil_divide(columns.outputs, self.most_columns)
        length = dims.round_up(dims.ceil_divide(columns.outputs, dims.maximum(across, 1)), TILE)
        # The rows that are a multiple of the dilation apart make a phase, which has its own strips.
        phases = dims.minimum(rows.dilation, rows.outputs)
        phase_rows = dims.ceil_divide(rows.outputs, rows.dilation)
        all_chunks = math.ceil(problem.filters / self.chunk)
        chunks = all_chunks if problem.projection else self._enough(phase_rows * length)
        blocks = dims.ceil_divide(all_chunks, chunks)
        sheets = problem.images, problem.planes.outputs, phases
        down = self._strips(phase_rows, dims.product(sheets) * across * blocks, length, chunks)
        grid = *sheets, down, across, blocks
        image, plane, phase, row_block, column_block, block = map(
            kernel.bind, kernel.split_into_tasks(*grid), grid
        )
        own_rows = value(rows.outputs - phase).ceil_divide(rows.dilation)
        first, stop = (value(row_block + i) * own_rows // value(down).maximum(1) for i in (0, 1))
        top, left = value(phase) + first * rows.dilation, value(column_block) * value(length)
        own_length = (value(columns.outputs) - left).minimum(value(length))
        padded = own_length.ceil_divide(TILE).maximum(1) * TILE
        places = (padded - 1) * columns.stride + columns.halo + 1
        return Strip(
            image,
            plane,
            top,
            stop - first,
            left,
            own_length,
            kernel.block(all_chunks, chunks, block),
            (value(self._band_outputs) // padded).maximum(1).minimum(self.most_rows),
            places,
            problem.planes_of(plane),
            problem.stretch(rows, top, self.lines_for(stop - first), rows.dilation),
            problem.stretch(columns, left, places),
        )

    @property
    def _least(self) -> _Least:
        return _IF_EXPANDED if self.problem.expansion else _IF_COPIED

    def _enough(self, pixels: Size) -> Size:
        """How many times the work on so many `pixels` of a chunk is enough for a task."""
        least_pixels = self._least.products // (self.problem.products * self.chunk)
        return dims.maximum(least_pixels // dims.maximum(pixels, 1), 1)

    def _strips(self, rows: Size, others: Size, length: Size, chunks: Size) -> Size:
        """How many strips `rows` are cut into, if the other axes give so many tasks."""
        axis = self.problem.rows
        tallest: Size = self.most_rows
        if self.problem.projection:
            tallest = dims.minimum(self.projected_pixels // dims.maximum(length, 1), tallest)
        for_halo = self._least.rows_per_shared * (axis.window - axis.stride) // axis.stride
        shortest = dims.maximum(self._enough(length * chunks), for_halo)
        wanted = dims.minimum(
            dims.ceil_divide(WANTED_TASKS, dims.maximum(others, 1)), rows // shortest
        )
        return dims.maximum(wanted, dims.ceil_divide(rows, tallest))

    def pixel(self, strip: Strip, row: Val, column: Val) -> Index:
        """The image, plane, row and column of an output of `strip`."""
        kernel, rows, columns = self.kernel, self.problem.rows, self.problem.columns
        y = kernel.variable(rows.outputs, strip.top + row * rows.dilation)
        return strip.image, strip.plane, y, kernel.variable(columns.outputs, strip.left + column)
