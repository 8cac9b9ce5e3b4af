"""The 1x1 convolutions that run in the strips of a depthwise one, with their epilogues.

Each is a matmul whose rows are the pixels of the images, in order. What passes between it and the
depthwise convolution stays in scratch memory.
"""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.pointers import CACHE_LINE
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.tasks import Cuts, Strip
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Matrix, Tiling
from stagec.compiler.passes.patterns import behind
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, unflatten_index
from stagec.ir.op import View


class _Pointwise:
    """A packed matmul, of which up to `pixels` rows and `columns` columns are computed at once."""

    def __init__(self, kernel: Kernel, node: Node, pixels: int, columns: int) -> None:
        self.kernel, self.node = kernel, node
        self.panels, dtype = node.inputs[1], node.output.dtype
        self.depth, width = map(int, self.panels.shape[-2:])
        any_count = kernel.indexer.variables.below(pixels + 1)
        self.tiling = Tiling(kernel.target, any_count, dtype, self.panels.dtype, width)
        self.pitch = _pitch(int(dims.round_up(columns, self.tiling.group_width)), dtype)
        self.product = kernel.scratch(dtype, pixels * self.pitch)

    def _multiply(self, left: Matrix, count: Val, columns: Span, first: Val) -> None:
        """Sets `count` rows of the product, from its row `first`."""
        kernel, value, b = self.kernel, self.kernel.value, self.kernel.builder
        start = kernel.pointer(kernel.memory[self.panels], columns.start * self.depth)
        panels = Matrix(start, value(self.depth * self.tiling.width))
        product = Matrix(self.product + first * self.pitch, value(self.pitch))
        sizes, accumulate = (
            (count, value(columns.length), value(self.depth)),
            b.constant(0, DType.bool),
        )
        self.tiling.multiply(b, BlockProduct(*sizes, left, panels, product, accumulate))


class Expansion(_Pointwise):
    """The matmul that makes the input of the convolution, for one band and chunk at a time."""

    def __init__(self, problem: Problem, node: Node, cuts: Cuts) -> None:
        super().__init__(problem.kernel, node, cuts.band_pixels, cuts.chunk)
        self.problem = problem

    def multiply(self, strip: Strip, start: Val, stop: Val, channels: Span) -> None:
        """Computes the strip's lines from `start` to `stop`, except for those of padding."""
        problem, kernel, value = self.problem, self.kernel, self.kernel.value
        first, last = start.maximum(strip.down.start), stop.minimum(strip.down.stop)
        extents = problem.images, problem.planes.inputs, problem.rows.inputs, problem.columns.inputs
        # Whole rows that follow one another are one run of pixels.
        is_one_run = strip.inputs.eq(value(extents[-1])) & (problem.rows.dilation == 1)
        lines = is_one_run.select((last - first).maximum(1), 1)
        pixels = kernel.memory[behind(self.node.inputs[0], View)]
        with kernel.builder.loop(first, last, lines) as line:
            places = (
                strip.deep.origin,
                strip.down.input_at(line),
                strip.across.input_at(strip.across.start),
            )
            corner = flatten_index(
                (strip.image, *map(kernel.variable, extents[1:], places)), extents
            )
            left = Matrix(kernel.pointer(pixels, corner * self.depth), value(self.depth))
            self._multiply(left, lines * strip.inputs, channels, (line - start) * strip.inputs)

    def provide(self, across: Stretch, line: Val, place: Val, lanes: Lanes) -> None:
        """Makes a vector of the product the matmul's value, for its epilogue to read."""
        first = line * (across.stop - across.start) - across.start
        row = lanes.address_in(self.product + first * self.pitch) + place * self.pitch
        self.kernel.elements.given[self.node.output] = row.load(lanes.width)


class Projection(_Pointwise):
    """The matmul that takes the output of the convolution, once a strip has all its channels."""

    def __init__(self, problem: Problem, node: Node, cuts: Cuts) -> None:
        self.problem, self.cuts, self.columns = problem, cuts, int(node.output.shape[-1])
        super().__init__(problem.kernel, node, cuts.projected_pixels, self.columns)
        self.left_pitch = _pitch(int(dims.round_up(self.depth, cuts.width)), node.output.dtype)
        self.left = self.kernel.scratch(node.output.dtype, cuts.projected_pixels * self.left_pitch)

    def take(self, number: Val, index: Index, total: Val, chunk: Span, lanes: Lanes) -> None:
        """Runs the convolution's epilogue on `total`, which is of the strip's pixel `number`."""
        kernel, operand = self.kernel, self.node.inputs[0]
        kernel.elements.given[self.problem.node.output] = total
        vector = kernel.elements.at(operand, (*self._row(index[:-1]), index[-1]), lanes.mask)
        place = kernel.pointer(self.left, chunk.start + lanes.offset) + number * self.left_pitch
        place.store(vector.spread(lanes.width))

    def finish(self, strip: Strip) -> None:
        """Multiplies what it has taken, and writes the kernel's result."""
        kernel, b = self.kernel, self.kernel.builder
        left, columns = Matrix(self.left, b.index(self.left_pitch)), Span.whole(self.columns)
        self._multiply(left, strip.height * strip.length, columns, b.index(0))
        with b.loop(0, strip.height) as row, b.loop(0, strip.length) as column:
            sums = self.product + (row * strip.length + column) * self.pitch
            leading = self._row(self.cuts.pixel(strip, row, column))

            def write(lanes: Lanes) -> None:
                index = *leading, lanes.position
                kernel.write_from(self.node, index, lanes.load(sums), lanes.mask)

            kernel.sweep(columns, self.problem.lanes, write, unroll=2)

    def _row(self, pixel: Index) -> Index:
        """The leading entries of the matmul's indices for a pixel."""
        own = self.problem.own_index((*pixel, 0))[:-1]
        number = flatten_index(own, self.problem.node.output.shape[:-1])
        return unflatten_index(number, self.node.output.shape[:-1])


def _pitch(length: int, dtype: DType) -> int:
    """Room for `length` elements in an odd number of cache lines, so that rows use all sets."""
    line = CACHE_LINE // dtype.itemsize
    return (math.ceil(length / line) | 1) * line
