"""The tasks of attention with many queries, and their online softmax.

A task owns some queries of one head. For each of them it keeps the largest score so far, the sum of
the exponentials, and their weighted sum of values, and it rescales both sums when that score grows.
It takes one block of keys after another, and passes its queries by the block in bands, whose scores
stay in the first cache. Keys that are unfilled, or hidden from a band by causality, are left out.
"""

from __future__ import annotations

import math
import operator
from functools import partial

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.attention.masks import Trimming, larger
from stagec.compiler.codegen.cpu.attention.pairs import PairedProducts
from stagec.compiler.codegen.cpu.attention.products import Products, Rows, band_for, first_keys
from stagec.compiler.codegen.cpu.kernel import THREADS, Kernel, Lanes
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node

#: Each task copies all keys and values, which takes about as long as attending with five queries.
#: So it has ample queries, unless threads would then lack tasks.
_AMPLE_QUERIES, _MOST_QUERIES = 144, 384
#: The tasks for each thread that even out its load, and those without which it may stand idle.
_AMPLE_TASKS, _NEEDED_TASKS = 8, 2
#: The vectors of exponentials in a step. With fewer, the loop waits on one chain of instructions.
_EXPONENTIALS = 2


def _count_parts(node: Node, band: int) -> Size:
    """The number of tasks that share the queries of one head."""
    *batch, queries, _ = node.output.shape
    heads, bands = dims.maximum(dims.product(batch), 1), dims.ceil_divide(queries, band)
    if dims.bounds(bands)[1] <= 1:
        return bands
    ample, needed = (dims.ceil_divide(n * THREADS, heads) for n in (_AMPLE_TASKS, _NEEDED_TASKS))
    cheap = dims.minimum(ample, queries // _AMPLE_QUERIES)
    least = dims.maximum(dims.maximum(cheap, needed), dims.ceil_divide(queries, _MOST_QUERIES))
    # The threads that the last round of tasks would leave idle get some too.
    rounds = dims.ceil_divide(least * heads, THREADS)
    return dims.minimum(rounds * THREADS // heads, bands)


class TiledAttention:
    """The online softmax of one task."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node = kernel, node
        self.dtype = dtype = node.output.dtype
        *batch_shape, query_count, _ = node.output.shape
        kind = PairedProducts if isinstance(node.op, ops.DotAttention) else Products
        tiling = kind.tiling_for(kernel, node)
        self.band = band_for(tiling)
        parts = _count_parts(node, self.band)
        *batch, part = kernel.split_into_tasks(*batch_shape, parts)
        self.batch = tuple(map(kernel.bind, batch, batch_shape))
        # The bands are the same however the queries are shared, and so are the results.
        self.queries = queries = kernel.share(query_count, self.band, parts, part)
        self.scoring = Scoring(kernel.elements, node, self.batch)
        self.products = kind(kernel, node, tiling, self.batch, queries, _MOST_QUERIES)
        self.trimming = Trimming.of(kernel, self.scoring, self.products)
        #: For each query: its largest score before this block of keys, and with it.
        self.old_maxima, self.maxima = (
            Rows.new(kernel, dtype, queries, _MOST_QUERIES, 1) for _ in range(2)
        )
        #: For each query: a vector whose lanes add up to the sum of its weights.
        self.totals = Rows.new(kernel, dtype, queries, _MOST_QUERIES, kernel.width)

    def emit(self) -> None:
        kernel, b, op = self.kernel, self.kernel.builder, self.scoring.op
        zeros = b.constant(0, self.dtype, kernel.width)
        with kernel.each(self.queries) as query:
            self.old_maxima[query].store(-math.inf)
            self.totals[query].store(zeros)
            self.products.sums[query].fill(0, kernel.value(self.products.used_sums), zeros)
        visible, size = self.scoring.visible_keys(self.queries.stop - 1), self.products.block_keys
        # The last band reads whole steps of keys, just as it would in the midst of a task.
        terms = self.products.tiling.terms
        visible = (visible.ceil_divide(terms) * terms).minimum(self.scoring.filled)
        blocks = dims.ceil_divide(self.scoring.key_count, size)
        with b.loop(0, visible.ceil_divide(size)) as number:
            keys = kernel.block(self.scoring.key_count, size, kernel.variable(blocks, number))
            self._attend(self._until(keys, visible) if op.causal or op.has_length else keys)
        with kernel.each(self.queries) as query:
            self._finish(query)

    def _until(self, keys: Span, end: Val) -> Span:
        """Those of `keys` that come before `end`."""
        value = self.kernel.value
        count = (end - value(keys.start)).maximum(0).minimum(value(keys.length))
        return first_keys(self.kernel, keys, count)

    def _seen(self, query: Size, keys: Span) -> Span:
        is_causal = self.scoring.op.causal
        return self._until(keys, self.scoring.visible_keys(query)) if is_causal else keys

    def _attend(self, keys: Span) -> None:
        kernel, products, queries = self.kernel, self.products, self.queries
        products.take(keys)
        limits = self.trimming and self.trimming.limits(queries.start, keys)
        all_bands, end = (dims.ceil_divide(n, self.band) for n in (queries.extent, queries.stop))
        bands = Span(all_bands, queries.start // self.band, end)
        with kernel.each(bands) as number:
            band = kernel.block(queries.extent, self.band, number)
            scored = weighed = self._seen(band.stop - 1, keys)
            if self.trimming and limits:
                count = self.trimming.score(band, scored, limits, self._score)
                scored = first_keys(kernel, keys, count)
                # Zero times a hidden value that is not finite is NaN, so that one still counts.
                count = limits.has_finite_values.select(count, kernel.value(weighed.length))
                weighed = first_keys(kernel, keys, count)
            else:
                self._score(band, scored)
            # In a loop of their own, no row's exponentials have to wait for its maximum.
            with kernel.each(band) as query:
                self._exponentiate(band, query, scored, weighed)
            products.add_values(band, weighed)

    def _score(self, band: Span, keys: Span) -> Val:
        """Finds the scores of a band and their maxima. Gives the least of those."""
        kernel, b = self.kernel, self.kernel.builder
        self.products.score(band, keys)

        def adjust_row(number: Val, least: list[Val]) -> list[Val]:
            row_max = self._adjust(band, kernel.variable(band.extent, number), keys)
            return [(row_max < least[0]).select(row_max, least[0])]

        start, stop = kernel.value(band.start), kernel.value(band.stop)
        return b.fold(start, stop, [b.constant(math.inf, self.dtype)], adjust_row, runs=True)[0]

    def _adjust(self, band: Span, query: Size, keys: Span) -> Val:
        """Applies the steps to a row of scores. Gives the query's largest score so far."""
        kernel, scores = self.kernel, self.products.scores(band)[query]
        width = 2 * kernel.width

        def adjust(lanes: Lanes, row_max: Val) -> Val:
            score = self.scoring.adjust(lanes.load(scores), query, lanes.position, lanes.mask)
            score = lanes.masked(score, -math.inf)
            lanes.store(scores, score)
            # A NaN is passed over, as it reaches the result through its exponential anyway.
            return larger(score, row_max)

        old_max = self.old_maxima[query].load().spread(width)
        row_max = kernel.accumulate(self._seen(query, keys), width, old_max, adjust).fold(larger)
        self.maxima[query].store(row_max)
        return row_max

    def _exponentiate(self, band: Span, query: Size, scored: Span, weighed: Span) -> None:
        """Turns a row of scores into weights. The other keys that are `weighed` get zeros."""
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        scores, row_max = self.products.scores(band)[query], self.maxima[query].load()
        row, as_factors = self.products.weights(band)[query], self.products.as_factors
        shift = row_max.eq(-math.inf).select(0, row_max)
        if dims.bounds(scored.extent)[1] > self.products.block_keys:
            with b.when(kernel.value(scored.start) > 0):
                self._rescale(query, self.old_maxima[query].load() - shift)
            self.old_maxima[query].store(row_max)

        def weigh(lanes: int, offset: Val, total: list[Val]) -> list[Val]:
            weights = exp_nonpositive((scores + offset).load(lanes) - shift)
            (row + offset).store(as_factors(weights))
            return [total[0] + weights.fold(operator.add, width)]

        end = kernel.value(dims.round_up(self._seen(query, scored).length, width))
        zeros, wide = b.constant(0, self.dtype, width), _EXPONENTIALS * width
        added = b.fold(0, end // wide * wide, [zeros], partial(weigh, wide), wide)
        added = b.fold(end // wide * wide, end, added, partial(weigh, width), width)
        self.totals[query].store(self.totals[query].load(width) + added[0])
        if self.scoring.op.causal or self.trimming:
            row.fill(end, kernel.value(weighed.length), as_factors(zeros))

    def _rescale(self, query: Size, exponent: Val) -> None:
        kernel, width, sums = self.kernel, self.kernel.width, self.products.sums[query]
        decay = exp_nonpositive(exponent)
        self.totals[query].store(self.totals[query].load(width) * decay)
        with kernel.builder.loop(0, kernel.value(self.products.value_columns.extent), width) as i:
            (sums + i).store((sums + i).load(width) * decay)

    def _finish(self, query: Size) -> None:
        kernel = self.kernel
        total = self.totals[query].load(kernel.width).fold(operator.add)
        is_empty = self.scoring.is_empty(total)

        def write(lanes: Lanes) -> None:
            mean = lanes.load(self.products.sums[query]) * (1 / total)
            index = (*self.batch, query, lanes.position)
            kernel.write_from(self.node, index, is_empty.select(0, mean), lanes.mask)

        kernel.sweep(self.products.value_columns, kernel.width, write)
