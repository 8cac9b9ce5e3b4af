"""What every generator of a CPU kernel works with: tasks, scratch memory and vector loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Indexer, Mask
from stagec.compiler.codegen.common.kernel import KernelBase
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along, with_axes
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.indices import Index, unflatten_index
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.target import CpuTarget

#: A step of a loop takes several vectors, to hide latencies, while it costs no more than this.
_STEP_COST = 64
MOST_VECTORS = 4

#: At these costs a loop waits on one long chain of instructions, so it takes two vectors at a time.
_WORTH_PAIRING = range(20, 100)


class Lanes(NamedTuple):
    """One vector of a sweep. `offset` counts from the start of the span to its first lane."""

    position: Size
    offset: Size
    width: int
    mask: Mask | None


class Kernel(KernelBase):
    """One kernel in the making: `void kernel(arguments, task, scratch)`."""

    def __init__(
        self,
        indexer: Indexer,
        graph: Graph,
        memory: Mapping[Value, Ptr],
        task: Val,
        scratch: Ptr,
    ) -> None:
        super().__init__(indexer, graph, memory)
        assert isinstance(self.builder.target, CpuTarget)
        self.target = self.builder.target
        #: The lanes of a vector register of float32.
        self.width = self.target.lanes(DType.float32)
        self.tasks: Size = 1
        self.scratch_bytes: Size = 0
        self._task, self._scratch = task, scratch

    def split_into_tasks(self, *counts: Size) -> Index:
        """Makes a grid of tasks, and gives the running task's place in it."""
        self.tasks = dims.product(counts)
        return unflatten_index(self.indexer.variable(self.tasks, self._task), counts)

    def scratch(self, dtype: DType, count: Size) -> Ptr:
        """Room that is the running thread's own."""
        start = self._scratch + self.indexer.value(self.scratch_bytes)
        size = dims.round_up(dims.multiply(count, dtype.itemsize), ALIGNMENT)
        self.scratch_bytes = dims.add(self.scratch_bytes, size)
        return start.cast(dtype)

    def width_for(self, cost: int, extent: Size) -> int:
        """The lanes of a loop over `extent` whose body costs so much."""
        is_long = dims.bounds(extent)[1] >= 8 * self.width
        return self.width * (2 if cost in _WORTH_PAIRING and is_long else 1)

    # Loops

    def sweep(self, span: Span, width: int, body: Callable[[Lanes], object]) -> None:
        """Runs `body` on each vector of `span`. The last one is masked if it may be partial."""

        def step(lanes: Lanes, _: list[Val]) -> list[Val]:
            body(lanes)
            return []

        self.fold(span, width, [], step)

    def fold(
        self,
        span: Span,
        width: int,
        carried: Sequence[Val],
        body: Callable[[Lanes, list[Val]], Sequence[Val]],
    ) -> list[Val]:
        """A `sweep` that carries values from each vector to the next."""
        b, indexer = self.builder, self.indexer
        blocks = dims.ceil_divide(span.extent, width)
        first, whole = dims.floor_divide(span.start, width), dims.floor_divide(span.length, width)

        def visit(block: Size, mask: Mask | None, values: list[Val]) -> list[Val]:
            index = indexer.vector_variable(span.extent, block, width)
            offset = dims.subtract(dims.multiply(block, width), span.start)
            return list(body(Lanes(index, offset, width, mask), values))

        def whole_vectors(values: list[Val]) -> list[Val]:
            if whole == 1:
                return visit(first, None, values)
            return b.fold(
                indexer.value(first),
                indexer.value(dims.add(first, whole)),
                values,
                lambda block, values: visit(indexer.variable(blocks, block), None, values),
                runs=True,
            )

        def last_vector(values: list[Val]) -> list[Val]:
            active = b.vector(range(width), DType.int32) < indexer.value(rest).to(DType.int32)
            return visit(
                self.bind(dims.add(first, whole), blocks), Mask(active, True, rest), values
            )

        is_even = not span.ends_anywhere and dims.modulo(span.extent, width) == 0
        rest = 0 if is_even else dims.modulo(span.length, width)
        return self._if_positive(
            rest, last_vector, self._if_positive(whole, whole_vectors, carried)
        )

    def vectors_for(self, cost: int) -> int:
        """How many vectors to take in each step of a loop in which one has `cost`."""
        vectors = MOST_VECTORS
        while vectors > 1 and vectors * cost > _STEP_COST:
            vectors //= 2
        return vectors

    def fold_unrolled(
        self,
        span: Span,
        vectors: int,
        carried: Sequence[Val],
        body: Callable[[Lanes, list[Val]], Sequence[Val]],
    ) -> list[Val]:
        """A `fold` that takes several `vectors` at a time while it can, and then single ones."""
        if vectors == 1:
            return self.fold(span, self.width, carried, body)
        wide = self.width * vectors
        covered = dims.multiply(dims.floor_divide(span.length, wide), wide)
        middle = dims.add(span.start, covered)

        def remaining(lanes: Lanes, values: list[Val]) -> Sequence[Val]:
            return body(lanes._replace(offset=dims.add(lanes.offset, covered)), values)

        carried = self.fold(span._replace(stop=middle), wide, carried, body)
        return self.fold(span._replace(start=middle), self.width, carried, remaining)

    def _if_positive(
        self, count: Size, body: Callable[[list[Val]], list[Val]], carried: Sequence[Val]
    ) -> list[Val]:
        values = list(carried)
        low, high = dims.bounds(count)
        if low > 0 or high <= 0:
            return body(values) if low > 0 else values
        positive = self.indexer.value(count) > 0
        return self.builder.choose(positive, lambda: body(values), lambda: values)


#: A task covers elements whose costs add up to about this: several microseconds of work, against
#: well under one to hand it to a thread.
_TASK_COST = 1 << 17
#: Rather than being more than this many, tasks grow, as long runs of memory are read faster.
_ENOUGH_TASKS = 16
_MOST_GROWTH = 32


class Block(NamedTuple):
    """The rows and columns of the running task. No task has more than `most_columns`."""

    rows: Span
    columns: Span
    most_columns: Size


def points_in_task(count: Size, point_cost: Size) -> Size:
    """How many of `count` points make a task."""
    least = dims.floor_divide(_TASK_COST, dims.maximum(point_cost, 1))
    most = dims.floor_divide(_TASK_COST * _MOST_GROWTH, dims.maximum(point_cost, 1))
    grown = dims.minimum(dims.floor_divide(count, _ENOUGH_TASKS), most)
    return dims.maximum(dims.maximum(least, grown), 1)


def claim_block(
    kernel: Kernel, rows: Size, columns: Size, width: int, point_cost: Size, least_columns: Size = 1
) -> Block:
    """Cuts a grid into tasks, at columns that are multiples of `width`."""
    points = points_in_task(dims.multiply(rows, columns), point_cost)
    block_width = dims.round_up(dims.maximum(points, least_columns), width)
    covered = dims.maximum(dims.minimum(block_width, columns), 1)
    block_height = dims.maximum(dims.floor_divide(points, covered), 1)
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
    block = claim_block(kernel, rows, columns, width, point_cost)
    with kernel.each(block.rows) as row:
        index = index_along(shape, row_axes, row)
        kernel.sweep(
            block.columns,
            width,
            lambda lanes: body(with_axes(index, shape, column_axes, lanes.position), lanes.mask),
        )
