"""The loops of an elementwise or layout kernel that takes one vector after another.

The lanes lie along the *columns*, which are the last axes. Three things keep them full and simple:

- Under a pad or a concat, each axis is cut into the *pieces* that read one operand each. A piece
  has a loop of its own, which needs no mask and no branch.
- A last axis of a few elements is unrolled. The lanes then lie along the axes before it, and the
  results are interleaved in registers. So is a last axis that a reshape has made of such an axis.
- If the columns are a short run of an operand, the rows that continue that run are taken together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.reads import Reads
from stagec.compiler.codegen.common.sizes import (
    Span,
    count_of,
    index_along,
    power_of_two,
    power_of_two_below,
    with_axes,
)
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_into_blocks
from stagec.compiler.codegen.math import conversions
from stagec.compiler.passes.accesses import stride_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.indices import Index, flatten_index, replace_axis

#: A last axis of up to this many elements is unrolled.
_MOST_UNROLLED = 4
#: Pieces and unrolling repeat the kernel's code, but only while all copies cost no more than this.
_MOST_REPEATED_COST = 600
#: The bytes of a run that is too short to be read by itself, and of one that is long enough.
_SHORT_RUN, _LONG_RUN = 128, 4096


class VectorLoops:
    """Chooses the roles of a kernel's axes, and emits its loops."""

    def __init__(self, kernel: Kernel, reads: Reads) -> None:
        self.kernel, self.reads, self.shape = kernel, reads, reads.domain.shape
        self.unrolled = unrolled_axes(kernel, reads)
        axes = [axis for axis in reads.axes if axis not in self.unrolled]
        self.columns = reads.inner_run(axes)
        self.rows = [axis for axis in axes if axis not in self.columns]
        #: How many neighbors each lane computes, and how many lanes a row has.
        self.phases = int(count_of(self.shape, self.unrolled)) if self.unrolled else self._period()
        self.length = count_of(self.shape, self.columns + self.unrolled) // self.phases
        self.cost = reads.cost * self.phases
        #: Where the pieces begin and end: along the columns, and along each axis of the rows.
        self.edges = self._affordable_edges([self.columns, *([axis] for axis in self.rows)])
        if self.edges[0][-1] != self.length:
            self.edges[0] = [0, self.length]

    def emit(self) -> None:
        kernel, shape = self.kernel, self.shape
        axis, together = self._rows_taken_together()
        if together > 1:
            shape = replace_axis(shape, axis, dims.ceil_divide(shape[axis], together))
        rows, step = count_of(shape, self.rows), math.prod(self._step(self.length))
        block = split_into_blocks(kernel, rows, self.length, step, self.cost * together)
        with kernel.each(block.rows) as row:
            index = index_along(shape, self.rows, row)
            if together == 1:
                self._row(index, block.columns, 0)
                return
            with kernel.each(kernel.block(self.shape[axis], together, index[axis])) as entry:
                self._row(replace_axis(index, axis, entry), block.columns, 0)

    def _period(self) -> int:
        """A small number by which indices divide the last axis's variable, or else 1."""
        if not self.columns:
            return 1
        variable, length = self.reads.domain.index[self.columns[-1]], self.shape[self.columns[-1]]
        for size in self.reads.offsets + self.reads.positions:
            for atom in dims.atoms_of(size):
                if atom.kind == "//" and stride_of(atom.operands[0], variable) == 1:
                    period = atom.operands[1]
                    if _may_unroll(self.kernel, self.reads, period) and length % period == 0:
                        has_lanes = dims.bounds(length // period)[1] >= self.kernel.width
                        return int(period) if has_lanes else 1
        return 1

    def _affordable_edges(self, loops: Sequence[Sequence[int]]) -> list[list[Size]]:
        edges: list[list[Size]] = []
        for axes in loops:
            own = self.reads.edges_along(axes)
            copies = math.prod(len(each) - 1 for each in (*edges, own))
            edges.append(own if copies * self.cost <= _MOST_REPEATED_COST else [own[0], own[-1]])
        return edges

    def _rows_taken_together(self) -> tuple[int, int]:
        """An outer axis that continues short runs of an operand, and how many make a long one."""
        length, variables = count_of(self.shape, self.columns), self.reads.domain.index
        nbytes = length * self.kernel.written.dtype.itemsize
        if isinstance(nbytes, int) and 0 < nbytes <= _SHORT_RUN and self.phases == 1:
            for offset, axis in itertools.product(self.reads.offsets, self.rows[:-1]):
                along, next_row = (stride_of(offset, variables[a]) for a in (axis, self.rows[-1]))
                if along == length and next_row not in (0, None):
                    return axis, _LONG_RUN // nbytes
        return 0, 1

    def _step(self, length: Size) -> tuple[int, int]:
        """The lanes of a vector, and how many vectors make a whole register of results."""
        kernel, longest = self.kernel, dims.bounds(length)[1]
        if self.phases > 1:
            return power_of_two(longest, kernel.width), 1
        width = power_of_two(longest, kernel.width_for(self.cost, length))
        filling = kernel.target.vector_bytes // (width * kernel.written.dtype.itemsize)
        return width, power_of_two_below(
            min(filling, kernel.vectors_for(self.cost), longest / width)
        )

    def _row(self, index: Index, columns: Span, depth: int) -> None:
        """Branches to the piece that `index` lies in, for each axis of the rows from `depth` on."""
        if depth == len(self.rows):
            for start, stop in itertools.pairwise(self.edges[0]):
                self._sweep(index, start, stop - start, columns)
            return
        kernel, axis, edges = self.kernel, self.rows[depth], self.edges[1 + depth]
        if len(edges) == 2:
            self._row(index, columns, depth + 1)
            return
        for start, stop in itertools.pairwise(edges):
            at = kernel.value(index[axis] - start)
            with kernel.builder.when((at >= 0) & (at < kernel.value(stop - start))):
                entry = start + kernel.variable(stop - start, at)
                self._row(replace_axis(index, axis, entry), columns, depth + 1)

    def _sweep(self, index: Index, start: Size, length: Size, columns: Span) -> None:
        """Writes the running task's `columns` of the piece that begins at `start`."""
        kernel, (width, vectors) = self.kernel, self._step(length)
        is_whole = length == columns.extent
        span = columns if is_whole else self._share(start, length, columns, width * vectors)

        def points(position: Size) -> list[Index]:
            axes, first = self.columns + self.unrolled, (start + position) * self.phases
            return [with_axes(index, self.shape, axes, first + i) for i in range(self.phases)]

        def write(lanes: Lanes) -> None:
            for point in points(lanes.position):
                kernel.write(point, lanes.mask)

        if self.phases == 1 or width == 1:
            kernel.sweep(span, width, write, vectors)
            return
        middle = span.start + span.length // width * width
        whole, rest = span._replace(stop=middle), span._replace(start=middle, ends_anywhere=True)
        kernel.sweep(whole, width, lambda lanes: self._interleave(points(lanes.position), width))
        kernel.sweep(rest, 1, write)

    def _share(self, start: Size, length: Size, columns: Span, width: int) -> Span:
        """The vectors of a piece that begin within `columns`, counted from the piece's `start`."""
        kernel = self.kernel
        if columns.length == columns.extent:
            return Span.whole(length)
        first, end = (
            kernel.value(edge - start).maximum(0).ceil_divide(width)
            for edge in (columns.start, columns.stop)
        )
        count = ((end * width).minimum(kernel.value(length)) - first * width).maximum(0)
        begin = kernel.variable(columns.extent + 1, first) * width
        return Span(length, begin, begin + kernel.variable(length + 1, count))

    def _interleave(self, points: Sequence[Index], width: int) -> None:
        """Writes the vectors at `points`, whose lanes alternate in the result."""
        kernel, result = self.kernel, self.kernel.written
        values = [kernel.elements.at(result, point) for point in points]
        stored = [conversions.to_storage(value, result.dtype).spread(width) for value in values]
        offset = flatten_index(points[0], result.shape)
        kernel.indexer.first_lane(kernel.memory[result], offset).store(_interleaved(stored))


def unrolled_axes(kernel: Kernel, reads: Reads) -> list[int]:
    """The last axes, if they have so few elements that the lanes had better lie before them."""
    shape, last = reads.domain.shape, reads.inner_run(reads.axes)
    count, earlier = count_of(shape, last), reads.inner_run(reads.axes[: -len(last)])
    has_lanes = dims.bounds(count_of(shape, earlier))[1] >= kernel.width
    return last if has_lanes and _may_unroll(kernel, reads, count) else []


def _may_unroll(kernel: Kernel, reads: Reads, count: Size) -> bool:
    if not isinstance(count, int) or isinstance(kernel.root.op, ops.BufferStore):
        return False
    is_short = 1 < count <= min(_MOST_UNROLLED, kernel.width - 1)
    return is_short and count * reads.cost <= _MOST_REPEATED_COST


def _interleaved(vectors: Sequence[Val]) -> Val:
    """The first lane of each of two to four vectors, then the second of each, and so on."""
    width, halves = vectors[0].lanes, list(vectors)
    if len(vectors) > 2:
        both = list(range(2 * width))
        halves = [vectors[0].shuffle(vectors[1], both), vectors[2].shuffle(vectors[-1], both)]
    positions = [number * width + lane for lane in range(width) for number in range(len(vectors))]
    return halves[0].shuffle(halves[1], positions)
