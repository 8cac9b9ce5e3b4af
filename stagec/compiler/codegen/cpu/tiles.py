"""The register-tiled product of a block of rows with panels of columns.

A panel is a few columns of the right matrix, stored row after row. A tile is the part of the
product that a few rows make with one panel, and its sums stay in registers over the whole depth.

These routines take their sizes at run time. A module holds each one once, and all of its matmuls,
convolutions and attentions call it, which leaves each kernel little more than its epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stagec.compiler.codegen.builder.builder import Builder, Routine
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import power_of_two_below
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: Panels are taken this many at a time: the read streams that saturate memory when rows are few.
_PANEL_GROUP = 4
#: How far a single read stream is fetched ahead, in rows of its panel.
_STEPS_AHEAD = 48
#: The rows that are left over after the full tiles go to short tiles of these heights. Each runs if
#: the given bits of the leftover count equal its height, so 11 rows take tiles of 8 and of 3.
_SHORT_TILES = {8: 0b1000, 4: 0b0100, 3: 0b0011, 2: 0b0011, 1: 0b0011}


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
        unroll = 1 if target.vector_bytes == 64 else 4
        return Tiling(dtype, stored, width, height, unroll)

    @property
    def group_width(self) -> int:
        """The rows of a product need room for a multiple of this many columns."""
        return _PANEL_GROUP * self.width

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The panel that begins at `column`, and where `row` is in it."""
        return column // self.width, row

    def row_blocks(self, rows: Size, most: int) -> tuple[Size, Size]:
        """The number and height of blocks of up to `most` rows, all of about one height."""
        count = dims.ceil_divide(rows, most)
        even_share = dims.ceil_divide(rows, dims.maximum(count, 1))
        return count, dims.round_up(even_share, self.height)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        """Calls the routine that multiplies `block`, which has only the tiles that it needs."""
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
        """The heights of the tiles that `rows` may need: full ones, then the short ones."""
        short = [height for height in _SHORT_TILES if height < self.height]
        if isinstance(rows, int):
            leftover = rows % self.height
            short = [height for height in short if (leftover & _SHORT_TILES[height]) == height]
        return [height for height in (self.height, *short) if height <= dims.bounds(rows)[1]]

    def _multiply(self, heights: list[int], b: Builder, *arguments: Any) -> None:
        """The routine for a block. It passes over all rows for each group of panels."""
        rows, columns, depth, *matrices, accumulate = arguments
        left, panels, product = _as_matrices(matrices)
        panel_count = columns.ceil_divide(self.width)
        leftover = rows % self.height

        def run_tile(height: int, row: Val, panel: Val, ahead: Ptr) -> None:
            routine, later_panels = self._tile_routine(b, height), panel_count - panel - 1
            own_rows = Matrix(left.row(row), left.stride)
            own_panels = Matrix(panels.row(panel), panels.stride)
            sums = Matrix(product.row(row) + panel * self.width, product.stride)
            b.call(routine, depth, later_panels, *own_rows, *own_panels, *sums, ahead, accumulate)

        def run_full_tiles(first: Val, end: Val) -> None:
            with b.loop(first, end) as panel, b.loop(0, rows // self.height) as tile:
                # The tiles of one panel prefetch the next panel, a part each. After the last
                # panel comes the first one's next block of the depth.
                is_last = (panel + 1).eq(panel_count)
                following = is_last.select(depth * self.width, (panel + 1) * panels.stride)
                part = tile.minimum(self._prefetch_parts - 1)
                part_start = part * depth * self.width // self._prefetch_parts
                ahead = panels.start + following + part_start
                run_tile(self.height, tile * self.height, panel, ahead)

        def run_short_tile(height: int, first: Val, end: Val) -> None:
            own_bits, lower_bits = _SHORT_TILES[height], height - 1
            is_needed = (leftover & own_bits).eq(height)
            with b.when(is_needed), b.loop(first, end, self._panels_for(height)) as panel:
                # Taller tiles come first, so the rows of this and of the shorter ones remain.
                remaining = leftover & (own_bits | lower_bits)
                run_tile(height, rows - remaining, panel, panels.start)

        with b.loop(0, panel_count, _PANEL_GROUP) as group:
            group_end = (group + _PANEL_GROUP).minimum(panel_count)
            for height in heights:
                if height == self.height:
                    run_full_tiles(group, group_end)
                else:
                    run_short_tile(height, group, group_end)

    @property
    def _prefetch_parts(self) -> int:
        """How many tiles it takes to fetch a panel, at one cache line in each turn of the loop."""
        bytes_per_turn = self.unroll * self.width * self.stored.itemsize
        return max(1, bytes_per_turn // CACHE_LINE)

    def _panels_for(self, height: int) -> int:
        """How many panels a tile spans. A short one takes several, to keep its registers busy.

        Each further panel needs registers for its row too, so the sums must take fewer than those
        of a full tile. The count is a power of two, which divides a group of panels.
        """
        fitting = (self.height - 1) // height
        return min(power_of_two_below(fitting), _PANEL_GROUP)

    def _load_row(self, place: Ptr) -> Val:
        """A panel's row. Of bfloat16 the even columns come first, as that takes no shuffle."""
        if self.stored is not DType.bfloat16:
            return conversions.from_storage(place.load(self.width)).to(self.dtype)
        pairs = place.cast(DType.uint32).load(self.width // 2)
        even, odd = pairs << 16, pairs & 0xFFFF0000
        return even.shuffle(odd, list(range(self.width))).bitcast(DType.float32)

    def _in_order(self, sums: Val) -> Val:
        """Undoes the order that `_load_row` gives the columns."""
        if self.stored is not DType.bfloat16:
            return sums
        half = self.width // 2
        interleaved = [lane for i in range(half) for lane in (i, half + i)]
        return sums.shuffle(sums, interleaved)

    def _tile_routine(self, b: Builder, height: int) -> Routine:
        types = [DType.int64, DType.int64, *self._matrix_types, PointerTo(self.stored), DType.bool]
        return b.unit.routine(f"tile_{self._name}_{height}", types, partial(self._tile, height))

    def _tile(self, height: int, b: Builder, *arguments: Any) -> None:
        """The routine for one tile: `sums[row, panel] += rows[row][k] * panels[panel][k]`."""
        depth, later_panels, *matrices, ahead, accumulate = arguments
        left, right, product = _as_matrices(matrices)
        width, count = self.width, self._panels_for(height)
        rows = [left.start + left.stride * row for row in range(height)]
        # Past the last panel, a tile reads that one again and fills columns that nobody reads.
        panels = [right.start, *(right.row(later_panels.minimum(i)) for i in range(1, count))]

        def step(k: Val, sums: list[Val], shift: int = 0) -> list[Val]:
            columns = [self._load_row(panel + k * width + shift * width) for panel in panels]
            totals = iter(sums)
            factors = ((row + k)[shift] for row in rows)
            return [b.fma(x, column, next(totals)) for x in factors for column in columns]

        def step_and_fetch(k: Val, sums: list[Val]) -> list[Val]:
            """A single read stream needs help to keep memory busy."""
            (right.start + k * width + _STEPS_AHEAD * width).prefetch()
            return step(k, sums)

        def unrolled_steps(k: Val, sums: list[Val]) -> list[Val]:
            if height == self.height:
                (ahead + k * max(1, width // self._prefetch_parts)).prefetch(2)
            else:
                for panel in panels:  # The same row of the panels that the next tile reads.
                    (panel + right.stride * count + k * width).prefetch(2)
            for shift in range(self.unroll):
                sums = step(k, sums, shift)
            return sums

        sums, done = [b.constant(0, self.dtype, width)] * (height * count), b.index(0)
        # Other short tiles are bound by memory, and stream best when left to the hardware.
        if height == self.height or self.stored is DType.int8:
            done = depth.round_down(self.unroll)
            sums = b.fold(0, done, sums, unrolled_steps, self.unroll)
        sums = b.fold(done, depth, sums, step if count > 1 else step_and_fetch)
        sums = [self._in_order(total) for total in sums]
        places = [
            product.start + product.stride * row + panel * width
            for row in range(height)
            for panel in range(count)
        ]
        _store_sums(sums, places, accumulate)


def _store_sums(sums: list[Val], places: list[Ptr], accumulate: Val) -> None:
    def added() -> list[Val]:
        return [total + place.load(total.lanes) for total, place in zip(sums, places, strict=True)]

    totals = accumulate.builder.choose(accumulate, added, lambda: sums)
    for total, place in zip(totals, places, strict=True):
        place.store(total)


def _as_matrices(parts: Sequence[Any]) -> list[Matrix]:
    """The matrices that a routine was given, as a start and a stride each."""
    return [Matrix(start, stride) for start, stride in zip(parts[::2], parts[1::2], strict=True)]
