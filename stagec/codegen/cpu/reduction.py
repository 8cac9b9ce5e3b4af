"""The loops of one reduction: across the lanes of its own, or down the lanes of its caller."""

from __future__ import annotations

from collections.abc import Callable

from stagec.codegen import conversions, elementwise
from stagec.codegen.cpu.kernel import Kernel, Lanes, Span, count_of, with_axes
from stagec.codegen.indexer import Mask
from stagec.codegen.reads import Reads
from stagec.codegen.values import Val
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.op import Index
from stagec.ir.ops.reductions import FOLDS, Reducer, identity_of

#: A float32 sum of more terms than this would drift, so it is carried in float64.
_MOST_NARROW_STEPS = 32
#: A kernel up to this cost takes several vectors in each step, to hide the accumulator's latency.
CHEAP_KERNEL = 24
UNROLL = 4


class Accumulator:
    """How a reducer folds values of one dtype over a number of steps."""

    def __init__(self, kernel: Kernel, reducer: Reducer, dtype: DType, steps: Size) -> None:
        self.builder, self.reducer, self.result_dtype = kernel.builder, reducer, dtype
        drifts = reducer in ("sum", "prod") and dims.bounds(steps)[1] > _MOST_NARROW_STEPS
        self.dtype = DType.float64 if dtype.is_float and drifts else dtype.widened
        self.identity = identity_of(reducer, dtype)

    def start(self, lanes: int) -> Val:
        return self.builder.constant(self.identity, self.dtype, lanes)

    def add(self, total: Val, x: Val) -> Val:
        """Folds `x` in. If it has more lanes than `total`, its halves meet first."""
        return self.combine(total, self.narrow(x, total.lanes).to(self.dtype))

    def combine(self, total: Val, x: Val) -> Val:
        if x.dtype.is_float and self.reducer in ("max", "min"):
            wins = x > total if self.reducer == "max" else x < total
            return x.ne(x).select(x, wins.select(x, total))
        return elementwise.apply(FOLDS[self.reducer], total, x)

    def narrow(self, x: Val, lanes: int) -> Val:
        while x.lanes > lanes:
            x = self.combine(*x.halves())
        return x

    def finish(self, total: Val) -> Val:
        return conversions.convert(total, self.dtype, self.result_dtype)


def reduce_down(kernel: Kernel, node: Node, index: Index, mask: Mask | None) -> Val:
    """One reduction for each lane of `index`."""
    assert isinstance(node.op, ops.Reduce)
    (x,), axes = node.inputs, node.op.axes
    accumulator = Accumulator(kernel, node.op.reducer, x.dtype, count_of(x.shape, axes))

    def add(at: Index, total: Val) -> Val:
        return accumulator.add(total, kernel.elements.at(x, at, mask))

    start = accumulator.start(kernel.indexer.width(*index))
    return accumulator.finish(_fold_axes(kernel, node, list(axes), index, start, add))


def reduce_across(kernel: Kernel, reads: Reads, node: Node, index: Index) -> Val:
    """One reduction, with vectors along its innermost axes."""
    assert isinstance(node.op, ops.Reduce)
    (x,), axes, width = node.inputs, node.op.axes, kernel.width
    inner = reads.inner_run(axes, reduced_index(reads, node), x.shape)
    length = count_of(x.shape, inner)
    steps = dims.floor_divide(count_of(x.shape, axes), dims.maximum(dims.minimum(length, width), 1))
    accumulator = Accumulator(kernel, node.op.reducer, x.dtype, steps)
    wide = width * UNROLL if reads.cost <= CHEAP_KERNEL else width
    unrolled = 0 if wide == width else dims.multiply(dims.floor_divide(length, wide), wide)

    def add_row(at: Index, total: Val) -> Val:
        def add(lanes: Lanes, carried: list[Val]) -> list[Val]:
            place = with_axes(at, x.shape, inner, lanes.position)
            element = kernel.elements.at(x, place, lanes.mask).spread(lanes.width)
            if lanes.mask is not None:
                element = lanes.mask.lanes.select(element, accumulator.identity)
            return [accumulator.add(carried[0], element)]

        totals = kernel.fold(Span(length, 0, unrolled), wide, [total], add)
        return kernel.fold(Span(length, unrolled, length), width, totals, add)[0]

    outer = [axis for axis in axes if axis not in inner]
    total = _fold_axes(kernel, node, outer, index, accumulator.start(width), add_row)
    return accumulator.finish(accumulator.narrow(total, 1))


def reduced_index(reads: Reads, node: Node) -> Index:
    """The index at which a reduction reads its operand, with a variable for each reduced axis."""
    return reads.domain.operand_indices(node, reads.index_of(node.output))[0]


def _fold_axes(
    kernel: Kernel,
    node: Node,
    axes: list[int],
    index: Index,
    total: Val,
    add: Callable[[Index, Val], Val],
) -> Val:
    if not axes:
        return add(index, total)
    shape = node.inputs[0].shape

    def step(lanes: Lanes, carried: list[Val]) -> list[Val]:
        at = with_axes(index, shape, axes[:1], lanes.position)
        return [_fold_axes(kernel, node, axes[1:], at, carried[0], add)]

    return kernel.fold(Span.whole(shape[axes[0]]), 1, [total], step)[0]
