"""What every generator of a CPU kernel works with: tasks, scratch memory and vector loops.

A sum is cut into parts by its shape and cost alone, so results never depend on the thread count.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Indexer, Mask
from stagec.compiler.codegen.common.kernel import KernelBase
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, with_axes
from stagec.ir import dims
from stagec.ir.dims import Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.indices import Index, flatten_index, unflatten_index
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.target import CpuTarget

#: A step of a loop takes several vectors, to hide latencies, while it costs no more than this.
_STEP_COST = 64
MOST_VECTORS = 4
#: At these costs a loop waits on one long chain of instructions, so it takes two vectors at a time.
_WORTH_PAIRING = range(20, 100)
#: A task covers elements whose costs add up to about this: several microseconds of work, against
#: well under one to hand it to a thread.
_TASK_COST = 1 << 17
#: A heavy kernel is cut into at least this many tasks, so that 64 threads end at about one time.
WANTED_TASKS = 128
#: Beyond that count, tasks grow by up to this factor, as long runs of memory are read faster.
_MOST_GROWTH = 32
#: The threads of the run. It may decide which task computes a result, but neither how that is
#: computed nor the size of scratch memory.
THREADS = Dim("\0threads", min=1)

_Step: TypeAlias = Callable[["Lanes", list[Val]], list[Val]]
_Add: TypeAlias = Callable[["Lanes", Val], Val]


class Extra(enum.IntEnum):
    """The words that may follow the addresses among a kernel's arguments."""

    #: The run's context, for an extension op, which may fail.
    CONTEXT = 0
    #: What `THREADS` stands for, if the tasks depend on it.
    THREADS = 1
    #: For tasks that run in rounds: the running one, and the first thread's scratch memory.
    ROUND = 2
    COMMON = 3


class Lanes(NamedTuple):
    """The vector that one step of a loop over a span works on."""

    indexer: Indexer
    #: The index of each lane along the axis.
    position: Size
    #: How far the first lane is from the start of the span.
    offset: Size
    width: int
    #: None if all lanes are within the span.
    mask: Mask | None

    def address_in(self, row: Ptr) -> Ptr:
        """Where these lanes are in a scratch `row`, which begins with the span."""
        return row + self.indexer.value(self.offset)

    def load(self, row: Ptr) -> Val:
        """The lanes of a scratch `row`, which is padded to whole vectors."""
        return self.address_in(row).load(self.width)

    def store(self, row: Ptr, value: Val) -> None:
        self.address_in(row).store(value.spread(self.width))

    def masked(self, value: Val, fill: Val | float) -> Val:
        """`value`, with `fill` in the lanes that lie past the end of the span."""
        return value if self.mask is None else self.mask.lanes.select(value, fill)


class Kernel(KernelBase):
    """A kernel that is being built: `void kernel(arguments, task, scratch)`."""

    def __init__(
        self,
        indexer: Indexer,
        graph: Graph,
        memory: Mapping[Value, Ptr],
        task: Val,
        scratch: Ptr,
        extras: Ptr,
    ) -> None:
        super().__init__(indexer, graph, memory)
        assert isinstance(self.builder.target, CpuTarget)
        self.target = self.builder.target
        #: The lanes of a vector register of float32.
        self.width = self.target.lanes(DType.float32)
        self.tasks: Size = 1
        self.scratch_bytes: Size = 0
        self.rounds: Size | None = None
        self._task, self._scratch, self._extras = task, scratch, extras

    def split_into_tasks(self, *counts: Size) -> Index:
        """Makes a grid of tasks, and gives the running task's place in it."""
        self.tasks = dims.product(counts)
        return unflatten_index(self.indexer.variable(self.tasks, self._task), counts)

    def share(self, extent: Size, unit: int, count: Size, number: Size) -> Span:
        """One of `count` even parts of an axis. Each begins at a multiple of `unit`."""
        if count == 1:
            return Span.whole(extent)
        units, at = dims.ceil_divide(extent, unit), self.value(number)
        start, stop = (self.value(units) * (at + side) // self.value(count) for side in (0, 1))
        first, length = self.variable(units, start) * unit, stop - start
        if extent % unit == 0:
            return Span(extent, first, first + self.variable(units + 1, length) * unit)
        length = (length * unit).minimum(self.value(extent - first))
        return Span(extent, first, first + self.variable(extent + 1, length))

    def repeat_in_rounds(self, count: Size) -> Val:
        """Has all the tasks run `count` times, one round after the other. Gives the running one."""
        self.rounds = count
        return self._extras[Extra.ROUND]

    def scratch(self, dtype: DType, count: Size) -> Ptr:
        """Uninitialized memory for `count` elements, which only the running thread uses."""
        return self._reserve(self._scratch, dtype, count)

    def common(self, dtype: DType, count: Size) -> Ptr:
        """Uninitialized memory that is the same for all tasks, of a kernel that runs in rounds.

        It is a part of the first thread's scratch memory.
        """
        return self._reserve((self._extras + Extra.COMMON).load_pointer(), dtype, count)

    def _reserve(self, scratch: Ptr, dtype: DType, count: Size) -> Ptr:
        start = scratch + self.value(self.scratch_bytes)
        size = dims.round_up(count * dtype.itemsize, ALIGNMENT)
        self.scratch_bytes = self.scratch_bytes + size
        return start.cast(dtype)

    def address(self, value: Value, index: Index) -> Ptr:
        """Where an operand or a result of the kernel has the element `index`."""
        return self.pointer(self.memory[value], flatten_index(index, value.shape))

    def width_for(self, cost: int, extent: Size) -> int:
        """The lanes of a loop over `extent` whose body costs so much."""
        is_long = dims.bounds(extent)[1] >= 8 * self.width
        return self.width * (2 if cost in _WORTH_PAIRING and is_long else 1)

    def vectors_for(self, cost: int) -> int:
        """How many vectors to take in each step of a loop in which one has `cost`."""
        vectors = MOST_VECTORS
        while vectors > 1 and vectors * cost > _STEP_COST:
            vectors //= 2
        return vectors

    # Loops

    def sweep(
        self, span: Span | Size, width: int, body: Callable[[Lanes], object], unroll: int = 1
    ) -> None:
        """Runs `body` on each vector of `span`, or of a whole axis. A partial last one is masked.

        With `unroll`, the vectors are that many times wider while they fit.
        """

        def step(lanes: Lanes, _: list[Val]) -> list[Val]:
            body(lanes)
            return []

        self.fold(span, width, [], step, unroll)

    def accumulate(
        self, span: Span | Size, width: int, total: Val, add: _Add, unroll: int = 1
    ) -> Val:
        """A `sweep` that sets `total = add(lanes, total)` for each vector."""
        return self.fold(span, width, [total], lambda lanes, x: [add(lanes, x[0])], unroll)[0]

    def fold(
        self, span: Span | Size, width: int, carried: list[Val], body: _Step, unroll: int = 1
    ) -> list[Val]:
        """A `sweep` that carries several values from each vector to the next."""
        span = span if isinstance(span, Span) else Span.whole(span)
        if unroll == 1:
            return self._fold(span, width, carried, body)
        wide = width * unroll
        covered = span.length // wide * wide
        middle = span.start + covered

        def remaining(lanes: Lanes, values: list[Val]) -> list[Val]:
            return body(lanes._replace(offset=lanes.offset + covered), values)

        carried = self._fold(span._replace(stop=middle), wide, carried, body)
        return self._fold(span._replace(start=middle), width, carried, remaining)

    def _fold(self, span: Span, width: int, carried: list[Val], body: _Step) -> list[Val]:
        b, indexer = self.builder, self.indexer
        # These count vectors: those of the whole axis, those before the span, and its full ones.
        in_axis = dims.ceil_divide(span.extent, width)
        first, full = span.start // width, span.length // width
        is_even = not span.ends_anywhere and span.extent % width == 0
        leftover = 0 if is_even else span.length % width

        def visit(number: Size, mask: Mask | None, values: list[Val]) -> list[Val]:
            position = indexer.vector_variable(span.extent, number, width)
            return body(Lanes(indexer, position, number * width - span.start, width, mask), values)

        def visit_full(number: Val, values: list[Val]) -> list[Val]:
            return visit(indexer.variable(in_axis, number), None, values)

        def full_vectors(values: list[Val]) -> list[Val]:
            if full == 1:
                return visit(first, None, values)
            start, stop = self.value(first), self.value(first + full)
            return b.fold(start, stop, values, visit_full, runs=True)

        def partial_vector(values: list[Val]) -> list[Val]:
            active = b.vector(range(width), DType.int32) < self.value(leftover).to(DType.int32)
            return visit(self.bind(first + full, in_axis), Mask(active, True, leftover), values)

        carried = self._if_positive(full, full_vectors, carried)
        return self._if_positive(leftover, partial_vector, carried)

    def _if_positive(
        self, count: Size, body: Callable[[list[Val]], list[Val]], values: list[Val]
    ) -> list[Val]:
        """`body(values) if count > 0 else values`, with a branch only if the bounds need one."""
        low, high = dims.bounds(count)
        if low > 0 or high <= 0:
            return body(values) if low > 0 else values
        return self.builder.choose(self.value(count) > 0, lambda: body(values), lambda: values)


class Block(NamedTuple):
    """The rows and columns of the running task. No task has more than `most_columns`."""

    rows: Span
    columns: Span
    most_columns: Size


def points_in_task(count: Size, point_cost: Size) -> Size:
    """How many of `count` points make a task."""
    cost = dims.maximum(point_cost, 1)
    fewest, most = _TASK_COST // cost, _TASK_COST * _MOST_GROWTH // cost
    grown = dims.minimum(count // WANTED_TASKS, most)
    return dims.maximum(dims.maximum(fewest, grown), 1)


def even_tasks(count: Size, point_cost: Size) -> Size:
    """How many even tasks `count` points are worth."""
    most = dims.minimum(count, WANTED_TASKS)
    return dims.maximum(dims.minimum(count * point_cost // _TASK_COST, most), 1)


def split_evenly(kernel: Kernel, count: Size, point_cost: Size) -> Span:
    """Shares `count` points among `even_tasks`, and gives those of the running task."""
    tasks = even_tasks(count, point_cost)
    return kernel.share(count, 1, tasks, *kernel.split_into_tasks(tasks))


def split_into_blocks(
    kernel: Kernel, rows: Size, columns: Size, width: int, point_cost: Size, least_columns: Size = 1
) -> Block:
    """Cuts a grid into tasks at multiples of `width` columns, and gives the running task's."""
    points = points_in_task(rows * columns, point_cost)
    block_width = dims.round_up(dims.maximum(points, least_columns), width)
    covered = dims.maximum(dims.minimum(block_width, columns), 1)
    block_height = dims.maximum(points // covered, 1)
    row_block, column_block = kernel.split_into_tasks(
        dims.ceil_divide(rows, block_height), dims.ceil_divide(columns, block_width)
    )
    return Block(
        kernel.block(rows, block_height, row_block),
        kernel.block(columns, block_width, column_block),
        dims.round_up(covered, width),
    )


def distribute(
    kernel: Kernel,
    shape: Shape,
    row_axes: Sequence[int],
    column_axes: Sequence[int],
    width: int,
    point_cost: Size,
    body: Callable[[Index, Mask | None], object],
) -> None:
    """Runs `body` at every point, with vectors of `width` along the columns.

    Each task takes a block of rows and columns. The entries of other axes are 0 in the index.
    """
    rows, columns = count_of(shape, row_axes), count_of(shape, column_axes)
    block = split_into_blocks(kernel, rows, columns, width, point_cost)
    with kernel.each(block.rows) as row:
        index = index_along(shape, row_axes, row)
        kernel.sweep(
            block.columns,
            width,
            lambda lanes: body(with_axes(index, shape, column_axes, lanes.position), lanes.mask),
        )
