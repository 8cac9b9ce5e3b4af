"""What the kernels of every target have: operands, indices, and the writing of results."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import follow_epilogue
from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.common.indexer import Indexer, Mask
from stagec.compiler.codegen.common.reads import Reads
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.math import conversions
from stagec.compiler.passes.accesses import cost_of, division_depth, written_by
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, flatten_index, unflatten_index


class KernelBase:
    """The function that is being built for a kernel's `graph`, whose operands are in `memory`."""

    def __init__(self, indexer: Indexer, graph: Graph, memory: Mapping[Value, Ptr]) -> None:
        self.indexer, self.graph, self.memory = indexer, graph, memory
        self.builder: Builder = indexer.builder
        self.elements = Elements(indexer, memory)
        self.root = graph.nodes[-1]

    @property
    def written(self) -> Value:
        """The kernel's result, or the value that it stores in a buffer."""
        return written_by(self.root)

    @property
    def cost(self) -> int:
        """About how many instructions its ops take for one element."""
        return sum(map(cost_of, self.graph.nodes))

    def choose_domain(self) -> tuple[Reads, list[Node]]:
        """The reads and the reductions of a kernel that has no op with a generator of its own.

        If a final reshape would cost divisions, the kernel writes the operand of that instead.
        """
        reads, nodes = Reads(self.graph), self.graph.nodes
        reductions = [node for node in nodes if isinstance(node.op, ops.Reduce)]
        ends_in_reshape = isinstance(self.root.op, ops.Reshape) and len(nodes) > 1
        if ends_in_reshape and not reductions and division_depth(*reads.offsets):
            (source,), result = self.root.inputs, self.memory[self.root.output]
            self.graph = copy.copy(self.graph)
            self.graph.nodes, self.graph.results = nodes[:-1], (source,)
            self.root, self.memory = nodes[-2], {**self.memory, source: result}
            reads = Reads(self.graph)
        return reads, reductions

    def value(self, size: Size) -> Val:
        """The code that computes `size`, as an int64."""
        return self.indexer.value(size)

    def variable(self, extent: Size, value: Val) -> Size:
        """The inverse of `value`, for a number that is known to be from 0 to `extent - 1`."""
        return self.indexer.variable(extent, value)

    def pointer(self, base: Ptr, *offsets: Size) -> Ptr:
        """`base`, moved by each of `offsets`."""
        for offset in offsets:
            base += self.value(offset)
        return base

    def bind(self, size: Size, extent: Size) -> Size:
        """`size`, which is below `extent`, as one symbol: that keeps later expressions small."""
        if isinstance(size, int):
            return size
        return self.variable(extent, self.value(size))

    def unflatten(self, position: Size, shape: Shape) -> Index:
        """The index at `position`. Each entry is one symbol, which stays below its extent."""
        return tuple(map(self.bind, unflatten_index(position, shape), shape))

    def block(self, extent: Size, size: Size, number: Size) -> Span:
        """One of the blocks of `size` that an axis is cut into. The last may be shorter."""
        if dims.bounds(extent)[1] <= dims.bounds(size)[0]:
            return Span.whole(extent)
        if isinstance(extent, int) and isinstance(size, int):
            start = self.bind(number, dims.ceil_divide(extent, size)) * size
            if extent % size == 0:
                return Span(extent, start, start + size)
        else:
            start = number * size
        length = self.value(extent - start).minimum(self.value(size))
        longest = (size if isinstance(size, int) else extent) + 1
        return Span(extent, start, start + self.variable(longest, length))

    @contextmanager
    def each(self, span: Span | Size) -> Iterator[Size]:
        """A loop over the indices of `span`, or of a whole axis, one at a time."""
        span = span if isinstance(span, Span) else Span.whole(span)
        if span.length == 1:
            yield span.start
            return
        start, stop = self.value(span.start), self.value(span.stop)
        with self.builder.loop(start, stop, runs=dims.bounds(span.length)[0] > 0) as counter:
            yield self.variable(span.extent, counter)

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
        """Runs the epilogue on `value`, the element `index` of the contraction `anchor`."""
        self.elements.given[anchor.output] = value
        self.write(follow_epilogue(self.graph, anchor.output, index)[1], mask)
