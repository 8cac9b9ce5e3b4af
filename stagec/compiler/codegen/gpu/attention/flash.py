"""Attention for many queries. A block owns a tile of them, and walks over tiles of the keys.

For each row it keeps the largest score so far, the sum of the exponentials below that, and their
weighted sum of values. The values arrive while the keys are multiplied, and the next keys while the
values are. Keys that are unfilled, or hidden from the whole tile by causality, are never read. Keys
that a mask hides from the whole tile are not multiplied.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.gpu import mma, warp, wgmma
from stagec.compiler.codegen.gpu.attention import softmax
from stagec.compiler.codegen.gpu.attention.operands import Operand, SwizzledTile, Tile
from stagec.compiler.codegen.gpu.attention.warp_mma import (
    MultiplyAdds,
    Products,
    Registers,
    TensorCores,
    WarpGroups,
    choose_blocking,
    flat,
    in_rows,
)
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node


def emit(kernel: GpuKernel, node: Node, gate: Size) -> None:
    """The launch of the runs where `gate` is 1."""
    _Tiled(kernel, node, gate).emit()


class _Tiled:
    def __init__(self, kernel: GpuKernel, node: Node, gate: Size) -> None:
        self.kernel, self.node, self.dtype = kernel, node, node.output.dtype
        self.blocking = blocking = choose_blocking(kernel, node)
        *batch_shape, query_count, value_size = node.output.shape
        tiles = dims.ceil_divide(query_count, blocking.queries)
        counts = (*batch_shape, dims.ceil_divide(value_size, blocking.columns), tiles)
        place = kernel.split_into_blocks(blocking.threads, *counts)
        *batch, part, tile = map(kernel.bind, place, counts)
        kernel.residents = blocking.residents
        kernel.launch_if(gate)
        # Late queries see the most keys, so they start first.
        tile = kernel.bind(dims.subtract(dims.subtract(tiles, 1), tile), tiles)
        self.first_query = dims.multiply(tile, blocking.queries)
        self.first_column = dims.multiply(part, blocking.columns)
        self.scoring = Scoring(kernel.elements, node, tuple(batch))
        self.q, self.k, self.v = Operand.all_of(kernel, node, tuple(batch))
        self._make_tiles()
        cores = WarpGroups if blocking.warp_groups else TensorCores
        kind = cores if blocking.dtype.is_half else MultiplyAdds
        self.products: Products = kind(kernel, blocking)
        self.queries = [self._query(row) for row in self.products.rows]
        self.visible = self.scoring.visible_keys(self._query(blocking.queries - 1))
        self.holds_queries = dims.bounds(self.q.columns)[1] <= blocking.depth
        self.may_skip = self.scoring.may_hide_blocks(blocking.keys)
        self.fetches_ahead = self.holds_queries and not self.may_skip

    def _make_tiles(self) -> None:
        """The tile of the results takes the place of the others at the end."""
        dtype, queries, keys, depth, columns, warp_groups, _ = self.blocking
        kind = SwizzledTile if warp_groups else Tile
        shapes = (queries, depth), (keys, depth), (keys, columns)
        sizes = [kind.bytes_for(dtype, *shape) for shape in shapes]
        most = max(sum(sizes), Tile.bytes_for(self.dtype, queries, columns))
        room = self.kernel.shared(DType.uint8, most)
        self.q_tile, self.k_tile, self.v_tile = (
            kind((room + sum(sizes[:i])).cast(dtype), *shape) for i, shape in enumerate(shapes)
        )
        self.results = Tile(room.cast(self.dtype), queries, columns)

    def _query(self, row: Size) -> Size:
        return self.kernel.nearest(dims.add(self.first_query, row), self.scoring.query_count)[0]

    def _keys(self, first_key: Size) -> list[Size]:
        keys = (dims.add(first_key, key) for key in self.products.keys)
        return [self.kernel.nearest(key, self.scoring.key_count)[0] for key in keys]

    def emit(self) -> None:
        kernel, b, keys = self.kernel, self.kernel.builder, self.blocking.keys
        if self.holds_queries:
            self._fetch_queries(0)
        if self.fetches_ahead:
            self.k.fill(self.k_tile, 0, self.visible)

        def step(number: Val, carried: list[Val]) -> list[Val]:
            tile = kernel.indexer.variable(dims.ceil_divide(self.scoring.key_count, keys), number)
            first_key, state = dims.multiply(tile, keys), in_rows(carried, len(self.queries))
            if not self.may_skip:
                return self._attend(first_key, state)
            matters = self._matters(first_key, [peak for peak, *_ in state])
            return b.choose(matters, lambda: self._attend(first_key, state), lambda: carried)

        # A row's state is its peak, the thread's part of its total weight, and its sums.
        row = [-math.inf, 0, *[0] * len(self.products.columns)]
        start = [b.constant(number, self.dtype) for number in row * len(self.queries)]
        end = b.fold(0, (self.visible + (keys - 1)) // keys, start, step)
        self._finish(in_rows(end, len(self.queries)))

    def _fetch_queries(self, first_term: Size) -> None:
        end = self.kernel.indexer.value(self.scoring.query_count)
        self.q.fill(self.q_tile, self.first_query, end, first_term)

    def _await_tiles(self) -> None:
        mma.commit_copies(self.kernel.builder)
        mma.wait_for_copies(self.kernel.builder)
        if self.blocking.warp_groups:
            wgmma.publish_writes(self.kernel.builder)
        self.kernel.barrier()

    def _matters(self, first_key: Size, peaks: list[Val]) -> Val:
        """Whether a score of the tile has weight, or a value is one that a zero turns into NaN."""
        kernel, b, scoring, tile = self.kernel, self.kernel.builder, self.scoring, self.results
        counts = [
            scoring.may_count(peak - scoring.underflow, query, key)
            for query, peak in zip(self.queries, peaks, strict=True)
            for key in self._keys(first_key)
        ]
        has_weight = reduce(operator.or_, counts)
        across, thread = tile.columns // tile.width, kernel.indexer.value(kernel.thread)
        pieces = self.blocking.keys * across

        def look(counter: Val, found: list[Val]) -> list[Val]:
            piece = kernel.indexer.variable(pieces, counter)
            key = dims.add(first_key, dims.floor_divide(piece, across))
            first = dims.floor_divide(self.first_column, tile.width)
            number = dims.add(first, dims.modulo(piece, across))
            zeros = self.v.vector_before(self.visible, key, number, tile.width) * 0
            return [found[0] | zeros.ne(zeros).any()]

        (matters,) = b.fold(
            thread, has_weight.select(0, pieces), [has_weight], look, kernel.threads
        )
        return kernel.reduce(matters, operator.or_)

    def _attend(self, first_key: Size, state: Registers) -> list[Val]:
        products = self.products
        heads, weights, sums = [], [], []
        rows = zip(self._scores(first_key), state, strict=True)
        for scores, (old_peak, total, *old_sums) in rows:
            peak, decay, own = softmax.weigh(old_peak, scores, products.sharers)
            heads.append([peak, sum(own, total * decay)])
            weights.append(own)
            sums.append([x * decay for x in old_sums])
        products.publish(weights)
        self._await_tiles()
        if self.fetches_ahead:
            self.k.fill(self.k_tile, dims.add(first_key, self.blocking.keys), self.visible)
        sums = products.add_values(self.v_tile, sums)
        return flat([head + row for head, row in zip(heads, sums, strict=True)])

    def _multiply_keys(self, first_key: Size) -> Registers:
        """The products of the queries and a tile of keys. It also asks for their values."""
        kernel, b, depth = self.kernel, self.kernel.builder, self.blocking.depth
        zeros = [[b.constant(0, self.dtype)] * len(self.products.keys)] * len(self.queries)
        if self.holds_queries:
            if not self.fetches_ahead:
                self.k.fill(self.k_tile, first_key, self.visible)
            self._await_tiles()
            self.v.fill(self.v_tile, first_key, self.visible, self.first_column)
            return self.products.score(self.q_tile, self.k_tile, zeros)
        parts = dims.ceil_divide(self.q.columns, depth)

        def add_part(number: Val, carried: list[Val]) -> list[Val]:
            first_term = dims.multiply(kernel.indexer.variable(parts, number), depth)
            self._fetch_queries(first_term)
            self.k.fill(self.k_tile, first_key, self.visible, first_term)
            self._await_tiles()
            added = self.products.score(self.q_tile, self.k_tile, in_rows(carried, len(zeros)))
            kernel.barrier()
            return flat(added)

        kernel.barrier()
        self.v.fill(self.v_tile, first_key, self.visible, self.first_column)
        return in_rows(b.fold(0, kernel.indexer.value(parts), flat(zeros), add_part), len(zeros))

    def _scores(self, first_key: Size) -> Registers:
        """The thread's scores, with -inf for the keys that a query does not see."""
        scoring, keys, count = self.scoring, self._keys(first_key), self.blocking.keys
        scores = [
            [scoring.adjust(product, query, key) for product, key in zip(row, keys, strict=True)]
            for query, row in zip(self.queries, self._multiply_keys(first_key), strict=True)
        ]
        value, own = self.kernel.indexer.value, self.products.keys

        def hide(query: Size, row: list[Val]) -> list[Val]:
            seen = scoring.visible_keys(query) - value(dims.add(first_key, own[0]))
            seen = seen.minimum(count).maximum(0).to(DType.int32)
            offsets = (int(dims.subtract(key, own[0])) for key in own)
            return [(seen > i).select(x, -math.inf) for i, x in zip(offsets, row, strict=True)]

        is_at_edge = scoring.visible_keys(self.first_query) < value(first_key) + count
        seen = self.kernel.builder.choose(
            is_at_edge, lambda: flat(list(map(hide, self.queries, scores))), lambda: flat(scores)
        )
        return in_rows(seen, len(scores))

    def _finish(self, state: Registers) -> None:
        """Passes the results through shared memory, for one epilogue that writes whole vectors."""
        kernel, products, tile = self.kernel, self.products, self.results
        self._await_tiles()
        for row, (_, own_total, *sums) in zip(products.rows, state, strict=True):
            total = warp.reduce(own_total, operator.add, products.sharers)
            for column, x in zip(products.columns, sums, strict=True):
                tile.at(kernel, row, column).store(softmax.normalize(self.scoring, x, total))
        kernel.barrier()
        with tile.each_vector(kernel) as (row, number):
            in_row = dims.add(number, dims.floor_divide(self.first_column, tile.width))
            vectors = dims.ceil_divide(self.v.columns, tile.width)
            with (
                kernel.within(dims.add(self.first_query, row), self.scoring.query_count) as query,
                kernel.within(in_row, vectors) as in_row,
            ):
                result = tile.at(kernel, row, dims.multiply(number, tile.width)).load(tile.width)
                column, mask = kernel.vector(self.v.columns, in_row, tile.width)
                kernel.write_from(self.node, (*self.scoring.batch, query, column), result, mask)
