"""How a depthwise convolution along the channels is cut into strips, bands and chunks.

A *strip* is the rows and columns of one task, a *chunk* the filters that it takes at a time, and a
*band* the rows whose inputs it fetches together. A *team* is the chunks that walk down a strip
side by side.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from stagec.compiler.codegen.builder.pointers import CACHE_LINE
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, sealed
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.stencil import TILE
from stagec.compiler.codegen.cpu.kernel import THREADS
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import Index

Count = TypeVar("Count", int, Val)

_MOST_ROWS = 64
#: The input columns of a strip, where the first cache and the window leave the choice.
_COLUMNS, _COLUMNS_OF_ONE_ROW = 64, 256
#: A band that a matmul makes or takes has about this many pixels, so that few tiles are partial.
_BAND_PIXELS = 128
#: With fewer products, a task would not be worth handing to a thread.
_LEAST_PRODUCTS = 1 << 16


class _Aim(NamedTuple):
    """So many tasks for each thread, if each keeps so many input rows for one that it shares."""

    tasks: int
    rows_per_shared: int


#: Neighboring strips both fetch the rows that they share. A copy of those is cheap. An expansion
#: may add little work to even out the threads' loads, and more to keep them from standing idle.
_AIMS_IF_COPIED = _Aim(8, 4), _Aim(2, 2)
_AIMS_IF_EXPANDED = _Aim(8, 14), _Aim(2, 2)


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
    teams: Span
    #: The rows of a band.
    band: Val
    #: The pixels of a line of the ring.
    places: Val
    #: The planes, the rows and the columns of the input.
    deep: Stretch
    down: Stretch
    across: Stretch


class Cuts:
    """The sizes of the parts, which follow from the shapes and the target."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.kernel = problem, problem.kernel
        lanes, itemsize = problem.lanes, problem.dtype.itemsize
        blocking = blocking_for(self.kernel.target)
        #: Whether all lanes of a vector are of one group, so that they read the same number.
        self.broadcasts = problem.group_filters == lanes
        is_plain = problem.depth == problem.group_filters == 1
        #: The filters that one step of an epilogue takes.
        self.width = 2 * lanes if is_plain and problem.filters % (2 * lanes) == 0 else lanes
        #: The filters whose inputs one step of the copy takes: whole groups and whole vectors.
        self.step = math.lcm(problem.group_filters, self.width)
        #: The elements that the inputs of one vector of filters take in a pixel of the ring.
        self.vector_size = problem.depth * (1 if self.broadcasts else lanes)
        # A chunk fills a cache line of a pixel. With much more, the ring would outgrow the cache.
        wanted = min(CACHE_LINE // itemsize, problem.filters)
        panel = int(problem.expansion.inputs[1].shape[-1]) if problem.expansion else 1
        self.chunk = int(dims.round_up(wanted, math.lcm(panel, self.step)))
        self.pixel_size = int(dims.round_up(self.chunk // lanes * self.vector_size, lanes))
        self.most_columns = self._most_columns(blocking.first_cache // (self.pixel_size * itemsize))
        self.most_rows = problem.rows.at_most(_MOST_ROWS)
        self.chunk_count = math.ceil(problem.filters / self.chunk)
        #: The chunks of a team. A projection needs all of them.
        self.abreast = self.chunk_count if problem.projection else 1
        self._band_outputs = _BAND_PIXELS if problem.expansion or problem.projection else 0
        if problem.expansion:
            self._band_outputs //= problem.rows.stride * problem.columns.stride
        bands = {
            length: min(max(self._band_outputs // length, 1), self.most_rows)
            for length in range(TILE, self.most_columns + 1, TILE)
        }
        #: The most outputs of a band, and the most inputs that they read in one plane.
        self.band_pixels = max(rows * length for length, rows in bands.items())
        self.ring_pixels = max(
            self.lines_for(rows) * problem.columns.reach(length) for length, rows in bands.items()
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
        grid = self._grid()
        image, plane, phase, row_part, column_part, team_part = self._place_in(grid)
        *_, down, across, team_parts = grid
        own_rows = value(rows.outputs - phase).ceil_divide(rows.dilation)
        first, stop = (value(row_part + i) * own_rows // value(down).maximum(1) for i in (0, 1))
        own_columns = kernel.share(columns.outputs, TILE, across, column_part)
        top, left = value(phase) + first * rows.dilation, value(own_columns.start)
        own_length = value(own_columns.length)
        padded = own_length.ceil_divide(TILE).maximum(1) * TILE
        places = (padded - 1) * columns.stride + columns.halo + 1
        return Strip(
            image,
            plane,
            top,
            stop - first,
            left,
            own_length,
            kernel.share(self.chunk_count // self.abreast, 1, team_parts, team_part),
            (value(self._band_outputs) // padded).maximum(1).minimum(self.most_rows),
            places,
            problem.planes_of(plane),
            problem.stretch(rows, top, self.lines_for(stop - first), rows.dilation),
            problem.stretch(columns, left, places),
        )

    def _grid(self) -> Shape:
        """The tasks along the images, planes, phases, rows, columns and teams of chunks.

        The rows that are a multiple of the dilation apart make a phase, which has its own strips.
        """
        problem, rows, columns = self.problem, self.problem.rows, self.problem.columns
        sheets = problem.images, problem.planes.outputs, dims.minimum(rows.dilation, rows.outputs)
        height = dims.ceil_divide(rows.outputs, rows.dilation)
        down = dims.ceil_divide(height, self.most_rows)
        across = dims.ceil_divide(columns.outputs, self.most_columns)
        images = sealed(dims.product(sheets))
        worth = sealed(problem.node.output.type.size * problem.products // _LEAST_PRODUCTS)

        def parts(tasks: Size, others: Size, fewest: Size, most: Size) -> Size:
            """The parts of an axis that make `tasks` with the `others`, within these limits."""
            tasks = sealed(dims.minimum(tasks, worth))
            wanted = sealed(dims.ceil_divide(tasks, sealed(dims.maximum(others, 1))))
            return sealed(dims.maximum(sealed(dims.minimum(wanted, most)), fewest))

        teams = parts(worth, images * down * across, 1, self.chunk_count // self.abreast)
        for aim in _AIMS_IF_EXPANDED if problem.expansion else _AIMS_IF_COPIED:
            shortest = max(aim.rows_per_shared * (rows.window - rows.stride) // rows.stride, 1)
            down = parts(aim.tasks * THREADS, images * across * teams, down, height // shortest)
        narrowest = max(2 * columns.halo // columns.stride, TILE)
        across = parts(THREADS, images * down * teams, across, columns.outputs // narrowest)
        return *sheets, down, across, teams

    def _place_in(self, grid: Shape) -> Index:
        """`Kernel.split_into_tasks`, by plain division, since there is nothing to simplify."""
        kernel, place = self.kernel, []
        rest = kernel.value(*kernel.split_into_tasks(sealed(dims.product(grid))))
        for count in reversed(grid):
            divisor = kernel.value(count).maximum(1)
            place.append(kernel.variable(count, rest % divisor))
            rest //= divisor
        return tuple(reversed(place))

    def pixel(self, strip: Strip, row: Val, column: Val) -> Index:
        """The image, plane, row and column of an output of `strip`."""
        kernel, rows, columns = self.kernel, self.problem.rows, self.problem.columns
        y = kernel.variable(rows.outputs, strip.top + row * rows.dilation)
        return strip.image, strip.plane, y, kernel.variable(columns.outputs, strip.left + column)
