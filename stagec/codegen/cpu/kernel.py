"""What every generator of a CPU kernel works with: operands, indices, scratch memory and loops."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stagec.codegen import conversions
from stagec.codegen.builder import Builder
from stagec.codegen.elemental import Elements
from stagec.codegen.indexer import Indexer, Mask
from stagec.codegen.pointers import Ptr
from stagec.codegen.values import Val
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Index, View, flatten_index, unflatten_index
from stagec.runtime.program import ALIGNMENT

#: A step of a loop takes several vectors, to hide latencies, while it costs no more than this.
_STEP_COST = 64
MOST_VECTORS = 4

#: At these costs a loop waits on one long chain of instructions, so it takes two vectors at a time.
_WORTH_PAIRING = range(20, 100)


class Span(NamedTuple):
    """The indices from `start` to `stop` along an axis of `extent`.

    When it is swept with vectors, `start` is a multiple of their width. So is `stop`, unless it is
    the end of the axis or the span `ends_anywhere`.
    """

    extent: Size
    start: Size
    stop: Size
    ends_anywhere: bool = False

    @staticmethod
    def whole(extent: Size) -> Span:
        return Span(extent, 0, extent)

    @property
    def length(self) -> Size:
        return dims.subtract(self.stop, self.start)


class Lanes(NamedTuple):
    """One vector of a sweep. `offset` counts from the start of the span to its first lane."""

    position: Size
    offset: Size
    width: int
    mask: Mask | None


class Kernel:
    """One kernel in the making: `void kernel(arguments, task, scratch)`."""

    def __init__(
        self,
        indexer: Indexer,
        graph: Graph,
        memory: Mapping[Value, Ptr],
        task: Val,
        scratch: Ptr,
    ) -> None:
        self.indexer, self.graph, self.memory = indexer, graph, memory
        self.builder: Builder = indexer.builder
        self.elements = Elements(indexer, memory)
        self.root = graph.nodes[-1]
        #: The lanes of a vector register of float32.
        self.width = self.builder.target.lanes(DType.float32)
        self.tasks: Size = 1
        self.scratch_bytes: Size = 0
        self._task, self._scratch = task, scratch

    def skip_final_reshape(self) -> bool:
        """If the result reshapes a computed value, makes the kernel write that value instead."""
        if not isinstance(self.root.op, ops.Reshape) or len(self.graph.nodes) == 1:
            return False
        (source,), result = self.root.inputs, self.memory[self.root.output]
        self.graph = copy.copy(self.graph)
        self.graph.nodes, self.graph.results = self.graph.nodes[:-1], (source,)
        self.root, self.memory = self.graph.nodes[-1], {**self.memory, source: result}
        return True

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

    def pointer(self, base: Ptr, *offsets: Size) -> Ptr:
        for offset in offsets:
            base += self.indexer.value(offset)
        return base

    def bind(self, size: Size, extent: Size) -> Size:
        """`size`, which is below `extent`, as one symbol: that keeps later expressions small."""
        if isinstance(size, int):
            return size
        return self.indexer.variable(extent, self.indexer.value(size))

    def block(self, extent: Size, size: Size, number: Size) -> Span:
        """One of the blocks of `size` that an axis is cut into. The last may be shorter."""
        if dims.bounds(extent)[1] <= dims.bounds(size)[0]:
            return Span.whole(extent)
        if isinstance(extent, int) and isinstance(size, int):
            start = dims.multiply(self.bind(number, dims.ceil_divide(extent, size)), size)
            if extent % size == 0:
                return Span(extent, start, dims.add(start, size))
        else:
            start = dims.multiply(number, size)
        length = self.indexer.value(dims.subtract(extent, start)).minimum(self.indexer.value(size))
        longest = dims.add(size if isinstance(size, int) else extent, 1)
        return Span(extent, start, dims.add(start, self.indexer.variable(longest, length)))

    def width_for(self, cost: int, extent: Size) -> int:
        """The lanes of a loop over `extent` whose body costs so much."""
        is_long = dims.bounds(extent)[1] >= 8 * self.width
        return self.width * (2 if cost in _WORTH_PAIRING and is_long else 1)

    # Loops

    @contextmanager
    def each(self, span: Span) -> Iterator[Size]:
        """A loop over the indices of `span`, one at a time."""
        if span.length == 1:
            yield span.start
            return
        start, stop = self.indexer.value(span.start), self.indexer.value(span.stop)
        with self.builder.loop(start, stop, runs=dims.bounds(span.length)[0] > 0) as counter:
            yield self.indexer.variable(span.extent, counter)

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

    # Results

    def store(self, target: Value, index: Index, value: Val, mask: Mask | None) -> None:
        """Writes the kernel's result, or a buffer."""
        stored = conversions.to_storage(value, target.dtype)
        self.indexer.store(self.memory[target], flatten_index(index, target.shape), stored, mask)

    def write(self, index: Index, mask: Mask | None) -> None:
        """Evaluates the kernel at `index` of its domain, and stores that."""
        root = self.root
        if isinstance(root.op, ops.BufferStore):
            buffer, source, *starts = root.inputs
            value = self.elements.at(source, index, mask)
            place = tuple(map(dims.add, root.op.starts, index, root.op.steps))
            shifts = self.elements.shifts(buffer, root.op.dynamic_axes, starts, index, mask)
            self.store(buffer, tuple(map(dims.add, place, shifts)), value, mask)
        else:
            self.store(root.output, index, self.elements.at(root.output, index, mask), mask)

    def write_from(self, anchor: Node, index: Index, value: Val, mask: Mask | None) -> None:
        """Runs the epilogue on `value`, the element `index` of a contraction."""
        readers, current = self.graph.readers(), anchor.output
        self.elements.given[current] = value
        while readers[current] and not isinstance(readers[current][0].op, ops.BufferStore):
            reader = readers[current][0]
            if isinstance(reader.op, View):
                index = reader.op.result_index(index, current.shape)
            current = reader.output
        self.write(index, mask)


def with_axes(index: Index, shape: Shape, axes: Sequence[int], position: Size) -> Index:
    """`index` with the entries of `axes` set from a row-major `position` among those axes."""
    entries = dict(zip(axes, unflatten_index(position, sizes_of(shape, axes)), strict=True))
    return tuple(entries.get(axis, entry) for axis, entry in enumerate(index))


def sizes_of(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def count_of(shape: Shape, axes: Sequence[int]) -> Size:
    """The elements that `axes` span."""
    return dims.product(sizes_of(shape, axes))
