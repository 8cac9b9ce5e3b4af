"""The generator of `GroupedMatMul`, whose layouts `ir.ops.rounding` describes.

A tile sums one group as integers in registers. It then scales those sums, and adds them to its part
of the product, which stays in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import dots
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix, Rows
from stagec.compiler.codegen.cpu.tiled_matmul import TiledMatMul
from stagec.compiler.codegen.cpu.tiles import Tile, Tiling
from stagec.ir import ops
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


class _GroupedMatMul(TiledMatMul):
    """Its depth counts the words of the left operand."""

    def _choose_tiling(self) -> Tiling:
        assert isinstance(self.node.op, ops.GroupedMatMul)
        return _GroupedTiling(self.kernel.target, self.rows, self.node.op, self.right.type)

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
        vectors = len(panels) * self.width // self.lanes
        sums = [self._start(row) for row in rows for _ in range(vectors)]
        sums = self._sum_steps(range(self.steps), rows, panels, ahead, sums)
        for i, row in enumerate(rows):
            floats = (total.to(DType.float32) for total in sums[i * vectors : (i + 1) * vectors])
            self._add_scaled(row, product.row(b.index(i)), floats)

    def _start(self, row: Ptr) -> Val:
        """Where a sum begins, so that the shift of unsigned weights cancels."""
        if self.stored.is_signed:
            return row.builder.constant(0, DType.int32, self.lanes)
        return (row[self.steps + 1] * -UNSIGNED_SHIFT).spread(self.lanes)

    def _multiply_add(self, factor: Val, row: Val, sums: Val) -> Val:
        return dots.add_products(self.instruction, row, factor.spread(self.lanes), sums)

    def _sum_steps(
        self, steps: range, rows: list[Ptr], panels: list[Ptr], ahead: Val, sums: list[Val]
    ) -> list[Val]:
        """Adds `steps` to the `sums`, which are those of each row in turn."""
        # A turn takes a cache line. But LLVM would regroup plain additions, and spill.
        is_fused = self.instruction in ("vpdpbusd", "sdot")
        in_line = CACHE_LINE // (self.row_length * self.stored.itemsize)
        unroll = 2 if is_fused or (len(rows) < self.height and in_line > 1) else 1

        def turn(k: Val, sums: list[Val]) -> list[Val]:
            places = [panel + k * self.row_length for panel in panels]
            for place in places:
                (place + ahead).prefetch(2)
            for shift in range(unroll):
                columns = [y for x in places for y in self._weights(x + shift * self.row_length)]
                factors, totals = ((row + k)[shift] for row in rows), iter(sums)
                sums = [self._multiply_add(x, y, next(totals)) for x in factors for y in columns]
            return sums

        return ahead.builder.fold(steps.start, steps.stop, sums, turn, unroll, runs=True)

    def _add_scaled(self, row: Ptr, line: Ptr, sums: Iterator[Val]) -> None:
        """Adds a row's `sums`, times the scale of its group, to its `line` of the product."""
        scale = row.cast(DType.float32)[self.steps]
        for vector, total in enumerate(sums):
            place = line + vector * self.lanes
            place.store(row.builder.fma(total, scale, place.load(self.lanes)))
