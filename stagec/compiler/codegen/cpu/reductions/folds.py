"""The loops over the elements that one reduction folds into one result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import Span, count_of, with_axes
from stagec.compiler.codegen.cpu.kernel import MOST_VECTORS, Kernel, Lanes
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS, Accumulator
from stagec.compiler.passes.patterns import behind, operands_of, scalar_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, replace_axis

#: A search through more vectors than this gains by stopping at its first find.
_SEARCHED_VECTORS = 16


class Fold:
    """The elements that a reduction folds into its result at `index`.

    They form a box of `shape`, which is a part of the operand's if the reduction is partial.
    """

    def __init__(self, kernel: Kernel, node: Node, index: Index) -> None:
        assert isinstance(node.op, ops.Reduce)
        self.kernel, self.reducer, self.axes = kernel, node.op.reducer, node.op.axes
        self.node, (self.operand,) = node, node.inputs
        self.shape = self.operand.shape
        self._origin: Index = (0,) * len(index)
        if isinstance(node.op, ops.PartialReduce):
            axis = node.op.axis
            part = kernel.block(self.shape[axis], node.op.block, index[axis])
            self.shape = replace_axis(self.shape, axis, part.length)
            self._origin = replace_axis(self._origin, axis, part.start)

    def accumulator(self, steps: Size) -> Accumulator:
        is_part = isinstance(self.node.op, ops.PartialReduce)  # It may go into a running total.
        return Accumulator(self.kernel.builder, self.reducer, self.operand.dtype, steps, is_part)

    def accumulator_within(self, overall: Accumulator) -> Accumulator:
        """The accumulator for a few steps. A product keeps the wide one, or it might overflow."""
        return overall if self.reducer == "prod" else self.accumulator(1)

    def element(self, index: Index, mask: Mask | None) -> Val:
        """The operand at an index whose reduced entries count from the corner of the box."""
        return self.kernel.elements.at(self.operand, self._from_origin(index), mask)

    def across(
        self, index: Index, inner: list[int], vectors: int, prefetch: Callable[[Index], None] | None
    ) -> tuple[Accumulator, Val]:
        """Totals whose lanes make one result, by several `vectors` at a time along `inner` axes.

        A long sum is cut into chunks, whose totals alone are added in float64.
        """
        kernel, length = self.kernel, count_of(self.shape, inner)
        outer = [axis for axis in self.axes if axis not in inner]
        step = kernel.width * vectors
        steps = count_of(self.shape, outer) * dims.ceil_divide(length, step)
        overall = self.accumulator(steps)
        within = self.accumulator_within(overall)
        in_chunks = within.dtype is not overall.dtype
        # A search stops early, so it cannot be the pass that saves a row for later ones.
        may_stop = all(row.is_complete for row in kernel.elements.saved_rows.values())
        is_long = dims.bounds(length)[1] > _SEARCHED_VECTORS * kernel.width
        test = _searched(self.node) if may_stop and is_long else None

        def add_span(at: Index, span: Span, total: Val) -> Val:
            def add(lanes: Lanes, total: Val) -> Val:
                place = with_axes(at, self.shape, inner, lanes.position)
                element = self.element(place, lanes.mask).spread(lanes.width)
                if prefetch is not None and lanes.mask is None:
                    prefetch(place)
                return within.add(total, lanes.masked(element, within.identity))

            return kernel.accumulate(span, kernel.width, total, add, unroll=vectors)

        def add_row(at: Index, total: Val) -> Val:
            if test is not None:
                return add_span(at, self._first_find(at, test), total)
            if not in_chunks:
                return add_span(at, Span.whole(length), total)
            chunk = step * MOST_NARROW_STEPS

            def add_chunk(number: Lanes, total: Val) -> Val:
                span = kernel.block(length, chunk, number.position)
                return overall.add(total, add_span(at, span, within.start(kernel.width)))

            count = dims.ceil_divide(length, chunk)
            return kernel.accumulate(count, 1, total, add_chunk)

        start = overall.start(1 if in_chunks and not outer else kernel.width)
        return overall, self.along(outer, index, start, add_row)

    def _first_find(self, index: Index, test: Value) -> Span:
        """The step of a search in which `test` first holds, or else the last step."""
        kernel, b, (axis,) = self.kernel, self.kernel.builder, self.axes
        length, width = self.shape[axis], kernel.width * MOST_VECTORS
        steps = dims.ceil_divide(length, width)

        def test_at(vector: Size) -> Val:
            position = kernel.indexer.vector_variable(length, vector, kernel.width)
            place = self._from_origin(replace_axis(index, axis, position))
            return kernel.elements.broadcast_at(test, place)

        def is_miss(number: Val) -> Val:
            # LLVM would pack the bools of one wide vector into bytes before it joined them.
            first = kernel.variable(steps, number) * MOST_VECTORS
            tests = [test_at(first + vector) for vector in range(MOST_VECTORS)]
            found: Val = reduce(operator.or_, tests)
            return ~found.any()

        def goes_on(carried: list[Val]) -> Val:
            has_more = carried[0] < kernel.value(steps - 1)
            return b.choose(has_more, lambda: [is_miss(carried[0])], lambda: [has_more])[0]

        (number,) = b.repeat([b.index(0)], goes_on, lambda carried: [carried[0] + 1])
        return kernel.block(length, width, kernel.variable(dims.maximum(steps, 1), number))

    def _from_origin(self, index: Index) -> Index:
        return tuple(map(dims.add, index, self._origin))

    def along(
        self, axes: Sequence[int], index: Index, total: Val, add: Callable[[Index, Val], Val]
    ) -> Val:
        """Sets `total = add(at, total)` for each place `at` that `index` has along `axes`."""
        if not axes:
            return add(index, total)

        def step(lanes: Lanes, total: Val) -> Val:
            at = replace_axis(index, axes[0], lanes.position)
            return self.along(axes[1:], at, total, add)

        return self.kernel.accumulate(self.shape[axes[0]], 1, total, step)


def reduce_row(kernel: Kernel, row: Index) -> None:
    """Computes the kernel's reductions, which all run along the last axis, for one `row`."""
    index = (*row, 0)
    for node in kernel.graph.nodes:
        if isinstance(node.op, ops.Reduce):
            vectors = kernel.vectors_for(kernel.cost)
            accumulator, totals = Fold(kernel, node, index).across(index, [len(row)], vectors, None)
            kernel.elements.given[node.output] = accumulator.finish(
                totals.fold(accumulator.combine)
            )


def _searched(reduction: Node) -> Value | None:
    """`test`, if `reduction` finds the first position at which that holds, as `argmax` does.

    It is then the minimum of `where(test, positions, highest)` along the axis of the positions.
    """
    assert isinstance(reduction.op, ops.Reduce)
    (x,), axes = reduction.inputs, reduction.op.axes
    operands = operands_of(x, "where")
    if reduction.op.reducer != "min" or len(axes) != 1 or not operands or not x.dtype.is_integer:
        return None
    test, positions, otherwise = operands
    length = x.shape[axes[0]]
    shape = (1,) * (len(x.shape) - len(positions.shape)) + positions.shape
    is_along_axis = shape == replace_axis((1,) * len(shape), axes[0], length)
    is_search = is_along_axis and _counts_up(positions) and scalar_of(otherwise) == x.dtype.highest
    return test if is_search else None


def _counts_up(positions: Value) -> bool:
    """Whether `positions`, which has one axis of several elements, is 0, 1, 2, ..."""
    source = behind(positions, ops.Reshape, ops.Permute)
    is_exact = dims.bounds(source.type.size)[1] <= source.dtype.highest
    if isinstance(source.op, ops.Cast) and is_exact:
        (source,) = source.operands
    return len(source.shape) == 1 and isinstance(source.op, ops.Iota)
