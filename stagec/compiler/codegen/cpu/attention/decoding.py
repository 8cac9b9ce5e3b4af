"""Attention with a few queries, whose time goes to reading the keys and values.

The heads that share their keys form a group. Its filled keys are cut into segments, and each of
those has a softmax of its own: a largest score, a sum of weights, and a weighted sum of values.
These are then merged in order. If the groups are too few for the threads, several tasks share the
segments of each, and a second round merges them.

The segments depend only on how many keys are filled. So a row's result is the same in any batch,
for any capacity, and with any number of threads.
"""

from __future__ import annotations

import math
import operator

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import Span, exceeds
from stagec.compiler.codegen.cpu.attention.masks import larger
from stagec.compiler.codegen.cpu.attention.streams import Streams, group_size
from stagec.compiler.codegen.cpu.kernel import THREADS, WANTED_TASKS, Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import broadcast_index

#: With fewer queries than this, copying keys into panels would cost more than the tiles save.
FEW_QUERIES = 4
#: A segment's length is a multiple of this.
_KEY_UNIT = 128
_MOST_SEGMENTS = 16
#: The tasks for each thread that even out its load.
_AMPLE_TASKS = 4


def _count_parts(groups: Size, segments: int) -> Size:
    """The number of tasks that share the segments of one group."""
    if segments == 1 or dims.bounds(groups)[0] >= WANTED_TASKS:
        return 1
    wanted = dims.minimum(_AMPLE_TASKS * THREADS, WANTED_TASKS)
    return dims.minimum(dims.ceil_divide(wanted, dims.maximum(groups, 1)), segments)


class Decoding:
    """One task: a group of heads, and a part of its segments."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node, self.dtype = kernel, node, node.output.dtype
        *batch_shape, self.query_count, self.value_size = node.output.shape
        head_size, self.key_count = node.inputs[1].shape[-2:]
        self.group = group_size(node)
        group_shape = (*batch_shape[:-1], *(heads // self.group for heads in batch_shape[-1:]))
        groups, units = dims.product(group_shape), dims.ceil_divide(self.key_count, _KEY_UNIT)
        self.segments = int(min(max(dims.bounds(units)[1], 1), _MOST_SEGMENTS))
        self.parts = _count_parts(groups, self.segments)
        number, self.part = kernel.split_into_tasks(groups, self.parts)
        self.place = kernel.unflatten(number, group_shape)
        self.first = self._scoring(0)
        self.streams = Streams(kernel, node, self.first.batch, self.first.filled, self.group)

        self.longest = dims.ceil_divide(units, _MOST_SEGMENTS) * _KEY_UNIT
        self.q = self._new_rows(dims.round_up(head_size, kernel.width))
        self.scores = self._new_rows(self.longest + kernel.width)
        #: A segment's row has the sums of values, and after them the largest score and the total.
        self.padded = dims.round_up(self.value_size, kernel.width)
        self.stride = self.padded + kernel.width
        queries = dims.minimum(self.query_count, FEW_QUERIES - 1)
        size = queries * self.segments * self.streams.rows * self.stride
        self.results = self._new_results(size, groups, number)

    def _new_rows(self, stride: Size) -> Matrix:
        start = self.kernel.scratch(self.dtype, self.streams.rows * stride)
        return Matrix(start, self.kernel.value(stride))

    def _new_results(self, size: Size, groups: Size, number: Size) -> Ptr:
        """Memory for the segments of the task's group, which all its tasks have in common."""
        kernel = self.kernel
        if self.parts == 1:
            return kernel.scratch(self.dtype, size)
        # The sizes at which no task runs, or no group is shared, ask for no common memory.
        is_used = exceeds(FEW_QUERIES, self.query_count) * exceeds(WANTED_TASKS, groups)
        own = kernel.scratch(self.dtype, size).cast(DType.uint8)
        common = kernel.pointer(kernel.common(self.dtype, is_used * groups * size), number * size)
        distance = common.to_integer() - own.to_integer()
        return (own + (kernel.value(self.parts) > 1).select(distance, 0)).cast(self.dtype)

    def _scoring(self, member: Size) -> Scoring:
        heads = (number * self.group + member for number in self.place[-1:])
        return Scoring(self.kernel.elements, self.node, (*self.place[:-1], *heads))

    def _scoring_of_row(self, row: Size) -> Scoring:
        """The rows that fill up a tile repeat the group's last head."""
        return self._scoring(self.kernel.bind(dims.minimum(row, self.group - 1), self.group))

    def _segment(self, query: Size, number: Val) -> Matrix:
        """The results of a segment, with a row for each head."""
        stride = self.kernel.value(self.stride)
        rows = (self.kernel.value(query) * self.segments + number) * self.streams.rows
        return Matrix(self.results + rows * stride, stride)

    def emit(self) -> None:
        kernel, b, filled = self.kernel, self.kernel.builder, self.first.filled
        units = filled.ceil_divide(_KEY_UNIT * _MOST_SEGMENTS).maximum(1)
        count = (filled.ceil_divide(_KEY_UNIT) + units - 1) // units
        part, parts = kernel.value(self.part), kernel.value(self.parts)
        rounds = 1 + exceeds(self.parts, 1) * exceeds(FEW_QUERIES, self.query_count)
        current = b.index(0) if rounds == 1 else kernel.repeat_in_rounds(rounds)
        start, stop = count * part // parts, count * (part + 1) // parts
        with b.when(current.eq(0) & (start < stop)):
            self.streams.fetch_first(start * units * _KEY_UNIT)
            with b.loop(start, stop, runs=True) as number, kernel.each(self.query_count) as query:
                self._attend(query, self._seen(query, number, units), self._segment(query, number))
        with (
            b.when(current.eq(kernel.value(rounds - 1)) & part.eq(0)),
            kernel.each(self.query_count) as query,
            kernel.each(self.group) as member,
        ):
            self._merge(query, member, count)

    def _seen(self, query: Size, number: Val, units: Val) -> Span:
        """The keys that a query sees in a segment, each of which has so many `units`."""
        kernel, extent = self.kernel, self.key_count
        start = kernel.variable(dims.ceil_divide(extent, _KEY_UNIT), number * units) * _KEY_UNIT
        left = self.first.visible_keys(query) - kernel.value(start)
        length = kernel.variable(extent + 1, left.maximum(0).minimum(units * _KEY_UNIT))
        return Span(extent, start, start + length, ends_anywhere=True)

    def _attend(self, query: Size, keys: Span, results: Matrix) -> None:
        kernel, b = self.kernel, self.kernel.builder
        with b.when(self._needs_products(query, keys)):
            with kernel.each(self.streams.rows) as row:
                self._copy_query(query, row)
            self.streams.score(self.q, keys, self.scores)
        with kernel.each(self.streams.rows) as row:
            sums, end = results.row(kernel.value(row)), kernel.value(self.padded)
            sums.fill(0, end, b.constant(0, self.dtype, kernel.width))
            sums[end], sums[end + 1] = self._weigh(query, row, keys)
        self.streams.add_values(self.scores, keys, results)

    def _needs_products(self, query: Size, keys: Span) -> Val:
        """False if a final mask replaces every score of the segment."""
        kernel, b = self.kernel, self.kernel.builder
        if not self.first.may_hide_blocks(_KEY_UNIT):
            return b.constant(True, DType.bool)
        anything = b.constant(math.inf, self.dtype)

        def search(member: Val, found: list[Val]) -> list[Val]:
            scoring = self._scoring(kernel.variable(self.group, member))

            def add(lanes: Lanes, found: Val) -> Val:
                counts = scoring.may_count(anything, query, lanes.position, lanes.width, lanes.mask)
                return found | lanes.masked(counts, False).any()

            return [kernel.accumulate(keys, kernel.width, found[0], add)]

        return b.fold(0, self.group, [b.constant(False, DType.bool)], search)[0]

    def _copy_query(self, query: Size, row: Size) -> None:
        kernel, q = self.kernel, self.node.inputs[0]
        leading = broadcast_index(self._scoring_of_row(row).batch, q.shape[:-2])

        def copy(lanes: Lanes) -> None:
            vector = kernel.elements.at(q, (*leading, query, lanes.position), lanes.mask)
            lanes.store(self.q.row(kernel.value(row)), vector)

        kernel.sweep(q.shape[-1], kernel.width, copy)

    def _weigh(self, query: Size, row: Size, keys: Span) -> tuple[Val, Val]:
        """Turns a row of products into weights. Gives the largest score and the sum of weights."""
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        scoring, scores = self._scoring_of_row(row), self.scores.row(kernel.value(row))

        def adjust(lanes: Lanes, peak: Val) -> Val:
            score = scoring.adjust(lanes.load(scores), query, lanes.position, lanes.mask)
            score = lanes.masked(score, -math.inf)
            lanes.store(scores, score)
            # A NaN is passed over, as it reaches the result through its exponential anyway.
            return larger(score, peak)

        def weigh(offset: Val, total: list[Val]) -> list[Val]:
            weights = exp_nonpositive((scores + offset).load(width) - _shift(peak))
            (scores + offset).store(weights)
            return [total[0] + weights]

        nothing, zeros = (b.constant(x, self.dtype, width) for x in (-math.inf, 0))
        peak = kernel.accumulate(keys, width, nothing, adjust).fold(larger)
        (total,) = b.fold(0, kernel.value(keys.length), [zeros], weigh, width)
        return peak, total.fold(operator.add)

    def _merge(self, query: Size, member: Size, count: Val) -> None:
        """Writes a head's result from its `count` segments."""
        kernel, b, end = self.kernel, self.kernel.builder, self.kernel.value(self.padded)
        scoring = self._scoring(member)

        def row(number: Val) -> Ptr:
            return self._segment(query, number).row(kernel.value(member))

        def add_total(number: Val, total: list[Val]) -> list[Val]:
            # The segment's factor takes the place of its largest score.
            row(number)[end] = factor = exp_nonpositive(row(number)[end] - _shift(peak))
            return [b.fma(factor, row(number)[end + 1], total[0])]

        def write(lanes: Lanes) -> None:
            def add(number: Val, sums: list[Val]) -> list[Val]:
                return [b.fma(row(number)[end], lanes.load(row(number)), sums[0])]

            (sums,) = b.fold(0, count, [b.constant(0, self.dtype, lanes.width)], add)
            mean = scoring.is_empty(total).select(0, sums * (1 / total))
            kernel.write_from(self.node, (*scoring.batch, query, lanes.position), mean, lanes.mask)

        nothing = b.constant(-math.inf, self.dtype)
        (peak,) = b.fold(0, count, [nothing], lambda n, peak: [larger(row(n)[end], peak[0])])
        (total,) = b.fold(0, count, [b.constant(0, self.dtype)], add_total)
        kernel.sweep(self.value_size, kernel.width, write)


def _shift(peak: Val) -> Val:
    """What to take from scores before their exponentials, given the largest of them."""
    return peak.eq(-math.inf).select(0, peak)
