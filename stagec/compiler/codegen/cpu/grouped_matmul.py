"""The generator of `GroupedMatMul`, whose layouts `ir.ops.rounding` describes.

A tile sums one group as integers in registers. It then scales those sums, and adds them to its part
of the product, which stays in the first cache.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import amx, amx_groups, dots, row_pairs
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, consecutive
from stagec.compiler.codegen.cpu.streamed_matmul import StreamedMatMul
from stagec.compiler.codegen.cpu.tiles import ROW_AHEAD, BlockProduct, Tile, Tiling
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops.rounding import GROUP_TAIL, UNSIGNED_SHIFT
from stagec.ir.types import ShapedType
from stagec.runtime.target import CpuTarget

#: The terms of a block of the depth.
_BLOCK_TERMS = 768


def emit_grouped_matmul(kernel: Kernel, node: Node) -> None:
    _GroupedMatMul(kernel, node).emit()


class _GroupedMatMul(StreamedMatMul):
    """Its depth counts the words of the left operand."""

    def _choose_tiling(self) -> Tiling:
        op, target, panels = self.node.op, self.kernel.target, self.right.type
        assert isinstance(op, ops.GroupedMatMul)
        if op.instruction == "smmla":
            return _PairTiling(target, self.rows, op, panels)
        fewest = amx_groups.fewest_rows(op.rounding.group_words - GROUP_TAIL)
        has_amx = op.instruction == "vpdpbusd" and amx.serves(target, DType.int8)
        if has_amx and fewest is not None and dims.bounds(self.rows)[1] >= fewest:
            return _AmxTiling(self.kernel, self.rows, op, panels, fewest)
        return _GroupedTiling(target, self.rows, op, panels)

    def _most_depth(self) -> int:
        assert isinstance(self.node.op, ops.GroupedMatMul)
        rounding = self.node.op.rounding
        return max(_BLOCK_TERMS // rounding.group_size, 1) * rounding.group_words


class _GroupedTiling(Tiling):
    """Products of `rows` rows of words with `panels`."""

    def __init__(
        self, target: CpuTarget, rows: Size, op: ops.GroupedMatMul, panels: ShapedType
    ) -> None:
        self.group_rows, width = op.panel_shape(panels)
        super().__init__(target, rows, DType.float32, panels.dtype, width)
        self.factors, self.instruction = DType.int32, op.instruction
        self.lanes, self.row_length = target.lanes(DType.int32), int(panels.shape[-1])
        self.group_words = op.rounding.group_words
        self.steps = self.group_words - GROUP_TAIL
        self._by_lane = blocking_for(target).multiplies_by_lane

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        return column // self.width, row // self.group_words * self.group_rows

    def _name_for(self, left: Rows) -> str:
        return f"{self.instruction}_{self.steps}_steps_{self.stored}x{self.width}"

    def _tile(self, height: int, b: Builder, tile: Tile, product: Matrix, accumulate: Val) -> None:
        depth, later_panels, left, right, _ = tile
        assert isinstance(left, Matrix)
        count = self._panels_for(height)
        with b.when(~accumulate):
            for row in range(height):
                for column in range(0, count * self.width, self.lanes):
                    place = product.row(b.index(row)) + column
                    place.store(b.constant(0, self.dtype, self.lanes))
        # Past the last panel, a tile reads that one again and fills columns that nobody reads.
        starts = [right.start, *(right.row(later_panels.minimum(i)) for i in range(1, count))]
        with b.loop(0, depth // self.group_words, runs=True) as group:
            first_row = left.start + group * self.group_words
            rows = [b.opaque(first_row + left.stride * row) for row in range(height)]
            panels = [start + group * (self.group_rows * self.row_length) for start in starts]
            self._add_group(b, rows, panels, right.stride * count, product)

    def _weights(self, place: Ptr) -> list[Val]:
        """The vectors that the instruction takes for one row of a panel."""
        b, size = place.builder, self.row_length * self.lanes // self.width
        loaded = [(place + i).load(size) for i in range(0, self.row_length, size)]
        if self.instruction == "pmaddwd":
            loaded = [weights.to(DType.int16) for weights in loaded]
        return [b.reinterpret(weights, DType.int32) for weights in loaded]

    def _add_group(
        self, b: Builder, rows: list[Ptr], panels: list[Ptr], ahead: Val, product: Matrix
    ) -> None:
        """Adds one group to the product. The next tile's panels are `ahead` of these."""
        for i, vectors in enumerate(self._sum_group(rows, panels, ahead)):
            scale = self._scale(rows[i])
            for vector, sums in enumerate(vectors):
                place = product.row(b.index(i)) + vector * self.lanes
                place.store(b.fma(sums.to(DType.float32), scale, place.load(self.lanes)))

    def _scale(self, row: Ptr) -> Val:
        return row.cast(DType.float32)[self.steps]

    def _fetch(self, places: list[Ptr], height: int, ahead: Val) -> None:
        for place in places:
            if height == 1:
                (place + ROW_AHEAD).prefetch()
            else:
                (place + ahead).prefetch(2)

    def _start(self, row: Ptr) -> Val:
        """Where a sum begins, so that the shift of unsigned weights cancels."""
        if self.stored.is_signed:
            return row.builder.constant(0, DType.int32, self.lanes)
        return (row[self.steps + 1] * -UNSIGNED_SHIFT).spread(self.lanes)

    def _multiply_add(self, factor: Val, row: Val, sums: Val) -> Val:
        return dots.add_products(self.instruction, row, factor.spread(self.lanes), sums)

    def _sum_group(self, rows: list[Ptr], panels: list[Ptr], ahead: Val) -> list[list[Val]]:
        """The vectors of each row's sums."""
        # A turn takes a cache line, or a vector of factors. But LLVM would regroup the plain
        # additions of `pmaddwd`, and spill.
        in_line = CACHE_LINE // (self.row_length * self.stored.itemsize)
        is_paired = self.instruction == "vpdpbusd" or (len(rows) < self.height and in_line > 1)
        unroll = self._unroll if self._by_lane else 2 if is_paired else 1

        def turn(k: Val, sums: list[Val]) -> list[Val]:
            places = [panel + k * self.row_length for panel in panels]
            for shift in range(unroll):
                if shift % 2 == 0:
                    self._fetch([x + shift * self.row_length for x in places], len(rows), ahead)
                columns = [y for x in places for y in self._weights(x + shift * self.row_length)]
                factors, totals = consecutive(rows, k, shift), iter(sums)
                sums = [self._multiply_add(x, y, next(totals)) for x in factors for y in columns]
            return sums

        count = len(panels) * self.width // self.lanes
        starts = [self._start(row) for row in rows for _ in range(count)]
        sums = ahead.builder.fold(0, self.steps, starts, turn, unroll, runs=True)
        return [sums[first : first + count] for first in range(0, len(sums), count)]


class _PairTiling(_GroupedTiling):
    """The tiles for `smmla`, whose step is two words of a row."""

    def _sum_group(self, rows: list[Ptr], panels: list[Ptr], ahead: Val) -> list[list[Val]]:
        size = self.lanes * DType.int32.itemsize

        def columns(step: Val) -> list[Val]:
            places = [panel + step * self.row_length for panel in panels]
            self._fetch(places, len(rows), ahead)
            return [(x + i).load(size) for x in places for i in range(0, self.row_length, size)]

        return row_pairs.sum_group(rows, self.group_rows, columns, len(panels) * self.width)


class _AmxTiling(_GroupedTiling):
    """With `fewest` rows or more, AMX sums the groups. The result has the same bits."""

    has_matrix_unit = True

    def __init__(
        self, kernel: Kernel, rows: Size, op: ops.GroupedMatMul, panels: ShapedType, fewest: int
    ) -> None:
        super().__init__(kernel.target, rows, op, panels)
        self.height, self._has_few_rows = amx.BAND, kernel.indexer.is_negative(rows - fewest)
        self._vectors = _GroupedTiling(kernel.target, dims.minimum(rows, fewest - 1), op, panels)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        by_bands = partial(b.call_routine, f"amx_{self._name_for(block.left)}", self._bands, block)
        b.branch(self._has_few_rows, partial(self._vectors.multiply, b, block), by_bands)

    def _bands(self, b: Builder, block: BlockProduct) -> None:
        rows, columns, depth, left, panels, product, accumulate = block
        assert isinstance(left, Matrix)
        width, steps = self.width, amx_groups.steps_at_once(self.steps)
        groups = depth // self.group_words

        def add_scaled(row: Ptr, _: int, sums: Val, total: Val) -> Val:
            return b.fma((sums + self._start(row)).to(DType.float32), self._scale(row), total)

        def group_at(first: Val, panel: Ptr, number: Val) -> amx_groups.Group:
            words = Matrix(left.row(first) + number * self.group_words, left.stride)
            weights = Matrix(panel + number * (self.steps * width), b.index(width))
            fetch = partial(amx.fetch_ahead, first, weights, self.steps)
            return amx_groups.Group(words, weights, add_scaled, fetch)

        with (
            amx.each_band(rows, steps, DType.int8, self.stored) as (first, band),
            b.loop(0, columns.ceil_divide(width)) as number,
        ):
            panel = panels.row(number).cast(DType.int32)
            sums = Matrix(product.row(first) + number * width, product.stride)
            with b.when(~accumulate), b.loop(0, band.count) as row:
                sums.row(row).fill(0, width, b.constant(0, self.dtype, self.lanes))
            for column, vectors in amx.strips(width):
                own_groups = partial(group_at, first, panel + column)
                own_sums = Matrix(sums.start + column, sums.stride)
                amx_groups.add_groups(band, groups, self.steps, own_groups, own_sums, vectors)
