"""The generator of attention, which holds the scores of only one block of keys at a time.

A task owns a block of queries of one head, and computes an online softmax. For each row it keeps
the largest score so far, the sum of the exponentials, and their weighted sum of values, and it
rescales both sums whenever the largest score grows. Keys that are unfilled, or hidden from the
whole block by causality, are never read. Keys that a mask hides from it are not multiplied.

Many queries go through the register tiles, over keys and values that are copied into panels. A few,
as in decoding, read each key and value once, where it lies.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Matrix, Tiling
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.compiler.passes.packing import panel_width
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index

_BLOCK_QUERIES = 144
_BLOCK_KEYS = 128
#: With fewer queries than this, copying into panels would cost more than the tiles save.
_FEW_QUERIES = 4
#: The vectors of a key or a value that few queries take at once.
_MOST_VECTORS = 8
#: The cache lines of a value that are asked for ahead of their use.
_MOST_LINES_AHEAD = 8


def emit_attention(kernel: Kernel, node: Node) -> None:
    _Attention(kernel, node).emit()


class _Attention:
    """The online softmax of one task. `_Products` multiplies for it."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node = kernel, node
        self.dtype = dtype = node.output.dtype
        *batch_shape, query_count, _ = node.output.shape
        *batch, block = kernel.split_into_tasks(
            *batch_shape, dims.ceil_divide(query_count, _BLOCK_QUERIES)
        )
        self.batch = tuple(map(kernel.bind, batch, batch_shape))
        self.queries = kernel.block(query_count, _BLOCK_QUERIES, block)
        self.scoring = Scoring(kernel.elements, node, self.batch)
        self.op, self.key_count = self.scoring.op, self.scoring.key_count
        self.row_width = 2 * kernel.width
        self.products = _Products(kernel, node, self.batch, self.queries)
        #: For each query: its largest score so far, and the sum of its weights.
        self.maxima, self.totals = (_QueryRows(kernel, dtype, self.queries, 1) for _ in range(2))
        #: Zero times the values of the skipped blocks, so that an infinity there still gives NaN.
        self.hidden_sums = kernel.scratch(dtype, self.products.sums.stride)

    def emit(self) -> None:
        kernel, b = self.kernel, self.kernel.builder
        self._clear(self.hidden_sums)
        with kernel.each(self.queries) as query:
            self.maxima[query].store(-math.inf)
            self.totals[query].store(0)
            self._clear(self.products.sums[query])
        visible = self.scoring.visible_keys(self.queries.stop - 1)
        with b.loop(0, visible.ceil_divide(_BLOCK_KEYS)) as number:
            block = kernel.variable(dims.ceil_divide(self.key_count, _BLOCK_KEYS), number)
            keys = self._keys_until(block * _BLOCK_KEYS, visible)
            is_seen = not self.scoring.may_hide_blocks(_BLOCK_KEYS) or self._has_weight(keys)
            b.branch(is_seen, partial(self._attend, keys), partial(self._skip, keys))
        with kernel.each(self.queries) as query:
            self._finish(query)

    def _clear(self, sums: Ptr) -> None:
        zeros = self.kernel.builder.constant(0, self.dtype, self.kernel.width)
        sums.fill(0, self.kernel.value(self.products.sums.stride), zeros)

    def _keys_until(self, start: Size, end: Val) -> Span:
        """The block of keys that begins at `start`, cut off at `end`."""
        indexer = self.kernel.indexer
        count = (end - indexer.value(start)).maximum(0).minimum(_BLOCK_KEYS)
        stop = start + indexer.variable(_BLOCK_KEYS + 1, count)
        return Span(self.key_count, start, stop, self.op.causal or self.op.has_length)

    def _has_weight(self, keys: Span) -> Val:
        """Whether the mask lets a score of the block through, or puts in one that counts."""
        kernel, b = self.kernel, self.kernel.builder

        def try_earlier_query(state: list[Val]) -> list[Val]:
            earlier = state[0] - 1
            query = kernel.variable(self.queries.extent, earlier)
            negligible = self.maxima[query].load() - self.scoring.underflow

            def look(lanes: Lanes, found: Val) -> Val:
                key = lanes.position
                counts = self.scoring.may_count(negligible, query, key, lanes.width, lanes.mask)
                return found | (counts if lanes.mask is None else counts & lanes.mask.lanes)

            nothing = b.constant(False, DType.bool, kernel.width)
            return [earlier, kernel.accumulate(keys, kernel.width, nothing, look).any()]

        def goes_on(state: list[Val]) -> Val:
            query, is_found = state
            return (query > first) & ~is_found

        first, end = kernel.value(self.queries.start), kernel.value(self.queries.stop)
        _, is_found = b.repeat([end, b.constant(False, DType.bool)], goes_on, try_earlier_query)
        return is_found

    def _skip(self, keys: Span) -> None:
        self.products.weigh_values(keys, lambda _: 0, self.hidden_sums)

    def _attend(self, keys: Span) -> None:
        self.products.score(keys)
        # In two loops, no row's exponentials have to wait for its maximum.
        for step in (self._adjust, self._exponentiate):
            with self.kernel.each(self.queries) as query:
                step(query, keys)
        self.products.add_values(keys)

    def _seen(self, query: Size, keys: Span) -> Span:
        if not self.op.causal:
            return keys
        return self._keys_until(keys.start, self.scoring.visible_keys(query))

    def _adjust(self, query: Size, keys: Span) -> None:
        """Applies the steps to a row of scores, and rescales the row's sums to their maximum."""
        kernel, b, width = self.kernel, self.kernel.builder, self.row_width
        scores, sums = self.products.scores[query], self.products.sums[query]

        def adjust(lanes: Lanes, row_max: Val) -> Val:
            score = self.scoring.adjust(lanes.load(scores), query, lanes.position, lanes.mask)
            score = lanes.masked(score, -math.inf)
            lanes.store(scores, score)
            return _larger(score, row_max)

        old_max = self.maxima[query].load()
        row_max = kernel.accumulate(self._seen(query, keys), width, old_max.spread(width), adjust)
        row_max = row_max.fold(_larger)
        self.maxima[query].store(row_max)
        with b.when(old_max > -math.inf), b.when(row_max > old_max):
            decay = exp_nonpositive(old_max - row_max)
            self.totals[query].store(self.totals[query].load() * decay)
            with b.loop(0, kernel.value(self.products.value_columns.extent), width) as i:
                (sums + i).store((sums + i).load(width) * decay)

    def _exponentiate(self, query: Size, keys: Span) -> None:
        """Turns a row of scores into weights."""
        kernel, b, width = self.kernel, self.kernel.builder, self.row_width
        scores, row_max = self.products.scores[query], self.maxima[query].load()
        shift = row_max.eq(-math.inf).select(0, row_max)

        def weigh(offset: Val, total: list[Val]) -> list[Val]:
            weights = exp_nonpositive((scores + offset).load(width) - shift)
            (scores + offset).store(weights)
            return [total[0] + weights]

        weighed = kernel.value(dims.round_up(self._seen(query, keys).length, width))
        zeros = b.constant(0, self.dtype, width)
        (added,) = b.fold(0, weighed, [zeros], weigh, width)
        if self.op.causal:
            scores.fill(weighed, kernel.value(keys.length), zeros)
        self.totals[query].store(self.totals[query].load() + added.fold(operator.add))

    def _finish(self, query: Size) -> None:
        kernel, total = self.kernel, self.totals[query].load()
        is_empty = self.scoring.is_empty(total)

        def write(lanes: Lanes) -> None:
            sums = lanes.load(self.products.sums[query])
            if self.scoring.may_hide_blocks(_BLOCK_KEYS):
                sums += lanes.load(self.hidden_sums)
            index = (*self.batch, query, lanes.position)
            kernel.write_from(self.node, index, is_empty.select(0, sums * (1 / total)), lanes.mask)

        kernel.sweep(self.products.value_columns, kernel.width, write)


def _larger(score: Val, row_max: Val) -> Val:
    """A maximum that passes over NaN, which reaches the result through its exponential anyway."""
    return (score > row_max).select(score, row_max)


class _QueryRows:
    """Scratch memory with one row of `stride` elements for each query of a block."""

    def __init__(self, kernel: Kernel, dtype: DType, queries: Span, stride: Size) -> None:
        self.kernel, self.first, self.stride = kernel, queries.start, stride
        count = int(min(_BLOCK_QUERIES, dims.bounds(queries.extent)[1]))
        self.start = kernel.scratch(dtype, count * stride)

    def __getitem__(self, query: Size) -> Ptr:
        row = query - self.first
        return self.kernel.pointer(self.start, row * self.stride)

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.start, self.kernel.value(self.stride))


class _Products:
    """Fills `scores` for a block of keys, and adds the values that they weigh to `sums`."""

    def __init__(self, kernel: Kernel, node: Node, batch: Index, queries: Span) -> None:
        self.kernel, self.queries = kernel, queries
        self.dtype = dtype = node.output.dtype
        width = panel_width(kernel.target, dtype)
        self.tiling = Tiling(kernel.target, queries.extent, dtype, dtype, width)
        head_size, value_size = node.inputs[1].shape[-2], node.output.shape[-1]
        self.head, self.value_columns = Span.whole(head_size), Span.whole(value_size)
        q, self.keys, self.v = (_matrix(kernel, value, batch) for value in node.inputs[:3])
        self.q = _QueryRows(kernel, dtype, queries, dims.round_up(head_size, kernel.width))
        self.scores = _QueryRows(kernel, dtype, queries, _BLOCK_KEYS)
        padded_size = dims.round_up(value_size, self.tiling.group_width)
        self.sums = _QueryRows(kernel, dtype, queries, padded_size)
        widest = dims.maximum(head_size, self.sums.stride)
        self.panels = kernel.scratch(dtype, _BLOCK_KEYS * widest)
        q.copy_rows(queries, self.head, self.q.start, self.q.stride)

    def score(self, keys: Span) -> None:
        few, many = partial(self._dot_keys, keys), partial(self._tile_keys, keys)
        self.kernel.builder.branch(self._has_few_queries(), few, many)

    def add_values(self, keys: Span) -> None:
        few, many = partial(self._add_value_rows, keys), partial(self._tile_values, keys)
        self.kernel.builder.branch(self._has_few_queries(), few, many)

    def _has_few_queries(self) -> Val | bool:
        return self.kernel.indexer.is_negative(self.queries.extent - _FEW_QUERIES)

    def _multiply(
        self, columns: Span, depth: Span, left: Matrix, panels: Matrix, product: Matrix, adds: bool
    ) -> None:
        b, value = self.kernel.builder, self.kernel.value
        sizes = value(self.queries.length), value(columns.length), value(depth.length)
        accumulate = b.constant(adds, DType.bool)
        self.tiling.multiply(b, BlockProduct(*sizes, left, panels, product, accumulate))

    def _tile_keys(self, keys: Span) -> None:
        head, width = self.head, self.tiling.width
        panels = self.keys.copy_panels(head, keys, self.panels, head.extent, width)
        self._multiply(keys, head, self.q.matrix, panels, self.scores.matrix, adds=False)

    def _tile_values(self, keys: Span) -> None:
        columns, width = self.value_columns, self.tiling.width
        panels = self.v.copy_panels(keys, columns, self.panels, _BLOCK_KEYS, width)
        self._multiply(columns, keys, self.scores.matrix, panels, self.sums.matrix, adds=True)

    def _dot_keys(self, keys: Span) -> None:
        kernel, width = self.kernel, self._widest(self.head.extent)
        zeros = kernel.builder.constant(0, self.dtype, kernel.width)
        with kernel.each(self.queries) as query, kernel.each(keys) as key:

            def add(lanes: Lanes, total: Val) -> Val:
                terms = lanes.load(self.q[query]) * self.keys.at(lanes.position, key, lanes.mask)
                return total + lanes.masked(terms, 0).fold(operator.add, kernel.width)

            total = kernel.accumulate(self.head, width, zeros, add)
            place = kernel.pointer(self.scores[query], key - keys.start)
            place.store(total.fold(operator.add))
            self._fetch_value(Span(keys.extent, key, key + 1))

    def _fetch_value(self, key: Span) -> None:
        """Prefetches a value while its key is read. Two streams keep memory busier than one."""
        columns = self.value_columns
        if isinstance(columns.extent, int) and self.v.is_in_place(key.extent, columns.extent):
            most = _MOST_LINES_AHEAD * CACHE_LINE // self.dtype.itemsize
            self.v.in_place(key, columns).start.prefetch_run(min(columns.extent, most))

    def _add_value_rows(self, keys: Span) -> None:
        with self.kernel.each(self.queries) as query:
            weights = self.scores[query]
            self.weigh_values(keys, lambda key: weights[self.kernel.value(key)], self.sums[query])

    def weigh_values(self, keys: Span, weight: Callable[[Size], Val | float], sums: Ptr) -> None:
        """Adds each value of the block, times the weight of its offset there, to a row of sums."""
        kernel, b = self.kernel, self.kernel.builder

        def add_rows(columns: Lanes) -> None:
            def add(key: Lanes, total: Val) -> Val:
                row = self.v.at(key.position, columns.position, columns.mask)
                return b.fma(weight(key.offset), row, total)

            total = kernel.accumulate(keys, 1, b.constant(0, self.dtype, columns.width), add)
            columns.store(sums, total + columns.load(sums))

        kernel.sweep(self.value_columns, self._widest(self.value_columns.extent), add_rows)

    def _widest(self, extent: Size) -> int:
        """The most lanes that divide `extent`, from one vector to several."""
        vectors = _MOST_VECTORS
        while vectors > 1 and extent % (vectors * self.kernel.width) != 0:
            vectors //= 2
        return vectors * self.kernel.width


def _matrix(kernel: Kernel, value: Value, batch: Index) -> Operand:
    leading = broadcast_index(batch, value.shape[:-2])
    return Operand(kernel, value, value.dtype, lambda row, column: (*leading, row, column))
