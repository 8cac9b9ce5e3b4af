"""Short reductions in which each lane has its own result, such as those of a pool.

A vector of results is finished in registers before the next begins. Most windows of a pool lie
wholly inside the image, and those are read without a test for the padding.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.reads import RowAxes, terms_per_result
from stagec.compiler.codegen.common.sizes import count_of, power_of_two, with_axes
from stagec.compiler.codegen.cpu.kernel import Kernel, distribute
from stagec.compiler.codegen.cpu.reductions.folds import Fold
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS
from stagec.compiler.passes.accesses import stride_of
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, replace_axis

#: More terms than this are too many streams of memory, unless they make a window.
_FEW_TERMS = 16
#: A row of this many steps is long enough to take several vectors in each, whatever is left over.
_FEWEST_STEPS = 4
#: The loop along the last reduced axis is written out if all of it costs no more than this.
_UNROLLED_COST = 24


def has_few_terms(reduction: Node) -> bool:
    is_window = isinstance(reduction.inputs[0].op, ops.Windows)
    most = MOST_NARROW_STEPS if is_window else _FEW_TERMS
    return dims.bounds(terms_per_result(reduction))[1] <= most


class FewTerms:
    """One lane of each vector costs `cost`."""

    def __init__(self, kernel: Kernel, axes: RowAxes, cost: Size) -> None:
        self.kernel, self.axes, self.cost = kernel, axes, cost
        self.reads, self.shape = axes.reads, axes.shape

    def emit(self) -> None:
        columns = self.axes.columns
        rows = [axis for axis in self.axes.shared if axis not in columns]
        distribute(self.kernel, self.shape, rows, columns, self._width(), self.cost, self._vector)

    def _width(self) -> int:
        """The lanes of a step. Several vectors hide the wait for each term to be folded in."""
        kernel, reads, columns = self.kernel, self.reads, self.axes.columns
        length, most = count_of(self.shape, columns), kernel.vectors_for(reads.cost)
        lane = self.axes.variables[columns[-1]]
        crosses_margins = any(stride_of(position, lane) != 0 for position in reads.positions)
        if crosses_margins:  # A step that touches the padding is slow in all its vectors.
            return kernel.width
        if isinstance(length, int) and not reads.scattered(lane):
            return kernel.width * power_of_two(length / kernel.width, most)
        is_long = dims.bounds(length)[1] >= _FEWEST_STEPS * most * kernel.width
        return kernel.width * (most if is_long else 1)

    def _vector(self, index: Index, mask: Mask | None) -> None:
        kernel, serial = self.kernel, self.axes.serial
        for node in self.axes.reductions:
            at = self.reads.index_at(node.output, index)
            kernel.elements.given[node.output] = self._reduce(Fold(kernel, node, at), at, mask)
        with kernel.each(count_of(self.shape, serial)) as position:
            kernel.write(with_axes(index, self.shape, serial, position), mask)

    def _reduce(self, fold: Fold, index: Index, mask: Mask | None) -> Val:
        kernel, windows = self.kernel, fold.operand
        anywhere = partial(fold.element, mask=mask)
        if not _is_padded_windows(fold) or not (tests := self._margin_tests(fold, index)):
            return self._fold(fold, index, anywhere)

        def inside(at: Index) -> Val:
            image = windows.operands[0].operands[0]
            return kernel.elements.at(image, _unpadded_index(windows, at), mask)

        return kernel.builder.choose(
            reduce(operator.or_, tests),
            lambda: [self._fold(fold, index, anywhere, may_unroll=False)],
            lambda: [self._fold(fold, index, inside)],
        )[0]

    def _margin_tests(self, fold: Fold, index: Index) -> list[Val]:
        """Scalar tests, one of which holds if the window of some lane reaches the padding."""
        kernel, (padded,) = self.kernel, fold.operand.operands
        assert isinstance(padded.op, ops.Pad)
        terms = count_of(fold.shape, fold.axes)
        first, last = (
            _unpadded_index(fold.operand, with_axes(index, fold.shape, fold.axes, term))
            for term in (0, terms - 1)
        )
        extents = padded.operands[0].shape
        room = [first[axis] for axis, width in enumerate(padded.op.before) if width != 0]
        room += [
            extents[axis] - 1 - last[axis]
            for axis, width in enumerate(padded.op.after)
            if width != 0
        ]
        tests = [test for test in map(kernel.indexer.is_negative, room) if test is not False]
        always = kernel.builder.constant(1, DType.bool)
        return [test.any() if isinstance(test, Val) else always for test in tests]

    def _fold(
        self, fold: Fold, index: Index, element: Callable[[Index], Val], may_unroll: bool = True
    ) -> Val:
        """One result for each lane of `index`."""
        accumulator = fold.accumulator(count_of(fold.shape, fold.axes))
        *outer, last = fold.axes
        length = fold.shape[last]
        cost = self.reads.cost_of_pass(fold.node)

        def add(at: Index, total: Val) -> Val:
            return accumulator.add(total, element(at))

        def add_line(at: Index, total: Val) -> Val:
            if not (may_unroll and isinstance(length, int) and length * cost <= _UNROLLED_COST):
                return fold.along([last], at, total, add)
            for position in range(length):
                total = add(replace_axis(at, last, position), total)
            return total

        start = accumulator.start(self.kernel.indexer.width(*index))
        return accumulator.finish(fold.along(outer, index, start, add_line))


def _is_padded_windows(fold: Fold) -> bool:
    is_whole, windows = not isinstance(fold.node.op, ops.PartialReduce), fold.operand
    is_windows = is_whole and isinstance(windows.op, ops.Windows)
    return is_windows and isinstance(windows.operands[0].op, ops.Pad)


def _unpadded_index(windows: Value, index: Index) -> Index:
    """Where an element of windows over a padded image lies in the image itself."""
    (padded,) = windows.operands
    assert isinstance(windows.op, ops.Windows) and isinstance(padded.op, ops.Pad)
    return tuple(map(dims.subtract, windows.op.source_index(index, padded.shape), padded.op.before))
