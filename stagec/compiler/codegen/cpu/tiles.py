"""The register-tiled product of a block of rows with panels of columns.

These routines take their sizes at run time. A module holds each one once, and all of its matmuls,
convolutions and attentions call it, which leaves each kernel little more than its epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder, Routine
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: Panels are taken this many at a time: the read streams that saturate memory when rows are few.
_PANEL_GROUP = 4
#: How far a single read stream is fetched ahead, in rows of its panel.
_STEPS_AHEAD = 48


class Matrix(NamedTuple):
    """Rows, or panels, that are `stride` elements apart."""

    start: Ptr
    stride: Val

    def row(self, number: Val) -> Ptr:
        return self.start + number * self.stride


class BlockProduct(NamedTuple):
    """`product = left @ panels`, or `+=` if `accumulate`, for `rows` by `depth` by `columns`.

    The rows are one block of `all_rows`, and each block before the last has only full tiles.
    """

    all_rows: Size
    rows: Val
    columns: Val
    depth: Val
    left: Matrix
    panels: Matrix
    product: Matrix
    accumulate: Val


@dataclass(frozen=True)
class Tiling:
    """Products in `dtype`, over panels of `width` columns that hold `stored`."""

    dtype: DType
    stored: DType
    width: int
    #: The rows of a full tile: as many as leave registers for a panel's row and a factor.
    height: int
    #: The steps of depth in one turn of the loop. With more than one, AVX-512's tile spills.
    unroll: int

    @staticmethod
    def of(target: CpuTarget, dtype: DType, stored: DType, width: int) -> Tiling:
        height = 6 if target.vector_registers < 32 else 12
        return Tiling(dtype, stored, width, height, 1 if target.vector_bytes == 64 else 4)

    @property
    def group_width(self) -> int:
        """The rows of a product need room for a multiple of this many columns."""
        return _PANEL_GROUP * self.width

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The panel that begins at `column`, and where `row` is in it."""
        return dims.floor_divide(column, self.width), row

    def row_blocks(self, rows: Size, most: int) -> tuple[Size, Size]:
        """The number and height of blocks of up to `most` rows, so even that none is a stub."""
        count = dims.ceil_divide(rows, most)
        return count, dims.round_up(dims.ceil_divide(rows, dims.maximum(count, 1)), self.height)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        heights = self._heights(block.all_rows)
        name = f"multiply_{self._name}_{'_'.join(map(str, heights))}"
        types = [*[DType.int64] * 3, *self._matrix_types, DType.bool]
        routine = b.unit.routine(name, types, partial(self._multiply, heights))
        sizes = block.rows, block.columns, block.depth
        b.call(routine, *sizes, *block.left, *block.panels, *block.product, block.accumulate)

    @property
    def _name(self) -> str:
        return f"{self.dtype}_{self.stored}x{self.width}"

    @property
    def _matrix_types(self) -> list[DType | PointerTo]:
        dtypes = self.dtype, self.stored, self.dtype
        return [kind for dtype in dtypes for kind in (PointerTo(dtype), DType.int64)]

    def _heights(self, rows: Size) -> list[int]:
        """The heights of the tiles that `rows` may need: full ones, and those for the rest."""
        lower = [height for height in (8, 4, 3, 2, 1) if height < self.height]
        if isinstance(rows, int):
            lower = [
                height for height in lower if rows % self.height & _spare_bits(height) == height
            ]
        return [height for height in (self.height, *lower) if height <= dims.bounds(rows)[1]]

    def _multiply(
        self,
        heights: list[int],
        b: Builder,
        rows: Val,
        columns: Val,
        depth: Val,
        left: Ptr,
        left_stride: Val,
        panels: Ptr,
        panel_stride: Val,
        product: Ptr,
        product_stride: Val,
        accumulate: Val,
    ) -> None:
        panel_count = (columns + (self.width - 1)) // self.width

        def run_tile(height: int, row: Val, panel: Val, ahead: Ptr) -> None:
            b.call(
                self._tile_routine(b, height),
                depth,
                panel_count - panel - 1,
                *(left + row * left_stride, left_stride),
                *(panels + panel * panel_stride, panel_stride),
                *(product + row * product_stride + panel * self.width, product_stride),
                ahead,
                accumulate,
            )

        def run_full_tiles(first: Val, end: Val) -> None:
            with b.loop(first, end) as panel, b.loop(0, rows // self.height) as tile:
                # The tiles of one panel fetch the next from memory, a part each.
                is_last = (panel + 1).eq(panel_count)
                following = is_last.select(depth * self.width, (panel + 1) * panel_stride)
                part = tile.minimum(self._prefetch_parts - 1) * depth * self.width
                ahead = panels + following + part // self._prefetch_parts
                run_tile(self.height, tile * self.height, panel, ahead)

        def run_lower_tile(height: int, first: Val, end: Val) -> None:
            is_needed = (spare & _spare_bits(height)).eq(height)
            with b.when(is_needed), b.loop(first, end, self._panels_for(height)) as panel:
                # Taller tiles come first, so the rows of this and of the lower ones are left.
                remaining = spare & (_spare_bits(height) | height - 1)
                run_tile(height, rows - remaining, panel, panels)

        spare = rows % self.height
        with b.loop(0, panel_count, _PANEL_GROUP) as group:
            group_end = (group + _PANEL_GROUP).minimum(panel_count)
            for height in heights:
                if height == self.height:
                    run_full_tiles(group, group_end)
                else:
                    run_lower_tile(height, group, group_end)

    @property
    def _prefetch_parts(self) -> int:
        """How many tiles it takes to fetch a panel, at one cache line for each unrolled step."""
        return max(1, self.unroll * self.width * self.stored.itemsize // CACHE_LINE)

    def _panels_for(self, height: int) -> int:
        """A lower tile spans more panels, which keeps its accumulators and read streams many."""
        return min(_PANEL_GROUP, 1 << max(1, (self.height - 1) // height).bit_length() - 1)

    def _load_row(self, place: Ptr) -> Val:
        """A panel's row. Of bfloat16 the even columns come first, as that takes no shuffle."""
        if self.stored is not DType.bfloat16:
            return conversions.from_storage(place.load(self.width)).to(self.dtype)
        pairs = place.cast(DType.uint32).load(self.width // 2)
        columns = (pairs << 16).shuffle(pairs & 0xFFFF0000, list(range(self.width)))
        return columns.bitcast(DType.float32)

    def _in_order(self, sums: Val) -> Val:
        """Undoes the order that `_load_row` gives the columns."""
        if self.stored is not DType.bfloat16:
            return sums
        return sums.shuffle(sums, [i // 2 + i % 2 * self.width // 2 for i in range(self.width)])

    def _tile_routine(self, b: Builder, height: int) -> Routine:
        types = [DType.int64, DType.int64, *self._matrix_types, PointerTo(self.stored), DType.bool]
        return b.unit.routine(f"tile_{self._name}_{height}", types, partial(self._tile, height))

    def _tile(
        self,
        height: int,
        b: Builder,
        depth: Val,
        further_panels: Val,
        left: Ptr,
        left_stride: Val,
        first_panel: Ptr,
        panel_stride: Val,
        product: Ptr,
        product_stride: Val,
        ahead: Ptr,
        accumulate: Val,
    ) -> None:
        width, count = self.width, self._panels_for(height)
        rows = [left + left_stride * row for row in range(height)]
        # Past the last panel, a tile reads that one again and fills columns that nobody reads.
        panels = [first_panel + further_panels.minimum(i) * panel_stride for i in range(1, count)]
        panels.insert(0, first_panel)

        def step(k: Val, sums: list[Val], shift: int = 0) -> list[Val]:
            columns = [self._load_row(panel + k * width + shift * width) for panel in panels]
            totals = iter(sums)
            factors = ((row + k)[shift] for row in rows)
            return [b.fma(x, column, next(totals)) for x in factors for column in columns]

        def step_and_fetch(k: Val, sums: list[Val]) -> list[Val]:
            """A single read stream needs help to keep memory busy."""
            (first_panel + k * width + _STEPS_AHEAD * width).prefetch()
            return step(k, sums)

        def unrolled_steps(k: Val, sums: list[Val]) -> list[Val]:
            if height == self.height:
                (ahead + k * max(1, width // self._prefetch_parts)).prefetch(2)
            else:
                for panel in panels:
                    (panel + panel_stride * count + k * width).prefetch(2)
            for shift in range(self.unroll):
                sums = step(k, sums, shift)
            return sums

        sums, done = [b.constant(0, self.dtype, width)] * (height * count), b.index(0)
        # Wider panels than bytes are bound by memory, and stream best when left to the hardware.
        if height == self.height or self.stored is DType.int8:
            done = depth & -self.unroll
            sums = b.fold(0, done, sums, unrolled_steps, self.unroll)
        sums = b.fold(done, depth, sums, step if count > 1 else step_and_fetch)
        sums = [self._in_order(total) for total in sums]
        places = [
            product + product_stride * r + p * width for r in range(height) for p in range(count)
        ]
        _store_sums(sums, places, accumulate)


def _store_sums(sums: list[Val], places: list[Ptr], accumulate: Val) -> None:
    def added() -> list[Val]:
        return [total + place.load(total.lanes) for total, place in zip(sums, places, strict=True)]

    totals = accumulate.builder.choose(accumulate, added, lambda: sums)
    for total, place in zip(totals, places, strict=True):
        place.store(total)


def _spare_bits(height: int) -> int:
    """The bits of the number of spare rows that a tile of `height` stands for."""
    return max(height, 3)
