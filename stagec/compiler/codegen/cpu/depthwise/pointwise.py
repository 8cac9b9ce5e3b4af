"""The 1x1 convolutions that run in the strips of a depthwise one, with their epilogues.

Each is a matmul whose rows are the pixels of the images, in order. What passes between it and the
depthwise convolution stays in scratch memory.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.depthwise.problem import Problem, Stretch
from stagec.compiler.codegen.cpu.depthwise.tasks import Cuts, Strip
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, Runs, Scattered
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Epilogue, Tiling
from stagec.compiler.passes.accesses import cost_of
from stagec.compiler.passes.patterns import behind
from stagec.compiler.passes.separable import offset_of_term, row_steps
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, unflatten_index
from stagec.ir.op import View


def _tiling_of(kernel: Kernel, matmul: Node, most_rows: int) -> Tiling:
    panels, rows = matmul.inputs[1], kernel.indexer.variables.below(most_rows + 1)
    return Tiling(kernel.target, rows, matmul.output.dtype, panels.dtype, int(panels.shape[-1]))


class Expansion:
    """The matmul that makes the input of the convolution, for one band and chunk at a time.

    Tables list the pixels of the band: the number of each, where its row of the left operand is,
    and where the ring wants it. So a tile may span the end of a row, and its results go from the
    registers to their places.
    """

    def __init__(self, problem: Problem, node: Node, cuts: Cuts) -> None:
        self.problem, self.kernel, self.node, self.cuts = problem, problem.kernel, node, cuts
        self.tiling = _tiling_of(self.kernel, node, cuts.ring_pixels)
        self.left, self.pixels = node.inputs[0], problem.x.shape[:-1]
        self.depth = int(self.left.shape[-1])
        self.memory = self.kernel.memory[behind(self.left, View)]
        room = cuts.ring_pixels + max(self.tiling.height, problem.lanes)
        self.tables = [self.kernel.scratch(DType.int64, room) for _ in range(3)]
        self.numbers, self.sources, self.targets = self.tables
        steps = row_steps(self.left, self.pixels)
        assert steps is not None
        self.step, term_step = steps
        self.rows: Rows = self._runs() if term_step == 1 else self._scattered()

    def _runs(self) -> Runs:
        value = self.kernel.value
        return Runs(Matrix(self.sources, value(1)), value(self.depth), self.memory)

    def _scattered(self) -> Scattered:
        kernel, corner = self.kernel, (0,) * len(self.pixels)
        terms = kernel.scratch(DType.int64, self.depth)
        with kernel.each(self.depth) as term:
            own, first = (offset_of_term(self.left, self.pixels, corner, at) for at in (term, 0))
            terms[kernel.value(term)] = kernel.value(own - first)
        return Scattered(self.memory, self.sources, terms)

    def list_row(self, row: Index, across: Stretch, line: Ptr, number: Val) -> None:
        """Enters the pixels of the band's real row `number`, which are to go to `line`."""
        problem, kernel = self.problem, self.kernel
        b, value = kernel.builder, kernel.value
        column = kernel.variable(problem.columns.inputs, across.input_at(across.start))
        pixel, itemsize = problem.own_index((*row, column)), problem.dtype.itemsize
        source, step = value(offset_of_term(self.left, self.pixels, pixel, 0)), value(self.step)
        if isinstance(self.rows, Runs):  # It takes addresses, and not offsets.
            source, step = (self.memory + source).to_integer(), step * itemsize
        target = line + across.start * self.cuts.pixel_size
        starts = value(flatten_index(pixel, self.pixels)), source, target.to_integer()
        steps = value(1), step, value(self.cuts.pixel_size * itemsize)
        lanes = b.vector(range(kernel.target.lanes(DType.int64)), DType.int64)

        def enter(i: Val, entries: list[Val]) -> list[Val]:
            for table, entry in zip(self.tables, entries, strict=True):
                (table + number * across.length + i).store(entry)
            return [entry + step * lanes.lanes for entry, step in zip(entries, steps, strict=True)]

        firsts = [start + lanes * step for start, step in zip(starts, steps, strict=True)]
        b.fold(0, across.length, firsts, enter, lanes.lanes)

    def compute(self, count: Val, channels: Span) -> None:
        """Computes the `channels` of the first `count` pixels in the tables."""
        kernel, b, tiling = self.kernel, self.kernel.builder, self.tiling
        for table in self.tables:  # A partial tile repeats the last pixel.
            (table + count).store(table[count - 1].spread(tiling.height))
        nodes = kernel.graph.nodes
        cost = sum(map(cost_of, nodes[nodes.index(self.node) + 1 : nodes.index(self.problem.node)]))

        def multiply(lanes: Lanes) -> None:
            first = channels.start + lanes.offset
            panel = kernel.pointer(kernel.memory[self.node.inputs[1]], first * self.depth)
            epilogue = Epilogue(partial(self._finish, lanes), cost)
            tiling.finish_rows(b, count, b.index(self.depth), self.rows, panel, epilogue)

        kernel.sweep(channels, tiling.width, multiply)

    def _finish(self, lanes: Lanes, row: Val, sums: list[Val]) -> None:
        kernel, x = self.kernel, self.problem.x
        (kernel.elements.given[self.node.output],) = sums
        number = kernel.variable(dims.product(self.pixels), self.numbers[row])
        pixel = unflatten_index(number, self.pixels)
        target = (self.targets + row).load_pointer(self.problem.dtype)
        lanes.store(target, kernel.elements.at(x, (*pixel, lanes.position), lanes.mask))


class Projection:
    """The matmul that takes the output of the convolution, once a band has all its channels."""

    def __init__(self, problem: Problem, node: Node, cuts: Cuts) -> None:
        self.problem, self.kernel, self.node, self.cuts = problem, problem.kernel, node, cuts
        self.tiling = _tiling_of(self.kernel, node, cuts.band_pixels)
        self.columns = int(node.output.shape[-1])
        self.left = self._matrix(int(dims.round_up(problem.filters, cuts.width)))
        self.product = self._matrix(int(dims.round_up(self.columns, self.tiling.group_width)))

    def _matrix(self, columns: int) -> Matrix:
        """Scratch memory with a row for each pixel of a band."""
        pitch = self.problem.pitch_for(columns)
        start = self.kernel.scratch(self.problem.dtype, self.cuts.band_pixels * pitch)
        return Matrix(start, self.kernel.value(pitch))

    def take(self, number: Val, index: Index, total: Val, chunk: Span, lanes: Lanes) -> None:
        """Runs the convolution's epilogue on `total`, which is of the band's pixel `number`."""
        kernel, operand = self.kernel, self.node.inputs[0]
        kernel.elements.given[self.problem.node.output] = total
        vector = kernel.elements.at(operand, (*self._row(index[:-1]), index[-1]), lanes.mask)
        lanes.store(kernel.pointer(self.left.row(number), chunk.start), vector)

    def finish(self, strip: Strip, first: Val, stop: Val) -> None:
        """Multiplies the strip's rows from `first` to `stop`, and writes the kernel's result."""
        kernel, b, depth = self.kernel, self.kernel.builder, self.problem.filters
        panels = Matrix(kernel.memory[self.node.inputs[1]], b.index(depth * self.tiling.width))
        sizes = (stop - first) * strip.length, b.index(self.columns), b.index(depth)
        accumulate = b.constant(False, DType.bool)
        self.tiling.multiply(b, BlockProduct(*sizes, self.left, panels, self.product, accumulate))

        def write(lanes: Lanes) -> None:
            with (
                b.loop(first, stop, runs=True) as row,
                b.loop(0, strip.length, runs=True) as column,
            ):
                sums = lanes.load(self.product.row((row - first) * strip.length + column))
                index = *self._row(self.cuts.pixel(strip, row, column)), lanes.position
                kernel.write_from(self.node, index, sums, lanes.mask)

        kernel.sweep(self.columns, self.problem.lanes, write, unroll=2)

    def _row(self, pixel: Index) -> Index:
        """The leading entries of the matmul's indices for a pixel."""
        number = flatten_index(self.problem.own_index(pixel), self.problem.node.output.shape[:-1])
        return unflatten_index(number, self.node.output.shape[:-1])
