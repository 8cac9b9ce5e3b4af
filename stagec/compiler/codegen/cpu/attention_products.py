"""The two products of attention, for one block of queries: with the keys, and with the values.

Many queries go through the register tiles, over keys and values that are copied into panels. A few,
as in decoding, read each key and value once, where it lies.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Matrix, Tiling
from stagec.compiler.codegen.kernel.axes import Span
from stagec.compiler.schedule.stored import panel_width
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index

BLOCK_QUERIES = 144
BLOCK_KEYS = 128
#: With fewer queries than this, copying into panels would cost more than the tiles save.
_FEW_QUERIES = 4
#: The vectors of a key or a value that few queries take at once.
_MOST_VECTORS = 8
#: The cache lines of a value that are asked for ahead of their use.
_MOST_LINES_AHEAD = 8


class QueryRows:
    """Scratch memory with one row of `stride` elements for each query of a block."""

    def __init__(self, kernel: Kernel, dtype: DType, queries: Span, stride: Size) -> None:
        self.kernel, self.first, self.stride = kernel, queries.start, stride
        count = int(min(BLOCK_QUERIES, dims.bounds(queries.extent)[1]))
        self.start = kernel.scratch(dtype, dims.multiply(count, stride))

    def __getitem__(self, query: Size) -> Ptr:
        row = dims.subtract(query, self.first)
        return self.kernel.pointer(self.start, dims.multiply(row, self.stride))

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.start, self.kernel.indexer.value(self.stride))


class Products:
    """Fills `scores` for a block of keys, and adds the values that they weigh to `sums`."""

    def __init__(self, kernel: Kernel, node: Node, batch: Index, queries: Span) -> None:
        self.kernel, self.queries = kernel, queries
        self.dtype = dtype = node.output.dtype
        target = kernel.target
        self.tiling = Tiling.of(target, dtype, dtype, panel_width(target, node.output))
        head_size, value_size = node.inputs[1].shape[-2], node.output.shape[-1]
        self.head, self.value_columns = Span.whole(head_size), Span.whole(value_size)
        q, self.keys, self.v = (_matrix(kernel, value, batch) for value in node.inputs[:3])
        self.q = QueryRows(kernel, dtype, queries, dims.round_up(head_size, kernel.width))
        self.scores = QueryRows(kernel, dtype, queries, BLOCK_KEYS)
        self.sums = QueryRows(
            kernel, dtype, queries, dims.round_up(value_size, self.tiling.group_width)
        )
        widest = dims.maximum(head_size, self.sums.stride)
        self.panels = kernel.scratch(dtype, dims.multiply(BLOCK_KEYS, widest))
        q.copy_rows(queries, self.head, self.q.start, self.q.stride)

    def score(self, keys: Span) -> None:
        self._by_query_count(self._dot_keys, self._tile_keys, keys)

    def add_values(self, keys: Span) -> None:
        self._by_query_count(self._add_value_rows, self._tile_values, keys)

    def _by_query_count(
        self, for_few: Callable[[Span], None], for_many: Callable[[Span], None], keys: Span
    ) -> None:
        is_few = self.kernel.indexer.is_negative(dims.subtract(self.queries.extent, _FEW_QUERIES))
        if isinstance(is_few, bool):
            (for_few if is_few else for_many)(keys)
            return
        with self.kernel.builder.when(is_few):
            for_few(keys)
        with self.kernel.builder.when(~is_few):
            for_many(keys)

    def _multiply(
        self,
        columns: Span,
        depth: Span,
        left: QueryRows,
        panels: Matrix,
        product: QueryRows,
        adds: bool,
    ) -> None:
        b, value = self.kernel.builder, self.kernel.indexer.value
        sizes = value(self.queries.length), value(columns.length), value(depth.length)
        accumulate = b.constant(adds, DType.bool)
        matrices = left.matrix, panels, product.matrix
        self.tiling.multiply(b, BlockProduct(self.queries.extent, *sizes, *matrices, accumulate))

    def _tile_keys(self, keys: Span) -> None:
        head, width = self.head, self.tiling.width
        panels = self.keys.copy_panels(head, keys, self.panels, head.extent, width)
        self._multiply(keys, head, self.q, panels, self.scores, adds=False)

    def _tile_values(self, keys: Span) -> None:
        columns, width = self.value_columns, self.tiling.width
        panels = self.v.copy_panels(keys, columns, self.panels, BLOCK_KEYS, width)
        self._multiply(columns, keys, self.scores, panels, self.sums, adds=True)

    def _dot_keys(self, keys: Span) -> None:
        kernel, width = self.kernel, self._widest(self.head.extent)
        zeros = kernel.builder.constant(0, self.dtype, kernel.width)
        with kernel.each(self.queries) as query, kernel.each(keys) as key:

            def add(lanes: Lanes, total: list[Val]) -> list[Val]:
                q = kernel.pointer(self.q[query], lanes.offset).load(width)
                terms = q * self.keys.at(lanes.position, key, lanes.mask)
                terms = terms if lanes.mask is None else lanes.mask.lanes.select(terms, 0)
                return [total[0] + terms.fold(operator.add, kernel.width)]

            (total,) = kernel.fold(self.head, width, [zeros], add)
            place = kernel.pointer(self.scores[query], dims.subtract(key, keys.start))
            place.store(total.fold(operator.add))
            self._fetch_value(Span(keys.extent, key, dims.add(key, 1)))

    def _fetch_value(self, key: Span) -> None:
        """Asks for a value while its key is read. Two streams keep memory busier than one."""
        columns = self.value_columns
        if isinstance(columns.extent, int) and self.v.is_in_place(key.extent, columns.extent):
            most = _MOST_LINES_AHEAD * CACHE_LINE // self.dtype.itemsize
            self.v.in_place(key, columns).start.prefetch_run(min(columns.extent, most))

    def _add_value_rows(self, keys: Span) -> None:
        with self.kernel.each(self.queries) as query:
            weights = self.scores[query]
            self.weigh_values(
                keys, lambda key: self.kernel.pointer(weights, key).load(), self.sums[query]
            )

    def weigh_values(self, keys: Span, weight: Callable[[Size], Val | float], sums: Ptr) -> None:
        """Adds each value of the block, times the weight of its offset there, to a row of sums."""
        kernel, b = self.kernel, self.kernel.builder

        def add_rows(columns: Lanes) -> None:
            def add(key: Lanes, total: list[Val]) -> list[Val]:
                row = self.v.at(key.position, columns.position, columns.mask)
                return [b.fma(weight(key.offset), row, total[0])]

            (total,) = kernel.fold(keys, 1, [b.constant(0, self.dtype, columns.width)], add)
            place = kernel.pointer(sums, columns.offset)
            place.store(total + place.load(columns.width))

        kernel.sweep(self.value_columns, self._widest(self.value_columns.extent), add_rows)

    def _widest(self, extent: Size) -> int:
        """The most lanes that divide `extent`, from one vector to several."""
        vectors = _MOST_VECTORS
        while vectors > 1 and dims.modulo(extent, vectors * self.kernel.width) != 0:
            vectors //= 2
        return vectors * self.kernel.width


def _matrix(kernel: Kernel, value: Value, batch: Index) -> Operand:
    leading = broadcast_index(batch, value.shape[:-2])
    return Operand(kernel, value, lambda row, column: (*leading, row, column))
