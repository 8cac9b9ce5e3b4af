"""The generator of attention, which holds the scores of only one block of keys at a time.

A task owns a block of queries of one head. For each row it keeps the largest score so far, the sum
of the exponentials below that, and their weighted sum of values, and rescales these as the largest
score grows. Keys that are unfilled, or hidden from the whole block by causality, are never read.
Keys that a mask hides from the whole block are not multiplied.
"""

from __future__ import annotations

import math
import operator

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.attention_products import (
    BLOCK_KEYS,
    BLOCK_QUERIES,
    Products,
    QueryRows,
)
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.kernel.axes import Span
from stagec.compiler.codegen.kernel.scores import Scoring
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node


def emit_attention(kernel: Kernel, node: Node) -> None:
    _Attention(kernel, node).emit()


class _Attention:
    def __init__(self, kernel: Kernel, node: Node) -> None:
        assert isinstance(node.op, ops.StreamedAttention)
        self.kernel, self.node, self.op = kernel, node, node.op
        self.dtype = dtype = node.output.dtype
        *batch_shape, query_count, _ = node.output.shape
        *batch, block = kernel.split_into_tasks(
            *batch_shape, dims.ceil_divide(query_count, BLOCK_QUERIES)
        )
        self.batch = tuple(map(kernel.bind, batch, batch_shape))
        self.queries = kernel.block(query_count, BLOCK_QUERIES, block)
        self.key_count = node.inputs[1].shape[-1]
        self.scoring = Scoring(kernel.elements, node, self.batch)
        self.row_width = 2 * kernel.width
        self.products = Products(kernel, node, self.batch, self.queries)
        self.peaks, self.totals = (QueryRows(kernel, dtype, self.queries, 1) for _ in range(2))
        #: Zero times the values of the hidden blocks: NaN where they are not finite, as it must be.
        self.hidden_sums = kernel.scratch(dtype, self.products.sums.stride)

    def emit(self) -> None:
        kernel, b = self.kernel, self.kernel.builder
        self._clear(self.hidden_sums)
        with kernel.each(self.queries) as query:
            self.peaks[query].store(-math.inf)
            self.totals[query].store(0)
            self._clear(self.products.sums[query])
        visible = self.scoring.visible_keys(dims.subtract(self.queries.stop, 1))
        with b.loop(0, (visible + (BLOCK_KEYS - 1)) // BLOCK_KEYS) as number:
            block = kernel.indexer.variable(dims.ceil_divide(self.key_count, BLOCK_KEYS), number)
            keys = self._keys_until(dims.multiply(block, BLOCK_KEYS), visible)
            if self.scoring.may_hide_blocks(BLOCK_KEYS):
                b.branch(
                    self._has_weight(keys), lambda: self._attend(keys), lambda: self._skip(keys)
                )
            else:
                self._attend(keys)
        with kernel.each(self.queries) as query:
            self._finish(query)

    def _clear(self, sums: Ptr) -> None:
        zeros = self.kernel.builder.constant(0, self.dtype, self.kernel.width)
        sums.fill(0, self.kernel.indexer.value(self.products.sums.stride), zeros)

    def _keys_until(self, start: Size, end: Val) -> Span:
        indexer = self.kernel.indexer
        count = (end - indexer.value(start)).maximum(0).minimum(BLOCK_KEYS)
        stop = dims.add(start, indexer.variable(BLOCK_KEYS + 1, count))
        return Span(self.key_count, start, stop, self.op.causal or self.op.has_length)

    def _has_weight(self, keys: Span) -> Val:
        """Whether the mask lets a score of the block through, or puts in one that counts."""
        kernel, b, indexer = self.kernel, self.kernel.builder, self.kernel.indexer

        def try_earlier_query(state: list[Val]) -> list[Val]:
            query = indexer.variable(self.queries.extent, state[0] - 1)
            negligible = self.peaks[query].load() - self.scoring.underflow

            def look(lanes: Lanes, found: list[Val]) -> list[Val]:
                key = lanes.position
                counts = self.scoring.may_count(negligible, query, key, lanes.width, lanes.mask)
                return [found[0] | (counts if lanes.mask is None else counts & lanes.mask.lanes)]

            (found,) = kernel.fold(
                keys, kernel.width, [b.constant(0, DType.bool, kernel.width)], look
            )
            return [state[0] - 1, found.any()]

        first = indexer.value(self.queries.start)
        start = [indexer.value(self.queries.stop), b.constant(0, DType.bool)]
        return b.repeat(start, lambda state: (state[0] > first) & ~state[1], try_earlier_query)[1]

    def _skip(self, keys: Span) -> None:
        self.products.weigh_values(keys, lambda _: 0, self.hidden_sums)

    def _attend(self, keys: Span) -> None:
        self.products.score(keys)
        # In two loops, no row's exponentials have to wait for its peak.
        for step in (self._adjust, self._exponentiate):
            with self.kernel.each(self.queries) as query:
                step(query, keys)
        self.products.add_values(keys)

    def _seen(self, query: Size, keys: Span) -> Span:
        if not self.op.causal:
            return keys
        return self._keys_until(keys.start, self.scoring.visible_keys(query))

    def _adjust(self, query: Size, keys: Span) -> None:
        """Applies the steps to a row of scores, and rescales the row's sums to their new peak."""
        kernel, b, width = self.kernel, self.kernel.builder, self.row_width
        scores, sums = self.products.scores[query], self.products.sums[query]

        def adjust(lanes: Lanes, peak: list[Val]) -> list[Val]:
            place = kernel.pointer(scores, lanes.offset)
            score = self.scoring.adjust(place.load(width), query, lanes.position, lanes.mask)
            score = score if lanes.mask is None else lanes.mask.lanes.select(score, -math.inf)
            place.store(score)
            return [_larger(score, peak[0])]

        old_peak = self.peaks[query].load()
        (peak,) = kernel.fold(self._seen(query, keys), width, [old_peak.spread(width)], adjust)
        peak = peak.fold(_larger)
        self.peaks[query].store(peak)
        with b.when(old_peak > -math.inf), b.when(peak > old_peak):
            decay = exp_nonpositive(old_peak - peak)
            self.totals[query].store(self.totals[query].load() * decay)
            with b.loop(0, kernel.indexer.value(self.products.value_columns.extent), width) as i:
                (sums + i).store((sums + i).load(width) * decay)

    def _exponentiate(self, query: Size, keys: Span) -> None:
        """Turns a row of scores into weights."""
        kernel, b, width = self.kernel, self.kernel.builder, self.row_width
        scores, peak = self.products.scores[query], self.peaks[query].load()
        shift = peak.eq(-math.inf).select(0, peak)

        def weigh(offset: Val, total: list[Val]) -> list[Val]:
            weights = exp_nonpositive((scores + offset).load(width) - shift)
            (scores + offset).store(weights)
            return [total[0] + weights]

        weighed = kernel.indexer.value(dims.round_up(self._seen(query, keys).length, width))
        zeros = b.constant(0, self.dtype, width)
        (added,) = b.fold(0, weighed, [zeros], weigh, width)
        if self.op.causal:
            scores.fill(weighed, kernel.indexer.value(keys.length), zeros)
        self.totals[query].store(self.totals[query].load() + added.fold(operator.add))

    def _finish(self, query: Size) -> None:
        kernel, total = self.kernel, self.totals[query].load()
        is_empty = self.scoring.is_empty(total)

        def write(lanes: Lanes) -> None:
            sums = kernel.pointer(self.products.sums[query], lanes.offset).load(lanes.width)
            if self.scoring.may_hide_blocks(BLOCK_KEYS):
                sums += kernel.pointer(self.hidden_sums, lanes.offset).load(lanes.width)
            index = (*self.batch, query, lanes.position)
            kernel.write_from(self.node, index, is_empty.select(0, sums * (1 / total)), lanes.mask)

        kernel.sweep(self.products.value_columns, kernel.width, write)


def _larger(score: Val, peak: Val) -> Val:
    """A maximum that passes over NaN, which reaches the result through its exponential anyway."""
    return (score > peak).select(score, peak)
