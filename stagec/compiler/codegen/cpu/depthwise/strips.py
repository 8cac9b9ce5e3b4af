"""The loops of a depthwise convolution whose vectors run along the channels.

A task owns a strip of rows and columns, and walks down it with a chunk of its filters. It keeps the
padded input rows that it still needs in a ring, which is small enough to stay in cache. The rows
of a strip are one dilation apart, so that they share inputs.

In the ring, each filter has its own copy of the channels that it reads. So a group of several
channels or filters needs no shuffle in the tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.depthwise.pointwise import Expansion, Projection
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.stencil import Layout, Lines, Stencil
from stagec.compiler.codegen.cpu.depthwise.tasks import Cuts, Strip
from stagec.compiler.codegen.cpu.kernel import Lanes
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index, flatten_index


class _Chunk(NamedTuple):
    """Some filters, and the scratch memory with their inputs and their taps."""

    filters: Span
    ring: Ptr
    taps: Ptr


class Strips:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.kernel = problem, problem.kernel
        self.cuts = cuts = Cuts(problem)
        columns, scratch = problem.columns, self.kernel.scratch
        self.stencil = Stencil(
            problem.dtype,
            problem.rows.window * problem.planes.window,
            problem.depth,
            columns.window,
            columns.stride,
            columns.dilation,
            inputs=Layout(cuts.pixel_size, cuts.vector_size),
            sums=Layout(cuts.chunk, problem.lanes),
            lane_step=0 if cuts.broadcasts else 1,
            shares_taps=False,
        )
        self.ring_size = cuts.ring_pixels * problem.planes.window * cuts.pixel_size
        self.rings = scratch(problem.dtype, cuts.abreast * self.ring_size)
        self.taps = scratch(problem.dtype, cuts.abreast * problem.terms * cuts.chunk)
        self.sums = scratch(problem.dtype, cuts.most_columns * cuts.chunk)
        #: Where the ring has each input row of the strip, for each plane of the window.
        self.offsets = scratch(DType.int64, cuts.lines_for(cuts.most_rows) * problem.planes.window)
        self.expansion = problem.expansion and Expansion(problem, problem.expansion, cuts)
        self.projection = problem.projection and Projection(problem, problem.projection, cuts)

    def emit(self) -> None:
        kernel, strip = self.kernel, self.cuts.split()
        with kernel.builder.when(strip.height > 0):
            self._list_lines(strip)
            with kernel.each(strip.teams) as team:
                self._walk_down(strip, team)

    def _list_lines(self, strip: Strip) -> None:
        b, planes = self.kernel.builder, self.problem.planes.window
        line_size = strip.places * self.cuts.pixel_size
        ring_size = self.cuts.lines_for(strip.band) * planes * line_size

        def enter(line: Val, carried: list[Val]) -> list[Val]:
            self.offsets[line] = carried[0]
            following = carried[0] + line_size
            return [following.eq(ring_size).select(0, following)]

        b.fold(0, self.cuts.lines_for(strip.height) * planes, [b.index(0)], enter)

    @contextmanager
    def _each_chunk(self, team: Size) -> Iterator[_Chunk]:
        kernel, cuts = self.kernel, self.cuts
        with kernel.each(cuts.abreast) as member:
            yield _Chunk(
                kernel.block(self.problem.filters, cuts.chunk, team * cuts.abreast + member),
                kernel.pointer(self.rings, member * self.ring_size),
                kernel.pointer(self.taps, member * self.problem.terms * cuts.chunk),
            )

    def _walk_down(self, strip: Strip, team: Size) -> None:
        """Computes the filters of a `team` of chunks, a band of rows at a time."""
        b, rows = self.kernel.builder, self.problem.rows
        with self._each_chunk(team) as chunk:
            self._copy_taps(chunk)
        with b.loop(0, strip.height, strip.band) as first:
            stop = (first + strip.band).minimum(strip.height)
            kept = (first > 0).select(max(rows.window - rows.stride, 0), 0)
            with self._each_chunk(team) as chunk:
                self._fill_ring(strip, first * rows.stride + kept, self.cuts.lines_for(stop), chunk)
                with b.loop(first, stop) as row:
                    self._compute_row(strip, first, row, chunk)
            if self.projection:
                self.projection.finish(strip, first, stop)

    def _copy_taps(self, chunk: _Chunk) -> None:
        problem, kernel = self.problem, self.kernel
        grid = problem.rows.window, problem.planes.window, problem.depth, problem.columns.window

        def copy(lanes: Lanes) -> None:
            with problem.each_term() as (plane, row, column, channel):
                tap = problem.tap((plane, row, column, channel, lanes.position), lanes.mask)
                term = flatten_index((row, plane, channel, column), grid)
                place = kernel.pointer(chunk.taps, lanes.offset * problem.terms, term * lanes.width)
                place.store(tap.spread(lanes.width))

        kernel.sweep(chunk.filters, problem.lanes, copy)

    def _fill_ring(self, strip: Strip, start: Val, stop: Val, chunk: _Chunk) -> None:
        """Brings the strip's lines from `start` to `stop` into the ring."""
        problem, kernel, b = self.problem, self.kernel, self.kernel.builder
        across, size = strip.across, self.cuts.pixel_size
        zeros = b.constant(0, problem.dtype, problem.lanes)
        first, last = start.maximum(strip.down.start), stop.minimum(strip.down.stop)
        with b.loop(start, stop) as number, kernel.each(problem.planes.window) as k:
            plane = kernel.value(k)
            line = chunk.ring + self.offsets[number * problem.planes.window + plane]
            is_real = strip.down.holds(number) & strip.deep.holds(plane) & (across.length > 0)
            line.fill(0, is_real.select(across.start, strip.places) * size, zeros)
            with b.when(is_real):
                z = kernel.variable(problem.planes.inputs, strip.deep.input_at(plane))
                y = kernel.variable(problem.rows.inputs, strip.down.input_at(number))
                if self.expansion:
                    self.expansion.list_row((strip.image, z, y), across, line, number - first)
                else:
                    self._copy_row((strip.image, z, y), across, chunk.filters, line)
                line.fill(across.stop * size, strip.places * size, zeros)
        if self.expansion:
            with b.when((count := (last - first) * across.length) > 0):
                self.expansion.compute(count, chunk.filters)

    def _copy_row(self, row: Index, across: Stretch, filters: Span, line: Ptr) -> None:
        problem, kernel, cuts = self.problem, self.kernel, self.cuts
        depth, in_group = problem.depth, problem.group_filters
        extent, start, stop = (edge // in_group * depth for edge in filters[:3])

        def copy(lanes: Lanes) -> None:
            with kernel.builder.loop(across.start, across.stop, runs=True) as place:
                column = kernel.variable(problem.columns.inputs, across.input_at(place))
                vector = problem.input((*row, column, lanes.position), lanes.mask)
                copies = 1 if cuts.broadcasts else in_group
                pixel = kernel.pointer(line, lanes.offset * copies) + place * cuts.pixel_size
                self._store_inputs(pixel, vector.spread(lanes.width))

        kernel.sweep(Span(extent, start, stop), cuts.step // in_group * depth, copy)

    def _store_inputs(self, pixel: Ptr, channels: Val) -> None:
        """Stores whole groups of `channels`, in the form in which the tile reads them."""
        problem, lanes = self.problem, self.problem.lanes
        depth, in_group = problem.depth, problem.group_filters
        if self.cuts.broadcasts or depth == in_group == 1:
            pixel.store(channels)
            return
        for first in range(0, self.cuts.step, lanes):
            groups = [filter // in_group for filter in range(first, first + lanes)]
            for j in range(depth):
                vector = channels.shuffle(channels, [group * depth + j for group in groups])
                (pixel + (first * depth + j * lanes)).store(vector)

    def _compute_row(self, strip: Strip, first: Val, row: Val, chunk: _Chunk) -> None:
        """Computes a `row` of the band that begins with the row `first`."""
        problem, kernel, b, filters = self.problem, self.kernel, self.kernel.builder, chunk.filters
        offsets = self.offsets + row * (problem.rows.stride * problem.planes.window)
        vectors = kernel.value(dims.ceil_divide(filters.length, problem.lanes))
        self.stencil.run(
            b, Lines(chunk.ring, offsets), chunk.taps, self.sums, strip.length, vectors
        )

        def finish(lanes: Lanes) -> None:
            with b.loop(0, strip.length, runs=True) as column:
                total = lanes.load(self.sums + column * self.cuts.chunk)
                index = *self.cuts.pixel(strip, row, column), lanes.position
                if self.projection:
                    number = (row - first) * strip.length + column
                    self.projection.take(number, index, total, filters, lanes)
                else:
                    problem.write(index, total, lanes.mask)
                    # The strips' stores leave gaps, across which the hardware fetches too late.
                    below = self.cuts.pixel(strip, row + 1, column)
                    problem.prepare_write((*below, filters.start + lanes.offset))

        kernel.sweep(filters, self.cuts.width, finish)
