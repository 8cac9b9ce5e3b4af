"""Attention for many queries. A block owns a tile of them, and walks over tiles of the keys.

For each row it keeps the state of an online softmax, and the weighted sum of the values. The values
arrive while the keys are multiplied, and the next keys while the values are. Keys that are
unfilled, or hidden from the whole tile by causality, are never read. Keys that a mask hides from
the whole tile are not multiplied.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.gpu import wgmma
from stagec.compiler.codegen.gpu.attention.operands import Operand, narrow_dtype
from stagec.compiler.codegen.gpu.attention.softmax import normalize, online_softmax
from stagec.compiler.codegen.gpu.attention.warp_mma import (
    THREADS,
    Config,
    Registers,
    SimtMma,
    TensorCoreMma,
    WarpgroupMma,
)
from stagec.compiler.codegen.gpu.builder import warp_reduce
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.mma import chunked, flatten
from stagec.compiler.codegen.gpu.shared_memory import (
    SwizzledTile,
    Tile,
    commit_copies,
    wait_for_copies,
)
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: The longest row of a tile of queries or keys. Longer heads are multiplied in parts.
_MOST_DEPTH_BYTES = 512
#: The most columns of values that a block takes. Further ones go to other blocks.
_MOST_COLUMNS = 128


def emit_flash(kernel: GpuKernel, node: Node, gate: Size) -> None:
    kernel.new_launch(gate)
    _Flash(kernel, node, _choose_config(kernel, node)).emit()


def _choose_config(kernel: GpuKernel, node: Node) -> Config:
    """The largest tiles that fit the registers, with fewer queries if blocks would be scarce."""
    dtype, head_size = _multiplied_dtype(kernel, node), node.inputs[0].shape[-1]
    *batch, queries, value_size = node.output.shape
    depth = _covering(head_size, 16, _MOST_DEPTH_BYTES // dtype.itemsize)
    columns = _covering(value_size, 32 if dtype is DType.float32 else 16, _MOST_COLUMNS)
    keys = 64 if max(depth, columns) <= 64 else 32

    def may_fill_gpu(height: int) -> bool:
        blocks = dims.product(batch) * (queries // height)
        return dims.bounds(blocks)[1] >= 2 * kernel.target.multiprocessors

    if dtype is DType.float64:
        return Config(SimtMma, dtype, 32, 32, depth, min(columns, _MOST_COLUMNS // 2))
    if dtype is DType.float32:
        return Config(SimtMma, dtype, 64 if may_fill_gpu(64) else 32, keys, depth, columns)
    # Tall tiles halve the reads of shared memory, but leave no registers for a mask or for bounds.
    is_plain = all(dims.product(x.shape[-2:]) == 1 or x.dtype.is_integer for x in node.inputs[3:])
    fills_strips = head_size == depth and {depth, columns} <= {wgmma.STRIP, 2 * wgmma.STRIP}
    if kernel.target.is_hopper and is_plain and fills_strips:
        return Config(WarpgroupMma, dtype, wgmma.M, 64, depth, columns)
    if is_plain and depth <= 128 and isinstance(queries, int) and may_fill_gpu(128):
        return Config(TensorCoreMma, dtype, 128, keys, depth, columns)
    return Config(TensorCoreMma, dtype, 64, 64, depth, columns)


def _multiplied_dtype(kernel: GpuKernel, node: Node) -> DType:
    """The operands' 16-bit dtype, if they have one and the result is cast to it.

    The softmax's weights are then rounded to that dtype too.
    """
    dtype, *others = {narrow_dtype(value) for value in node.inputs[:3]}
    readers = [reader.op for reader in kernel.graph.readers()[node.output]]
    return dtype if not others and readers == [ops.Cast(dtype)] else node.output.dtype


def _covering(size: Size, multiple: int, most: int) -> int:
    """A tile's side for an axis of `size`. For a symbolic one it is a middling guess."""
    wanted = min(max(size, 1), most) if isinstance(size, int) else most // 2
    return int(dims.round_up(wanted, multiple))


class _Flash:
    def __init__(self, kernel: GpuKernel, node: Node, config: Config) -> None:
        self.kernel, self.node, self.config, self.dtype = kernel, node, config, node.output.dtype
        *batch_shape, query_count, value_size = node.output.shape
        tiles = dims.ceil_divide(query_count, config.queries)
        column_tiles = dims.ceil_divide(value_size, config.columns)
        index = kernel.grid(THREADS, *batch_shape, column_tiles, tiles)
        batch, (column_tile, tile) = index[:-2], index[-2:]
        # Late queries see the most keys, so they start first.
        self.first_query = kernel.bind(tiles - 1 - tile, tiles) * config.queries
        self.first_column = column_tile * config.columns
        self.scoring = Scoring(kernel.elements, node, batch)
        self.q, self.k, self.v = Operand.all_of(kernel, node, batch)
        self._make_tiles()
        self.warp_mma = config.warp_mma(kernel, config)
        self.queries = [self._query(row) for row in self.warp_mma.rows]
        self.visible = self.scoring.visible_keys(self._query(config.queries - 1))
        self.holds_queries = dims.bounds(self.q.columns)[1] <= config.depth
        self.may_skip = self.scoring.may_hide_blocks(config.keys)
        self.prefetches_keys = self.holds_queries and not self.may_skip

    def _make_tiles(self) -> None:
        """The tile of the results takes the place of the others at the end."""
        warp_mma, dtype, queries, keys, depth, columns = self.config
        kind = SwizzledTile if warp_mma is WarpgroupMma else Tile
        shapes = (queries, depth), (keys, depth), (keys, columns)
        sizes = [kind.bytes_for(dtype, *shape) for shape in shapes]
        most = max(sum(sizes), Tile.bytes_for(self.dtype, queries, columns))
        shared = self.kernel.shared(DType.uint8, most)
        self.q_tile, self.k_tile, self.v_tile = (
            kind(self.kernel, (shared + sum(sizes[:i])).cast(dtype), *shape)
            for i, shape in enumerate(shapes)
        )
        self.results = Tile(self.kernel, shared.cast(self.dtype), queries, columns)

    def _query(self, row: Size) -> Size:
        return self.kernel.clamp(self.first_query + row, self.scoring.query_count)[0]

    def _keys(self, first_key: Size) -> list[Size]:
        count = self.scoring.key_count
        return [self.kernel.clamp(first_key + key, count)[0] for key in self.warp_mma.keys]

    def emit(self) -> None:
        kernel, b, keys = self.kernel, self.kernel.builder, self.config.keys
        if self.holds_queries:
            self._fetch_queries(0)
        if self.prefetches_keys:
            self.k.fill(self.k_tile, 0, self.visible)
        # A row's state is its maximum, the thread's part of its sum, and its accumulators.
        initial = [-math.inf, 0, *[0] * len(self.warp_mma.columns)]

        def step(number: Val, carried: list[Val]) -> list[Val]:
            tile = kernel.variable(dims.ceil_divide(self.scoring.key_count, keys), number)
            first_key, state = tile * keys, chunked(carried, len(initial))
            if not self.may_skip:
                return self._attend(first_key, state)
            matters = self._matters(first_key, [row_max for row_max, *_ in state])
            return b.choose(matters, lambda: self._attend(first_key, state), lambda: carried)

        start = [b.constant(number, self.dtype) for number in initial * len(self.queries)]
        end = b.fold(0, self.visible.ceil_divide(keys), start, step)
        self._epilogue(chunked(end, len(initial)))

    def _attend(self, first_key: Size, state: Registers) -> list[Val]:
        """Takes in one tile of keys and values."""
        statistics, weights, acc = [], [], []
        for scores, (old_max, row_sum, *row) in zip(self._scores(first_key), state, strict=True):
            row_max, rescale, own = online_softmax(old_max, scores, self.warp_mma.threads_per_row)
            statistics.append([row_max, sum(own, row_sum * rescale)])
            weights.append(own)
            acc.append([x * rescale for x in row])
        self.warp_mma.set_weights(weights)
        self._await_tiles()
        if self.prefetches_keys:
            self.k.fill(self.k_tile, first_key + self.config.keys, self.visible)
        acc = self.warp_mma.add_values(self.v_tile, acc)
        return flatten(own + row for own, row in zip(statistics, acc, strict=True))

    def _scores(self, first_key: Size) -> Registers:
        """The thread's scores, with -inf for the keys that a query does not see."""
        scoring, keys, count = self.scoring, self._keys(first_key), self.config.keys
        scores = [
            [scoring.adjust(product, query, key) for product, key in zip(row, keys, strict=True)]
            for query, row in zip(self.queries, self._multiply_keys(first_key), strict=True)
        ]
        value, own = self.kernel.value, self.warp_mma.keys

        def hide(query: Size, row: list[Val]) -> list[Val]:
            seen = scoring.visible_keys(query) - value(first_key + own[0])
            seen = seen.minimum(count).maximum(0).to(DType.int32)
            offsets = (int(key - own[0]) for key in own)
            return [(seen > i).select(x, -math.inf) for i, x in zip(offsets, row, strict=True)]

        is_at_edge = scoring.visible_keys(self.first_query) < value(first_key) + count
        seen = self.kernel.builder.choose(
            is_at_edge, lambda: flatten(map(hide, self.queries, scores)), lambda: flatten(scores)
        )
        return chunked(seen, len(keys))

    def _multiply_keys(self, first_key: Size) -> Registers:
        """The products of the queries and a tile of keys. It also asks for their values."""
        kernel, b, depth = self.kernel, self.kernel.builder, self.config.depth
        keys = len(self.warp_mma.keys)
        zeros = [b.constant(0, self.dtype)] * keys * len(self.queries)
        if self.holds_queries:
            if not self.prefetches_keys:
                self.k.fill(self.k_tile, first_key, self.visible)
            self._await_tiles()
            self.v.fill(self.v_tile, first_key, self.visible, self.first_column)
            return self.warp_mma.score(self.q_tile, self.k_tile, chunked(zeros, keys))
        parts = dims.ceil_divide(self.q.columns, depth)

        def add_part(number: Val, carried: list[Val]) -> list[Val]:
            first_column = kernel.variable(parts, number) * depth
            self._fetch_queries(first_column)
            self.k.fill(self.k_tile, first_key, self.visible, first_column)
            self._await_tiles()
            added = self.warp_mma.score(self.q_tile, self.k_tile, chunked(carried, keys))
            kernel.barrier()
            return flatten(added)

        kernel.barrier()
        self.v.fill(self.v_tile, first_key, self.visible, self.first_column)
        return chunked(b.fold(0, kernel.value(parts), zeros, add_part), keys)

    def _matters(self, first_key: Size, maxima: list[Val]) -> Val:
        """Whether a score of the tile has weight, or a value is not finite, as `0 * inf` is NaN."""
        kernel, b, scoring, tile = self.kernel, self.kernel.builder, self.scoring, self.results
        counts = [
            scoring.may_count(row_max - scoring.underflow, query, key)
            for query, row_max in zip(self.queries, maxima, strict=True)
            for key in self._keys(first_key)
        ]
        has_weight = reduce(operator.or_, counts)
        across = tile.columns // tile.width
        vectors = self.config.keys * across

        def test_values(counter: Val, found: list[Val]) -> list[Val]:
            number = kernel.variable(vectors, counter)
            key = first_key + number // across
            in_row = self.first_column // tile.width + number % across
            zeros = self.v.vector_before(self.visible, key, in_row, tile.width) * 0
            return [found[0] | zeros.ne(zeros).any()]

        start, end = kernel.value(kernel.thread), has_weight.select(0, vectors)
        (matters,) = b.fold(start, end, [has_weight], test_values, kernel.threads)
        return kernel.block_reduce(matters, operator.or_)

    def _fetch_queries(self, first_column: Size) -> None:
        end = self.kernel.value(self.scoring.query_count)
        self.q.fill(self.q_tile, self.first_query, end, first_column)

    def _await_tiles(self) -> None:
        commit_copies(self.kernel.builder)
        wait_for_copies(self.kernel.builder)
        if self.config.warp_mma is WarpgroupMma:
            wgmma.fence_shared_writes(self.kernel.builder)
        self.kernel.barrier()

    def _epilogue(self, state: Registers) -> None:
        """Passes the results through shared memory, for one epilogue that writes whole vectors."""
        kernel, warp_mma, tile = self.kernel, self.warp_mma, self.results
        self._await_tiles()
        for row, (_, own_sum, *acc) in zip(warp_mma.rows, state, strict=True):
            row_sum = warp_reduce(own_sum, operator.add, warp_mma.threads_per_row)
            for column, x in zip(warp_mma.columns, acc, strict=True):
                tile.at(row, column).store(normalize(self.scoring, x, row_sum))
        kernel.barrier()
        vectors = dims.ceil_divide(self.v.columns, tile.width)
        with (
            tile.each_vector() as (row, number),
            kernel.within(self.first_query + row, self.scoring.query_count) as query,
            kernel.within(self.first_column // tile.width + number, vectors) as in_row,
        ):
            result = tile.at(row, number * tile.width).load(tile.width)
            column, mask = kernel.vector(self.v.columns, in_row, tile.width)
            kernel.write_from(self.node, (*self.scoring.batch, query, column), result, mask)
