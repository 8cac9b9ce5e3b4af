"""Multiplies float32 rows by panels in a block format.

A few rows multiply the codes themselves, and scale each group's sums. For more rows, it is cheaper
to expand a panel to float32 once, and to leave the rest to the ordinary tiles.
"""

from __future__ import annotations

import operator
from functools import partial, reduce

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import CHUNK_STEPS, HALVES, OFFSET, SCALE, Group
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import ROW_AHEAD, BlockProduct, Tiling
from stagec.ir import dims
from stagec.ir.block_formats import BLOCK_FORMATS, CHUNK, STEP, BlockFormat
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

_MOST_DIRECT_ROWS = 3
#: A mask leaves each code where it is in its word, and its factor is scaled up to make all products
#: greater by 2 to this power. Scaling down could lose the bits of a tiny factor.
_EXCESS = 24
#: A row with so large a factor takes expanded weights. Otherwise the separate sums for its codes
#: and for its offset might be infinities that cancel.
_HUGE_FACTOR = 2.0**80


def _terms(words: Val) -> list[Val]:
    """The code of each term of a step."""
    unsigned = words.bitcast(DType.uint32)
    return [((unsigned >> 8 * term) & 0xFF).bitcast(DType.int32) for term in range(STEP)]


def expand(b: Builder, format: str, lanes: int, depth: Val, panel: Ptr, floats: Ptr) -> None:
    """Writes the first `depth` rows of a panel as float32, up to the end of their last group."""
    body = partial(_expand, BLOCK_FORMATS[format], lanes)
    b.call_routine(f"expand_{format}x{lanes}", body, depth, panel, floats)


def _expand(
    format: BlockFormat, lanes: int, b: Builder, depth: Val, panel: Ptr, floats: Ptr
) -> None:
    width = 2 * lanes
    with b.loop(0, depth.ceil_divide(format.group_size)) as number:
        group = Group(format, lanes, panel, number)
        scales = [group.field(SCALE, half) for half in HALVES]
        offsets = [group.field(OFFSET, half) for half in HALVES if format.has_offsets]

        def weight(code: Val, half: int) -> Val:
            floats = (code - format.zero if format.zero else code).to(DType.float32)
            return b.fma(floats, scales[half], offsets[half]) if offsets else floats * scales[half]

        with b.loop(0, len(group.chunks()), runs=True) as chunk:
            rows = floats + (number * format.group_size + chunk * CHUNK) * width
            for step in range(CHUNK_STEPS):
                for half in HALVES:
                    for term, code in enumerate(_terms(group.codes(chunk, step, half))):
                        place = rows + ((step * STEP + term) * width + half * lanes)
                        place.store(weight(code, half))


class FloatTiling(Tiling):
    """Products of `rows` rows with panels of `format`, in blocks of up to `block_depth` terms."""

    expands = True

    def __init__(self, kernel: Kernel, rows: Size, format: str, block_depth: int) -> None:
        super().__init__(kernel.target, rows, DType.float32, DType.float32, 2 * kernel.width)
        self._name, self._format, self._lanes = format, BLOCK_FORMATS[format], kernel.width
        assert block_depth % self._format.span == 0
        self._panel_size = block_depth * self.width
        self._scratch = kernel.scratch(DType.float32, block_depth * self.group_width)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        span = self._format.span
        return column // self.width, row // span * self._format.vectors(span)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        assert isinstance(block.left, Matrix)
        fewest, most = dims.bounds(self.rows)
        direct_rows = _MOST_DIRECT_ROWS if fewest <= _MOST_DIRECT_ROWS else 0
        if direct_rows:
            with b.when(block.rows <= direct_rows), b.loop(0, block.rows) as row:
                one = block._replace(
                    left=block.left.from_row(row), product=block.product.from_row(row)
                )
                b.call_routine(
                    f"row_{self._name}x{self._lanes}", self._multiply_row, one, self._scratch
                )
        if most > _MOST_DIRECT_ROWS:
            with b.when(block.rows > direct_rows):
                self._multiply_expanded(b, block)

    def _multiply_expanded(self, b: Builder, block: BlockProduct) -> None:
        floats = Matrix(self._scratch, b.index(self._panel_size))
        with b.loop(0, block.columns, self.group_width) as column:
            columns = (block.columns - column).minimum(self.group_width)
            with b.loop(0, columns.ceil_divide(self.width)) as panel:
                packed = block.panels.row(column // self.width + panel)
                expand(b, self._name, self._lanes, block.depth, packed, floats.row(panel))
            product = Matrix(block.product.start + column, block.product.stride)
            super().multiply(b, block._replace(columns=columns, panels=floats, product=product))

    def _multiply_row(self, b: Builder, block: BlockProduct, scratch: Ptr) -> None:
        """Multiplies the first row of a block."""
        assert isinstance(block.left, Matrix)
        lanes, row, product = self._lanes, block.left.start, block.product.start
        count, zeros = block.columns.ceil_divide(self.width), b.constant(0, DType.float32, lanes)
        with b.when(~block.accumulate):
            product.fill(0, count * self.width, zeros)
        is_ordinary = self._prepare_row(row, block.depth, scratch) < _HUGE_FACTOR
        with b.when(is_ordinary):
            self._add_codes(block._replace(left=Matrix(scratch, b.index(0))), count)
        with b.when(~is_ordinary), b.loop(0, count) as panel:
            expand(b, self._name, lanes, block.depth, block.panels.row(panel), scratch)
            with b.loop(0, block.depth) as term:
                place, weights = product + panel * self.width, scratch + term * self.width
                place.store(b.fma(row[term], weights.load(self.width), place.load(self.width)))

    def _prepare_row(self, row: Ptr, depth: Val, factors: Ptr) -> Val:
        """Writes the factors, scaled for the places of their codes, and then the sum of each group.

        Gives the sum of all their magnitudes.
        """
        b, lanes, size = row.builder, self._lanes, self._format.group_size
        shares = b.vector(
            [2.0 ** (_EXCESS - self._place(i % STEP)) for i in range(lanes)], DType.float32
        )

        def prepare(number: Val, magnitudes: list[Val]) -> list[Val]:
            places = [number * size + i for i in range(0, size, lanes)]
            vectors = [(row + place).load(lanes) for place in places]
            for place, vector in zip(places, vectors, strict=True):
                (factors + place).store(vector * shares)
            factors[depth + number] = reduce(operator.add, vectors).fold(operator.add)
            return [reduce(operator.add, map(abs, vectors), magnitudes[0])]

        zeros = b.constant(0, DType.float32, lanes)
        return b.fold(0, depth // size, [zeros], prepare)[0].fold(operator.add)

    def _add_codes(self, block: BlockProduct, count: Val) -> None:
        """For each group, `product += scale * sum(factor * code) + offset * sum(factor)`."""
        assert isinstance(block.left, Matrix)
        b, format, lanes, factors = count.builder, self._format, self._lanes, block.left.start
        together = self.group_width // self.width
        with (
            b.loop(0, count, together) as first,
            b.loop(0, block.depth // format.group_size) as number,
        ):
            own, total = factors + number * format.group_size, factors[block.depth + number]
            with b.loop(first, (first + together).minimum(count)) as panel:
                group = Group(format, lanes, block.panels.row(panel), number)
                group.fetch(b.index(ROW_AHEAD // DType.uint32.itemsize))
                for half, sums in enumerate(self._sum_codes(group, own)):
                    place = block.product.start + panel * self.width + half * lanes
                    added = place.load(lanes)
                    sums = b.fma(sums, 2.0**-_EXCESS, total * -format.zero)
                    if format.has_offsets:
                        added = b.fma(total, group.field(OFFSET, half), added)
                    place.store(b.fma(sums, group.field(SCALE, half), added))

    def _place(self, term: int) -> int:
        """The bit of a word at which a term's code is multiplied. It stays below the sign."""
        return min(8 * term, 31 - self._format.bits)

    def _sum_codes(self, group: Group, factors: Ptr) -> list[Val]:
        """For each half. Even and odd terms have sums of their own, so that none waits."""
        b = factors.builder

        def add_chunk(chunk: Val, sums: list[Val]) -> list[Val]:
            for step in range(CHUNK_STEPS):
                words = [group.codes(chunk, step, half).bitcast(DType.uint32) for half in HALVES]
                for term in range(STEP):
                    factor = (factors + chunk * CHUNK)[step * STEP + term]
                    for half in HALVES:
                        codes = (words[half] & (0xFF << 8 * term)) >> (8 * term - self._place(term))
                        floats, i = (
                            codes.bitcast(DType.int32).to(DType.float32),
                            term % 2 * 2 + half,
                        )
                        sums[i] = b.fma(factor, floats, sums[i])
            return sums

        zeros = [b.constant(0, DType.float32, self._lanes)] * 4
        sums = b.fold(0, len(group.chunks()), zeros, add_chunk, runs=True)
        return [sums[half] + sums[2 + half] for half in HALVES]
