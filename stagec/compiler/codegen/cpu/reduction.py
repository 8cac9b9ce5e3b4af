"""The loops of one reduction: across the lanes of its own, or down the lanes of its caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.kernel.axes import Span, count_of, with_axes
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.compiler.codegen.numerics.accumulator import MOST_NARROW_STEPS, Accumulator
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node
from stagec.ir.indices import Index, replace_axis


class Reduction:
    """The elements that a reduction folds into its result at `index`.

    They form a box of `shape`, which is a part of the operand's if the reduction is partial.
    """

    def __init__(self, kernel: Kernel, node: Node, index: Index) -> None:
        assert isinstance(node.op, ops.Reduce)
        self.kernel, self.reducer, self.axes = kernel, node.op.reducer, node.op.axes
        (self.operand,) = node.inputs
        self.shape = self.operand.shape
        self._origin: Index = (0,) * len(index)
        if isinstance(node.op, ops.PartialReduce):
            axis = node.op.axis
            part = kernel.block(self.shape[axis], node.op.block, index[axis])
            self.shape = replace_axis(self.shape, axis, part.length)
            self._origin = replace_axis(self._origin, axis, part.start)

    def accumulator(self, steps: Size) -> Accumulator:
        return Accumulator(self.kernel.builder, self.reducer, self.operand.dtype, steps)

    def accumulator_within(self, overall: Accumulator) -> Accumulator:
        """The one for a few of the steps of `overall`. A narrow product might overflow."""
        return overall if self.reducer == "prod" else self.accumulator(1)

    def element(self, index: Index, mask: Mask | None) -> Val:
        """The operand at an index whose reduced entries count from the corner of the box."""
        place = tuple(map(dims.add, index, self._origin))
        return self.kernel.elements.at(self.operand, place, mask)

    def down(self, index: Index, mask: Mask | None) -> Val:
        """One result for each lane of `index`."""
        accumulator = self.accumulator(count_of(self.shape, self.axes))

        def add(at: Index, total: Val) -> Val:
            return accumulator.add(total, self.element(at, mask))

        start = accumulator.start(self.kernel.indexer.width(*index))
        return accumulator.finish(self._fold_axes(self.axes, index, start, add))

    def across(
        self,
        index: Index,
        inner: Sequence[int],
        vectors: int,
        prefetch: Callable[[Index], None] | None,
    ) -> Val:
        """One result, with several `vectors` at a time along the `inner` axes.

        A long sum is cut into stretches, whose totals alone are added in float64.
        """
        kernel, length = self.kernel, count_of(self.shape, inner)
        outer = [axis for axis in self.axes if axis not in inner]
        step = kernel.width * vectors
        steps = dims.multiply(count_of(self.shape, outer), dims.ceil_divide(length, step))
        overall = self.accumulator(steps)
        within = self.accumulator_within(overall)
        in_stretches = within.dtype is not overall.dtype

        def add_span(at: Index, span: Span, total: Val) -> Val:
            def add(lanes: Lanes, carried: list[Val]) -> list[Val]:
                place = with_axes(at, self.shape, inner, lanes.position)
                element = self.element(place, lanes.mask).spread(lanes.width)
                if lanes.mask is not None:
                    element = lanes.mask.lanes.select(element, within.identity)
                elif prefetch is not None:
                    prefetch(place)
                return [within.add(carried[0], element)]

            return kernel.fold_unrolled(span, vectors, [total], add)[0]

        def add_row(at: Index, total: Val) -> Val:
            if not in_stretches:
                return add_span(at, Span.whole(length), total)
            stretch = step * MOST_NARROW_STEPS

            def add_stretch(number: Lanes, carried: list[Val]) -> list[Val]:
                span = kernel.block(length, stretch, number.position)
                return [overall.add(carried[0], add_span(at, span, within.start(kernel.width)))]

            count = dims.ceil_divide(length, stretch)
            return kernel.fold(Span.whole(count), 1, [total], add_stretch)[0]

        start = overall.start(1 if in_stretches and not outer else kernel.width)
        totals = self._fold_axes(outer, index, start, add_row)
        return overall.finish(totals.fold(overall.combine))

    def _fold_axes(
        self, axes: Sequence[int], index: Index, total: Val, add: Callable[[Index, Val], Val]
    ) -> Val:
        if not axes:
            return add(index, total)

        def step(lanes: Lanes, carried: list[Val]) -> list[Val]:
            at = replace_axis(index, axes[0], lanes.position)
            return [self._fold_axes(axes[1:], at, carried[0], add)]

        return self.kernel.fold(Span.whole(self.shape[axes[0]]), 1, [total], step)[0]
