"""The two products of attention: queries with keys, and weights with values.

Both go through the register tiles, over keys and values that are copied into panels.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span, estimate
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.compiler.codegen.cpu.transposing import transpose
from stagec.compiler.codegen.math.conversions import from_storage
from stagec.compiler.passes.packing import panel_width
from stagec.compiler.passes.patterns import behind
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index

#: The scores of so many queries are held at a time, or of as many more as fill up the last tile.
_BAND = 24
#: A block has the most keys if they and their values then fill at most half of the second cache.
_FEWEST_KEYS, _MOST_KEYS = 128, 256
_TYPICAL_HEAD_SIZE = 64
#: The cache lines of a key that are asked for ahead of their use.
_MOST_LINES_AHEAD = 8


@dataclass(frozen=True)
class Rows:
    """Scratch memory with a row of `stride` elements for each query, from `first` on."""

    kernel: Kernel
    start: Ptr
    stride: Size
    first: Size

    @staticmethod
    def new(kernel: Kernel, dtype: DType, queries: Span, most: int, stride: Size) -> Rows:
        count = int(min(most, dims.bounds(queries.extent)[1]))
        return Rows(kernel, kernel.scratch(dtype, count * stride), stride, queries.start)

    def __getitem__(self, query: Size) -> Ptr:
        return self.kernel.pointer(self.start, (query - self.first) * self.stride)

    def of(self, band: Span) -> Matrix:
        return Matrix(self[band.start], self.kernel.value(self.stride))


def first_keys(kernel: Kernel, keys: Span, count: Val) -> Span:
    """The first `count` keys of a block."""
    return Span(keys.extent, keys.start, keys.start + kernel.variable(_MOST_KEYS + 1, count), True)


def band_for(tiling: Tiling) -> int:
    """The queries of a band."""
    return int(dims.round_up(_BAND, tiling.height))


class Products:
    """Fills `scores` for a band of queries, and adds the values that those weigh to `sums`."""

    @staticmethod
    def tiling_for(kernel: Kernel, node: Node) -> Tiling:
        queries, dtype = node.output.shape[-2], node.output.dtype
        return Tiling(kernel.target, queries, dtype, dtype, panel_width(kernel.target, dtype))

    def __init__(
        self, kernel: Kernel, node: Node, tiling: Tiling, batch: Index, queries: Span, most: int
    ) -> None:
        """The task has the head at `batch`, and no more than `most` `queries`."""
        self.kernel, self.tiling, self.queries = kernel, tiling, queries
        self.dtype, width = node.output.dtype, tiling.width
        head_size, value_size = node.inputs[1].shape[-2], node.output.shape[-1]
        self.head, self.value_columns = Span.whole(head_size), Span.whole(value_size)
        q, self.keys, self.v = (_matrix(kernel, value, batch) for value in node.inputs[:3])
        key_bytes = estimate(head_size + value_size, _TYPICAL_HEAD_SIZE) * tiling.factors.itemsize
        fits = 2 * _MOST_KEYS * key_bytes <= blocking_for(kernel.target).second_cache
        #: The keys of a block.
        self.block_keys = _MOST_KEYS if fits else _FEWEST_KEYS
        held = int(min(self.block_keys, dims.bounds(node.inputs[1].shape[-1])[1]))
        self._held_keys = int(dims.round_up(held, width))
        #: The elements of a row of `sums` that the tiles add to.
        self.used_sums = dims.round_up(value_size, width)

        # A further cache line in each row keeps the rows of a tile in different sets of the cache.
        def new_rows(dtype: DType, most: int, length: Size, unit: int) -> Rows:
            stride = dims.round_up(length, unit) + CACHE_LINE // dtype.itemsize
            return Rows.new(kernel, dtype, queries, most, stride)

        #: The terms of a query or a key. Zeros fill up the tiles' last step.
        self._depth = dims.round_up(head_size, tiling.terms)
        self.q = new_rows(tiling.factors, most, head_size, kernel.width)
        self._scores = new_rows(self.dtype, band_for(tiling), held, tiling.group_width)
        self.sums = new_rows(self.dtype, most, value_size, tiling.group_width)
        self._key_panels = self._new_panels(self._depth, self._held_keys)
        self._value_panels = self._new_panels(self._held_keys, self.used_sums)
        self._copy_rows(q, queries, self.q.start, self.q.stride)

    def _new_panels(self, depth: Size, columns: Size) -> Matrix:
        start = self.kernel.scratch(self.tiling.factors, depth * columns)
        return Matrix(start, self.kernel.value(depth * self.tiling.width))

    def scores(self, band: Span) -> Rows:
        return replace(self._scores, first=band.start)

    def weights(self, band: Span) -> Rows:
        """Each row of these replaces its scores, from the first key on."""
        factors, scores = self.tiling.factors, self.scores(band)
        stride = scores.stride * (self.dtype.itemsize // factors.itemsize)
        return replace(scores, start=scores.start.cast(factors), stride=stride)

    def as_factors(self, weights: Val) -> Val:
        """What a row of `weights` holds for these exponentials."""
        return weights

    def score(self, band: Span, keys: Span) -> None:
        """Multiplies the queries with some first keys of the block."""
        operands = self.q.of(band), self._key_panels, self.scores(band).of(band)
        self._multiply((band.length, keys.length, self._depth), *operands, adds=False)

    def add_values(self, band: Span, keys: Span) -> None:
        """Multiplies the weights with some first values of the block."""
        operands = self.weights(band).of(band), self._value_panels, self.sums.of(band)
        sizes = band.length, self.value_columns.length, self._in_whole_steps(keys)
        self._multiply(sizes, *operands, adds=True)

    def _in_whole_steps(self, keys: Span) -> Size:
        return dims.round_up(keys.length, self.tiling.terms)

    def squares(self, keys: Span) -> tuple[Val, Val]:
        """The sum of the squares of the queries and the block's keys, and that of its values."""
        width = self.tiling.width
        packed = self._depth * dims.round_up(keys.length, width)
        q = self._sum_squares(self.q.of(self.queries), self.queries.length, self.head.extent)
        in_panel = self._in_whole_steps(keys) * width
        values = self._sum_squares(self._value_panels, self.used_sums // width, in_panel)
        return q + self._sum_squares(self._key_panels, 1, packed), values

    def _sum_squares(self, matrix: Matrix, rows: Size, length: Size) -> Val:
        kernel, b, width = self.kernel, self.kernel.builder, 2 * self.kernel.width

        def add_row(number: Val, total: list[Val]) -> list[Val]:
            def add(lanes: Lanes, total: Val) -> Val:
                x = lanes.masked(from_storage(lanes.load(matrix.row(number))), 0)
                return b.fma(x, x, total)

            return [total[0] + kernel.accumulate(length, width, zeros, add)]

        zeros = b.constant(0, self.dtype, width)
        return b.fold(0, kernel.value(rows), [zeros], add_row)[0].fold(operator.add)

    def take(self, keys: Span) -> None:
        """Begins a block of keys, by copying them and their values into the panels."""
        head, width = self.head, self.tiling.width
        stored = replace(self.keys, value=behind(self.keys.value, ops.Cast))
        if stored.is_row_major(head.extent, keys.extent):
            self._copy_panels(self.keys, head, keys, self._key_panels.start, self._depth)
        else:
            with self.kernel.each(dims.ceil_divide(keys.length, width)) as number:
                self._transpose_panel(keys, number)
        panels = self._value_panels.start
        self._copy_panels(self.v, keys, self.value_columns, panels, self._held_keys)

    def _copy_rows(self, matrix: Operand, rows: Span, scratch: Ptr, stride: Size) -> Matrix:
        """Copies queries or keys, each to a row of the tiles' factors."""
        return matrix.copy_rows(rows, self.head, scratch, stride)

    def _copy_panels(
        self, matrix: Operand, rows: Span, columns: Span, scratch: Ptr, height: Size
    ) -> None:
        matrix.copy_panels(rows, columns, scratch, height, self.tiling.width)

    def _transpose_panel(self, keys: Span, number: Size) -> None:
        """Fills a panel from keys whose elements lie side by side."""
        kernel, value, width = self.kernel, self.kernel.value, self.tiling.width
        by_key = replace(self.keys, index=lambda key, term: self.keys.index(term, key))
        count = value(keys.length - number * width).minimum(width)
        start = kernel.bind(keys.start + number * width, keys.extent)
        own = Span(keys.extent, start, start + kernel.variable(width + 1, count))
        if self.tiling.factors is self.dtype and by_key.is_in_place(keys.extent, self.head.extent):
            rows = by_key.in_place(own, self.head)
            with kernel.builder.loop(width, 2 * width) as later:
                self._fetch(rows.row(later), self.head)
        else:
            stride = dims.round_up(self.head.extent, kernel.width)
            scratch = kernel.scratch(self.tiling.factors, width * stride)
            rows = self._copy_rows(by_key, own, scratch, stride)
        # The terms of one step move together, as a word.
        word, terms = self.tiling.stored, self.tiling.terms
        panel, steps = self._key_panels.row(value(number)).cast(word), value(self._depth // terms)
        with kernel.builder.when(count < width):
            panel.fill(0, steps * width, kernel.builder.constant(0, word, width))
        transpose(rows.start.cast(word), panel, rows.stride // terms, value(width), steps, count)

    def _fetch(self, row: Ptr, columns: Span) -> None:
        if isinstance(columns.extent, int):
            most = _MOST_LINES_AHEAD * CACHE_LINE // self.dtype.itemsize
            row.prefetch_run(min(columns.extent, most))

    def _multiply(
        self, sizes: tuple[Size, ...], left: Matrix, panels: Matrix, product: Matrix, adds: bool
    ) -> None:
        b = self.kernel.builder
        rows, columns, depth = map(self.kernel.value, sizes)
        accumulate = b.constant(adds, DType.bool)
        block = BlockProduct(rows, columns, depth, left, panels, product, accumulate)
        self.tiling.multiply(b, block)


def _matrix(kernel: Kernel, value: Value, batch: Index) -> Operand:
    leading = broadcast_index(batch, value.shape[:-2])
    return Operand(kernel, value, value.dtype, lambda row, column: (*leading, row, column))
