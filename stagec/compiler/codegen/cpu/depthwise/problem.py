"""The sizes and the operands of a depthwise convolution, always as over three spatial axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import CACHE_LINE
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import follow_epilogue
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.reads import Reads
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.passes.accesses import stride_of, variables_in
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index


class Axis(NamedTuple):
    """One spatial axis. Output `i` reads input `i * stride + tap * dilation - before`."""

    inputs: Size = 1
    outputs: Size = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0

    @property
    def halo(self) -> int:
        """How far the last tap of a window is from its first."""
        return (self.window - 1) * self.dilation

    def at_most(self, count: int) -> int:
        """`count`, unless the outputs are certain to be fewer. It is never 0."""
        return max(int(min(count, dims.bounds(self.outputs)[1])), 1)

    def reach(self, outputs: int) -> int:
        """The padded inputs that so many consecutive outputs span."""
        return (outputs - 1) * self.stride + self.halo + 1


class Stretch(NamedTuple):
    """Evenly spaced places of a padded axis. Those from `start` to `stop` hold inputs."""

    #: The input at place 0, which is negative in the padding.
    origin: Val
    step: int
    start: Val
    stop: Val

    @property
    def length(self) -> Val:
        return self.stop - self.start

    def holds(self, place: Val) -> Val:
        return (place >= self.start) & (place < self.stop)

    def input_at(self, place: Val) -> Val:
        return self.origin + place * self.step


class Problem:
    """A `DepthwiseConv`. An index of its images is `(image, plane, row, column, channel)`."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        op = node.op
        assert isinstance(op, ops.DepthwiseConv)
        self.kernel, self.node = kernel, node
        self.x, self.taps = node.inputs
        #: `depth` is the number of channels that each filter reads.
        *window, self.depth, self.filters = map(int, self.taps.shape)
        self.group_filters = self.filters // op.groups
        self.images, self.dtype = node.output.shape[0], node.output.dtype
        self.lanes = kernel.target.lanes(self.dtype)
        extents = self.x.shape[1:-1], node.output.shape[1:-1]
        axes = map(Axis, *extents, window, op.stride, op.dilation, op.before)
        self._missing = 3 - len(window)
        self.planes, self.rows, self.columns = *[Axis()] * self._missing, *axes
        #: The products that make one output.
        self.terms = self.planes.window * self.rows.window * self.columns.window * self.depth
        #: The matmuls that make the input and that take the output, if this kernel has them.
        matmuls = [x for x in kernel.graph.nodes if isinstance(x.op, ops.PackedMatMul)]
        position = kernel.graph.nodes.index
        self.expansion = next((x for x in matmuls if position(x) < position(node)), None)
        self.projection = next((x for x in matmuls if position(x) > position(node)), None)

    @property
    def products(self) -> int:
        """What one output costs, with its share of the matmuls."""
        products = self.terms
        if self.expansion:
            pixels = self.rows.stride * self.columns.stride
            products += int(self.expansion.inputs[0].shape[-1]) * pixels
        return products + (int(self.projection.output.shape[-1]) if self.projection else 0)

    def own_index(self, index: Index) -> Index:
        """`index` without the spatial axes that the op does not have."""
        return index[0], *index[1 + self._missing :]

    def input(self, index: Index, mask: Mask | None) -> Val:
        return self.kernel.elements.at(self.x, self.own_index(index), mask)

    def tap(self, index: Index, mask: Mask | None) -> Val:
        """The tap at `(plane, row, column, channel of the group, filter)`."""
        return self.kernel.elements.at(self.taps, index[self._missing :], mask)

    def write(self, index: Index, total: Val, mask: Mask | None) -> None:
        self.kernel.write_from(self.node, self.own_index(index), total, mask)

    def prepare_write(self, index: Index) -> None:
        """Asks for the cache line that `write` is going to need. Any index is safe."""
        kernel = self.kernel
        written, place = follow_epilogue(kernel.graph, self.node.output, self.own_index(index))
        if written in kernel.graph.results:
            offset = dims.expand_remainders(flatten_index(place, written.shape))
            kernel.indexer.offset(kernel.memory[written], offset).prefetch(for_writing=True)

    def stretch(self, axis: Axis, output: Val, places: Val | int, step: int = 1) -> Stretch:
        """So many `places` of `axis`, from the first input that `output` reads."""
        value = self.kernel.value
        origin = output * axis.stride - value(axis.before)
        start, stop = (
            (edge - origin).maximum(0).ceil_divide(step).minimum(places)
            for edge in (value(0), value(axis.inputs))
        )
        return Stretch(origin, step, start, stop)

    def planes_of(self, output: Size) -> Stretch:
        """The planes that the taps of a window read for the plane `output`."""
        axis = self.planes
        return self.stretch(axis, self.kernel.value(output), axis.window, axis.dilation)

    def pitch_for(self, length: int) -> int:
        """Room for `length` elements in an odd number of cache lines, so that rows use all sets."""
        line = CACHE_LINE // self.dtype.itemsize
        return (math.ceil(length / line) | 1) * line

    @contextmanager
    def each_term(self) -> Iterator[tuple[Size, Size, Size, Size]]:
        """A loop over the plane, the row, the column and the channel of a filter's taps."""
        each = self.kernel.each
        with (
            each(self.planes.window) as plane,
            each(self.rows.window) as row,
            each(self.columns.window) as column,
            each(self.depth) as channel,
        ):
            yield plane, row, column, channel

    def is_planar(self) -> bool:
        """Whether vectors should run along rows: if memory does, or if the filters are few."""
        is_short = dims.bounds(self.columns.outputs)[1] < min(self.lanes, self.filters)
        if self.expansion or self.projection or is_short:
            return False
        if self.filters * 2 <= self.lanes:
            return True
        reads = Reads(self.kernel.graph)
        # The epilogue may read the input too, but only the convolution has variables of its own.
        outer = variables_in(reads.domain.index)
        indices = (index for index in reads.indices[self.x] if not variables_in(index) & outer)
        *_, column, channel = next(indices)
        index = self.kernel.indexer.variables.over(self.node.output.shape)
        written, place = follow_epilogue(self.kernel.graph, self.node.output, index)
        offset = dims.expand_remainders(flatten_index(place, written.shape))
        is_read_by_rows = reads.scattered(column) < reads.scattered(channel)
        is_written_by_rows = stride_of(offset, index[-2]) == 1
        is_few = self.filters < self.lanes
        return is_read_by_rows and (is_written_by_rows or is_few)
