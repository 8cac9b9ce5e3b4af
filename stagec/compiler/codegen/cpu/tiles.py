"""The register-tiled product of a block of rows with panels of columns.

A panel is a few columns of the right matrix, stored row after row. A tile is the part of the
product that a few rows make with one panel, and its sums stay in registers over the whole depth.

These routines take their sizes at run time. A module holds each one once, and all of its matmuls,
convolutions and attentions call it, which leaves each kernel little more than its epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import power_of_two_below
from stagec.compiler.codegen.cpu.blocking import MOST_ROWS, blocking_for
from stagec.compiler.codegen.cpu.rows import Factors, Matrix, Rows, Scattered
from stagec.compiler.codegen.math import conversions
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget

#: Panels are taken this many at a time: the read streams that saturate memory when rows are few.
_PANEL_GROUP = 4
#: How far a single read stream is fetched ahead, in rows of its panel.
_STEPS_AHEAD = 48
#: How far each stream of a single row is fetched ahead, in bytes.
ROW_AHEAD = 512
#: The rows that are left over after the full tiles go to short tiles of these heights. Each runs if
#: the given bits of the leftover count equal its height, so 7 rows take tiles of 4 and of 3.
_SHORT_TILES = {4: 0b100, 3: 0b011, 2: 0b011, 1: 0b011}
#: An epilogue of up to this cost is written out for each row of a tile. Others get a loop.
_MOST_REPEATED_COST = 8


class BlockProduct(NamedTuple):
    """`product = left @ panels`, or `+=` if `accumulate`, for `rows` by `depth` by `columns`."""

    rows: Val
    columns: Val
    depth: Val
    left: Rows
    panels: Matrix
    product: Matrix
    accumulate: Val


class Epilogue(NamedTuple):
    """`finish` takes a row's number and the pieces of its sums, at a `cost` for each vector."""

    finish: Callable[[Val, list[Val]], None]
    cost: int


class Tile(NamedTuple):
    """The operands of one tile, which may span up to `later_panels` more panels than its first."""

    depth: Val
    later_panels: Val
    left: Rows
    panels: Matrix
    #: What a full tile prefetches.
    ahead: Ptr


class Tiling:
    """Products of `rows` rows in `dtype`, with panels of `width` columns that hold `stored`.

    The rows may come in several blocks, of which all but the last must have only full tiles.
    """

    #: Whether a matrix unit multiplies. It is so fast that only large blocks pay for its operands.
    has_matrix_unit = False
    #: Whether the panels are expanded to scratch memory before they are multiplied.
    expands = False

    def __init__(
        self, target: CpuTarget, rows: Size, dtype: DType, stored: DType, width: int
    ) -> None:
        self.rows, self.dtype, self.stored, self.width = rows, dtype, stored, width
        #: The dtype of the left operand, and how many of its terms one step takes.
        self.factors, self.terms = dtype, 1
        #: The rows of a product need room for a multiple of this many columns.
        self.group_width = _PANEL_GROUP * width
        blocking, vectors = blocking_for(target), max(1, width // target.lanes(dtype))
        #: The rows of a full tile.
        self.height = blocking.tile_height(vectors)
        self._unroll, self._most_rows = blocking.unroll, blocking.sums // max(vectors, 2)
        #: The columns of one value. LLVM would pad a vector whose length is no power of two.
        self._piece = math.gcd(width, power_of_two_below(width))

    @property
    def _prefetch_parts(self) -> int:
        """How many tiles it takes to fetch a panel, at one cache line in each turn of the loop."""
        return max(1, self._unroll * self.width * self.stored.itemsize // CACHE_LINE)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The panel that begins at `column`, and where `row` is in it."""
        return column // self.width, row

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        """Calls the routine that multiplies `block`. It has only the tiles that the rows need."""
        short = [height for height in _SHORT_TILES if height < self.height]
        if isinstance(self.rows, int):
            leftover = self.rows % self.height
            short = [height for height in short if (leftover & _SHORT_TILES[height]) == height]
        most_rows = dims.bounds(self.rows)[1]
        heights = [height for height in (self.height, *short) if height <= most_rows]
        name = f"multiply_{self._name_for(block.left)}_{'_'.join(map(str, heights))}"
        b.call_routine(name, partial(self._multiply, heights), block)

    def finish_rows(
        self, b: Builder, rows: Val, depth: Val, left: Rows, panel: Ptr, epilogue: Epilogue
    ) -> None:
        """Multiplies `rows` rows with one `panel` in the caller's own code, which finishes each.

        That saves a shallow product a call and a pass over its sums. All tiles are full, so `left`
        must go on to the end of the last one, and the rows past `rows` are finished too.
        """
        height, pieces = self.height, self.width // self._piece
        with b.loop(0, rows.ceil_divide(height)) as number:
            first, ahead = number * height, self._part_of(panel + depth * self.width, depth, number)
            tile = Tile(depth, b.index(0), left.from_row(first), Matrix(panel, b.index(0)), ahead)
            sums = self._sums(height, b, tile)
            if epilogue.cost <= _MOST_REPEATED_COST:
                for row in range(height):
                    epilogue.finish(first + row, sums[row * pieces : (row + 1) * pieces])
            else:
                saved = b.stack(self.dtype, height * self.width)
                for place, total in enumerate(sums):
                    (saved + place * self._piece).store(total)
                with b.loop(0, height, runs=True) as i:
                    starts = (
                        saved + i * self.width + piece * self._piece for piece in range(pieces)
                    )
                    epilogue.finish(first + i, [start.load(self._piece) for start in starts])

    def _name_for(self, left: Rows) -> str:
        return f"{type(left).__name__.lower()}_{self.dtype}_{self.stored}x{self.width}"

    def _multiply(self, heights: list[int], b: Builder, block: BlockProduct) -> None:
        """The routine for a block. It passes over all rows for each group of panels."""
        rows, columns, depth, left, panels, product, accumulate = block
        panel_count = columns.ceil_divide(self.width)
        leftover = rows % self.height

        def run_tile(height: int, row: Val, panel: Val, ahead: Ptr) -> None:
            later_panels = panel_count - panel - 1
            own_rows, own_panels = left.from_row(row), panels.from_row(panel)
            sums = Matrix(product.row(row) + panel * self.width, product.stride)
            tile = Tile(depth, later_panels, own_rows, own_panels, ahead)
            b.call_routine(
                f"tile_{self._name_for(left)}_{height}",
                partial(self._tile, height),
                tile,
                sums,
                accumulate,
            )

        def run_full_tiles(first: Val, end: Val) -> None:
            with b.loop(first, end) as panel, b.loop(0, rows // self.height) as tile:
                # The tiles of one panel prefetch the next panel, a part each. After the last
                # panel comes the first one's next block of the depth.
                is_last = (panel + 1).eq(panel_count)
                following = is_last.select(depth * self.width, (panel + 1) * panels.stride)
                ahead = self._part_of(panels.start + following, depth, tile)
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

    def _part_of(self, panel: Ptr, depth: Val, tile: Val) -> Ptr:
        """The part of the next `panel` that the tile with this number fetches."""
        part = tile.minimum(self._prefetch_parts - 1)
        return panel + part * depth * self.width // self._prefetch_parts

    def _panels_for(self, height: int) -> int:
        """How many panels a tile spans. A short one takes several, to keep its registers busy.

        Each further panel needs registers for its row too, so the sums must take fewer than their
        share. The count is a power of two, which divides a group of panels.
        """
        fitting = (self._most_rows - 1) // height if height < self.height else 1
        return min(power_of_two_below(fitting), _PANEL_GROUP)

    def _load_row(self, place: Ptr) -> Val:
        """A piece of a row. Of bfloat16 the even columns come first, as that takes no shuffle."""
        if self.stored is not DType.bfloat16:
            return conversions.from_storage(place.load(self._piece)).to(self.dtype)
        pairs = place.cast(DType.uint32).load(self._piece // 2)
        even, odd = pairs << 16, pairs & 0xFFFF0000
        return even.shuffle(odd, list(range(self._piece))).bitcast(DType.float32)

    def _multiply_add(self, factor: Val, row: Val, sums: Val) -> Val:
        return sums.builder.fma(factor, row, sums)

    def _zeros(self, b: Builder, height: int, pieces: int) -> list[Val]:
        """The sums of a tile before its first step."""
        return [b.constant(0, self.dtype, self._piece)] * (height * pieces)

    def _add_step(self, factors: Iterator[Val], pieces: list[Val], sums: list[Val]) -> list[Val]:
        """Adds the products of each row's factor with the `pieces` of a row of the panels."""
        totals = iter(sums)
        return [self._multiply_add(x, y, next(totals)) for x in factors for y in pieces]

    def _in_order(self, sums: list[Val], height: int) -> list[Val]:
        """The pieces of each row in turn. It undoes the order that `_load_row` gives columns."""
        if self.stored is not DType.bfloat16:
            return sums
        half = self._piece // 2
        interleaved = [lane for i in range(half) for lane in (i, half + i)]
        return [total.shuffle(total, interleaved) for total in sums]

    def _sums(self, height: int, b: Builder, tile: Tile) -> list[Val]:
        """`sums[row, piece] += rows[row][k] * panels[piece][k]`, over the whole depth."""
        depth, later_panels, left, right, ahead = tile
        width, count = self.width, self._panels_for(height)
        pieces = range(0, width, self._piece)
        # Past the last panel, a tile reads that one again and fills columns that nobody reads.
        panels = [right.start, *(right.row(later_panels.minimum(i)) for i in range(1, count))]

        def add_run(first: Val, length: Val, factors: Factors, sums: list[Val]) -> list[Val]:
            starts = [panel + first * width for panel in panels]
            pace = max(1, width // self._prefetch_parts)

            def step(k: Val, sums: list[Val], shift: int | None = None) -> list[Val]:
                at = (shift or 0) * width
                places = (start + k * width + (at + piece) for start in starts for piece in pieces)
                return self._add_step(factors(k, shift), list(map(self._load_row, places)), sums)

            def step_and_fetch(k: Val, sums: list[Val]) -> list[Val]:
                """A single read stream needs help to keep memory busy."""
                (starts[0] + k * width + _STEPS_AHEAD * width).prefetch()
                return step(k, sums)

            def unrolled_steps(k: Val, sums: list[Val]) -> list[Val]:
                if height == 1:
                    for start in starts:
                        (start + k * width + ROW_AHEAD // self.stored.itemsize).prefetch()
                elif height < self.height:
                    for start in starts:  # The same row of the panels that the next tile reads.
                        (start + right.stride * count + k * width).prefetch(2)
                elif not isinstance(left, Scattered):  # That has tiny panels and no spare register.
                    (ahead + first * pace + k * pace).prefetch(2)
                for shift in range(self._unroll):
                    sums = step(k, sums, shift)
                return sums

            done = b.index(0)
            # Other short tiles are bound by memory, and stream best when left to the hardware.
            # The offsets of several steps would not fit in the registers beside the most rows.
            is_unrolled = height == self.height or self.stored is DType.int8
            if is_unrolled and not (isinstance(left, Scattered) and height == MOST_ROWS):
                done = length.round_down(self._unroll)
                sums = b.fold(0, done, sums, unrolled_steps, self._unroll)
            return b.fold(done, length, sums, step if count > 1 else step_and_fetch)

        zeros = self._zeros(b, height, count * len(pieces))
        return self._in_order(left.fold(height, depth, zeros, add_run), height)

    def _tile(self, height: int, b: Builder, tile: Tile, product: Matrix, accumulate: Val) -> None:
        """The routine for one tile, which stores its sums in `product`, or adds them to it."""
        sums = self._sums(height, b, tile)
        places = [
            product.start + product.stride * row + column
            for row in range(height)
            for column in range(0, self._panels_for(height) * self.width, self._piece)
        ]

        def added() -> list[Val]:
            return [x + place.load(x.lanes) for x, place in zip(sums, places, strict=True)]

        for total, place in zip(b.choose(accumulate, added, lambda: sums), places, strict=True):
            place.store(total)
