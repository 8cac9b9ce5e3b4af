"""The generator of attention, which holds the scores of only one block of keys at a time.

A task owns a block of queries of one head. For each row it keeps the largest score so far, the sum
of the exponentials below that, and their weighted sum of values, and rescales these as the largest
score grows. Keys that are unfilled, or hidden from the whole block by causality, are never read.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.codegen.cpu.kernel import Kernel, Lanes, Span
from stagec.codegen.cpu.operands import Operand
from stagec.codegen.cpu.reduction import Accumulator
from stagec.codegen.cpu.tiles import Matrix, Tiling
from stagec.codegen.elemental import apply_function
from stagec.codegen.math import exp_nonpositive
from stagec.codegen.pointers import Ptr
from stagec.codegen.values import Val
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import broadcast_index
from stagec.schedule.stored import panel_width

_Step = Callable[[Span], None]

_BLOCK_QUERIES = 72
_BLOCK_KEYS = 128
#: With fewer queries than this, copying keys into panels would cost more than the tiles save.
_FEW_QUERIES = 4
#: For few queries, the vectors of a row of values that are summed at once.
_MOST_VALUE_VECTORS = 8


def emit_attention(kernel: Kernel, node: Node) -> None:
    _Attention(kernel, node).emit()


class _Attention:
    def __init__(self, kernel: Kernel, node: Node) -> None:
        assert isinstance(node.op, ops.StreamedAttention)
        self.kernel, self.node, self.op = kernel, node, node.op
        self.dtype = dtype = node.output.dtype
        target = kernel.builder.target
        self.tiling = Tiling.of(target, dtype, dtype, panel_width(target, node.output))
        *batch_shape, self.query_count, value_size = node.output.shape
        head_size, self.key_count = node.inputs[1].shape[-2:]
        self.head, self.value_columns = Span.whole(head_size), Span.whole(value_size)
        *batch, block = kernel.split_into_tasks(
            *batch_shape, dims.ceil_divide(self.query_count, _BLOCK_QUERIES)
        )
        self.batch = tuple(map(kernel.bind, batch, batch_shape))
        self.queries = kernel.block(self.query_count, _BLOCK_QUERIES, block)
        self.q, self.keys, self.v = map(self._matrix, node.inputs[:3])

        rows = int(min(_BLOCK_QUERIES, dims.bounds(self.query_count)[1]))
        self.q_stride = dims.round_up(head_size, kernel.width)
        self.sum_stride = dims.round_up(value_size, self.tiling.group_width)
        self.q_rows = kernel.scratch(dtype, dims.multiply(rows, self.q_stride))
        self.scores = kernel.scratch(dtype, rows * _BLOCK_KEYS)
        self.sums = kernel.scratch(dtype, dims.multiply(rows, self.sum_stride))
        self.peaks, self.totals = kernel.scratch(dtype, rows), kernel.scratch(dtype, rows)
        self.panels = kernel.scratch(
            dtype, dims.multiply(_BLOCK_KEYS, dims.maximum(head_size, self.sum_stride))
        )

    def _matrix(self, value: Value) -> Operand:
        leading = broadcast_index(self.batch, value.shape[:-2])
        return Operand(self.kernel, value, lambda row, column: (*leading, row, column))

    def _row(self, base: Ptr, stride: Size, query: Size) -> Ptr:
        return self.kernel.pointer(
            base, dims.multiply(dims.subtract(query, self.queries.start), stride)
        )

    def emit(self) -> None:
        kernel, indexer = self.kernel, self.kernel.indexer
        self.filled = indexer.value(self.key_count)
        if self.op.has_length:
            self.filled = kernel.elements.broadcast_at(self.node.inputs[3], self.batch).to(
                DType.int64
            )
        self.q.copy_rows(self.queries, self.head, self.q_rows, self.q_stride)
        with kernel.each(self.queries) as query:
            self._row(self.peaks, 1, query).store(-math.inf)
            self._row(self.totals, 1, query).store(0)
            with kernel.builder.loop(0, indexer.value(self.sum_stride), kernel.width) as i:
                zeros = kernel.builder.constant(0, self.dtype, kernel.width)
                (self._row(self.sums, self.sum_stride, query) + i).store(zeros)
        visible = self._visible_keys(dims.subtract(self.queries.stop, 1))
        with kernel.builder.loop(0, (visible + (_BLOCK_KEYS - 1)) // _BLOCK_KEYS) as number:
            block = indexer.variable(dims.ceil_divide(self.key_count, _BLOCK_KEYS), number)
            self._attend(self._keys_until(dims.multiply(block, _BLOCK_KEYS), visible))
        with kernel.each(self.queries) as query:
            self._finish(query)

    def _visible_keys(self, query: Size) -> Val:
        """How many keys `query` sees. The last query sees all that are filled."""
        if not self.op.causal:
            return self.filled
        later_queries = dims.subtract(dims.subtract(self.query_count, query), 1)
        return (self.filled - self.kernel.indexer.value(later_queries)).maximum(0)

    def _keys_until(self, start: Size, end: Val) -> Span:
        indexer = self.kernel.indexer
        count = (end - indexer.value(start)).maximum(0).minimum(_BLOCK_KEYS)
        stop = dims.add(start, indexer.variable(_BLOCK_KEYS + 1, count))
        return Span(self.key_count, start, stop, self.op.causal or self.op.has_length)

    def _attend(self, keys: Span) -> None:
        """Takes in one block of keys."""
        self._by_query_count(self._dot_scores, self._tile_scores, keys)
        with self.kernel.each(self.queries) as query:
            self._exponentiate(query, keys)
        self._by_query_count(self._add_value_rows, self._tile_values, keys)

    def _by_query_count(self, for_few: _Step, for_many: _Step, keys: Span) -> None:
        is_few = self.kernel.indexer.is_negative(dims.subtract(self.query_count, _FEW_QUERIES))
        if isinstance(is_few, bool):
            (for_few if is_few else for_many)(keys)
            return
        with self.kernel.builder.when(is_few):
            for_few(keys)
        with self.kernel.builder.when(~is_few):
            for_many(keys)

    def _multiply(self, columns: Span, depth: Span, *matrices: Matrix, accumulate: bool) -> None:
        b, value = self.kernel.builder, self.kernel.indexer.value
        sizes = value(self.queries.length), value(columns.length), value(depth.length)
        left, panels, product = matrices
        adds = b.constant(accumulate, DType.bool)
        self.tiling.multiply(b, self.query_count, sizes, left, panels, product, adds)

    def _tile_scores(self, keys: Span) -> None:
        value = self.kernel.indexer.value
        panels = self.keys.copy_panels(
            self.head, keys, self.panels, self.head.extent, self.tiling.width
        )
        q, scores = (
            Matrix(self.q_rows, value(self.q_stride)),
            Matrix(self.scores, value(_BLOCK_KEYS)),
        )
        self._multiply(keys, self.head, q, panels, scores, accumulate=False)

    def _tile_values(self, keys: Span) -> None:
        value, columns = self.kernel.indexer.value, self.value_columns
        panels = self.v.copy_panels(keys, columns, self.panels, _BLOCK_KEYS, self.tiling.width)
        weights, sums = (
            Matrix(self.scores, value(_BLOCK_KEYS)),
            Matrix(self.sums, value(self.sum_stride)),
        )
        self._multiply(columns, keys, weights, panels, sums, accumulate=True)

    def _dot_scores(self, keys: Span) -> None:
        kernel = self.kernel
        adder = Accumulator(kernel, "sum", self.dtype, 1)
        width = self._widest(self.head.extent, _MOST_VALUE_VECTORS)
        with kernel.each(self.queries) as query, kernel.each(keys) as key:
            q = self._row(self.q_rows, self.q_stride, query)

            def add(lanes: Lanes, total: list[Val]) -> list[Val]:
                terms = kernel.pointer(q, lanes.offset).load(width) * self.keys.at(
                    lanes.position, key, lanes.mask
                )
                terms = terms if lanes.mask is None else lanes.mask.lanes.select(terms, 0)
                return [adder.add(total[0], terms)]

            (total,) = kernel.fold(self.head, width, [adder.start(kernel.width)], add)
            scores = self._row(self.scores, _BLOCK_KEYS, query)
            kernel.pointer(scores, dims.subtract(key, keys.start)).store(adder.narrow(total, 1))

    def _add_value_rows(self, keys: Span) -> None:
        kernel = self.kernel
        with kernel.each(self.queries) as query:
            weights = self._row(self.scores, _BLOCK_KEYS, query)

            def add_rows(columns: Lanes) -> None:
                def add(key: Lanes, total: list[Val]) -> list[Val]:
                    row = self.v.at(key.position, columns.position, columns.mask)
                    return [
                        kernel.builder.fma(
                            kernel.pointer(weights, key.offset).load(), row, total[0]
                        )
                    ]

                place = kernel.pointer(self._row(self.sums, self.sum_stride, query), columns.offset)
                zeros = kernel.builder.constant(0, self.dtype, columns.width)
                place.store(kernel.fold(keys, 1, [zeros], add)[0] + place.load(columns.width))

            width = self._widest(self.value_columns.extent, _MOST_VALUE_VECTORS)
            kernel.sweep(self.value_columns, width, add_rows)

    def _widest(self, extent: Size, vectors: int) -> int:
        """The most lanes, up to so many vectors, that divide `extent`; at least one vector."""
        while vectors > 1 and dims.modulo(extent, vectors * self.kernel.width) != 0:
            vectors //= 2
        return vectors * self.kernel.width

    def _exponentiate(self, query: Size, keys: Span) -> None:
        """Turns one row of scores into weights, and rescales what the row has gathered so far."""
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        scores = self._row(self.scores, _BLOCK_KEYS, query)
        seen = self._keys_until(keys.start, self._visible_keys(query)) if self.op.causal else keys

        def adjust(lanes: Lanes, peak: list[Val]) -> list[Val]:
            place = kernel.pointer(scores, lanes.offset)
            score = self._apply_steps(place.load(width), query, lanes)
            score = score if lanes.mask is None else lanes.mask.lanes.select(score, -math.inf)
            place.store(score)
            return [_larger(score, peak[0])]

        def weigh(offset: Val, total: list[Val]) -> list[Val]:
            weights = exp_nonpositive((scores + offset).load(width) - shift)
            (scores + offset).store(weights)
            return [total[0] + weights]

        old_peak = self._row(self.peaks, 1, query).load()
        (peak,) = kernel.fold(seen, width, [old_peak.spread(width)], adjust)
        while peak.lanes > 1:
            peak = _larger(*peak.halves())
        shift = peak.eq(-math.inf).select(0, peak)
        weighed = kernel.indexer.value(dims.round_up(seen.length, width))
        adder = Accumulator(kernel, "sum", self.dtype, 1)
        (added,) = b.fold(0, weighed, [adder.start(width)], weigh, width)
        if self.op.causal:
            with b.loop(weighed, kernel.indexer.value(keys.length), width) as offset:
                (scores + offset).store(adder.start(width))

        decay, total = exp_nonpositive(old_peak - shift), self._row(self.totals, 1, query)
        self._row(self.peaks, 1, query).store(peak)
        total.store(b.fma(total.load(), decay, adder.narrow(added, 1)))
        sums = self._row(self.sums, self.sum_stride, query)
        with b.loop(0, kernel.indexer.value(self.value_columns.extent), width) as offset:
            (sums + offset).store((sums + offset).load(width) * decay)

    def _apply_steps(self, score: Val, query: Size, keys: Lanes) -> Val:
        index = (*self.batch, query, keys.position)
        extras = iter(self.node.inputs[3 + self.op.has_length :])
        for step in map(ops.ScoreStep, self.op.steps):
            others = [next(extras) for _ in range(step.op.facts.arity - 1)]
            operands = [
                self.kernel.elements.broadcast_at(value, index, keys.mask) for value in others
            ]
            operands.insert(step.position, score)
            score = apply_function(step.op.function, operands, self.dtype)
        return score

    def _finish(self, query: Size) -> None:
        kernel = self.kernel
        total, sums = (
            self._row(self.totals, 1, query).load(),
            self._row(self.sums, self.sum_stride, query),
        )
        has_no_keys = self.filled.eq(0)
        is_empty = total.eq(0) if self.op.empty_rows_are_zero else has_no_keys

        def write(lanes: Lanes) -> None:
            mean = kernel.pointer(sums, lanes.offset).load(lanes.width) * (1 / total)
            index = (*self.batch, query, lanes.position)
            kernel.write_from(self.node, index, is_empty.select(0, mean), lanes.mask)

        kernel.sweep(self.value_columns, kernel.width, write)


def _larger(score: Val, peak: Val) -> Val:
    """A maximum that passes over NaN, which reaches the result through its exponential anyway."""
    return (score > peak).select(score, peak)
