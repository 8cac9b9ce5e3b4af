"""Multiplies float32 rows by panels in a block format.

A single row multiplies each weight as it is decoded. For more rows, it is cheaper to expand a panel
to float32 once, and to leave the rest to the ordinary tiles. Both add the same products in the same
order, so a row's result does not depend on how many there are.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import CHUNK_STEPS, HALVES, OFFSET, SCALE, Group
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix, Rows
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.ir import dims
from stagec.ir.block_formats import BLOCK_FORMATS, CHUNK, STEP, BlockFormat
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: A single row takes this many panels at a time, so that it does not wait for its own sums.
_ROW_PANELS = 2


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
            if format.has_offsets:
                return b.fma(code.to(DType.float32), scales[half], offsets[half])
            return (code - format.zero).to(DType.float32) * scales[half]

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
        self._scratch = kernel.scratch(DType.float32, block_depth * self.width)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        span = self._format.span
        return column // self.width, row // span * self._format.vectors(span)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        fewest, most = dims.bounds(self.rows)
        if fewest <= 1:
            with b.when(block.rows.eq(1)):
                name = f"row_{self._name}x{self._lanes}"
                b.call_routine(name, self._multiply_row, block, self._scratch)
        if most > 1:
            with b.when(block.rows > 1), b.loop(0, block.columns, self.width) as column:
                panel = block.panels.row(column // self.width)
                expand(b, self._name, self._lanes, block.depth, panel, self._scratch)
                part = block._replace(
                    columns=b.index(self.width),
                    panels=Matrix(self._scratch, b.index(0)),
                    product=Matrix(block.product.start + column, block.product.stride),
                )
                super().multiply(b, part)

    def _name_for(self, left: Rows) -> str:
        return f"expanded_{super()._name_for(left)}"

    def _panels_for(self, height: int) -> int:
        return 1  # Only one is expanded at a time.

    def _multiply_row(self, b: Builder, block: BlockProduct, scratch: Ptr) -> None:
        assert isinstance(block.left, Matrix)
        lanes, size, row = self._lanes, self._format.group_size, block.left.start
        count = block.columns.ceil_divide(self.width)
        ahead = block.panels.stride * (self.group_width // self.width)
        with b.loop(0, count, _ROW_PANELS) as first:
            # Past the last panel, it reads that one again and fills columns that nobody reads.
            starts = [block.panels.row((first + i).minimum(count - 1)) for i in range(_ROW_PANELS)]

            def add_group(number: Val, sums: list[Val]) -> list[Val]:
                groups = [Group(self._format, lanes, start, number) for start in starts]
                for group in groups:
                    group.fetch(ahead)
                return self._add_group(b, groups, row + number * size, scratch, sums)

            zeros = [b.constant(0, DType.float32, lanes)] * (2 * _ROW_PANELS)
            for i, total in enumerate(b.fold(0, block.depth // size, zeros, add_group)):
                place = block.product.start + first * self.width + i * lanes
                place.store(block.accumulate.select(total + place.load(lanes), total))

    def _add_group(
        self, b: Builder, groups: list[Group], factors: Ptr, fields: Ptr, sums: list[Val]
    ) -> list[Val]:
        """The scales and offsets wait in `fields`, since the registers are too few for them."""
        format, lanes = self._format, self._lanes
        vectors = [(group, half) for group in groups for half in HALVES]
        for i, (group, half) in enumerate(vectors):
            scale = group.field(SCALE, half)
            # Codes and scales have so few bits that their products are exact.
            offset = group.field(OFFSET, half) if format.has_offsets else scale * -format.zero
            (fields + 2 * i * lanes).store(scale)
            (fields + (2 * i + 1) * lanes).store(offset)

        def add_chunk(chunk: Val, sums: list[Val]) -> list[Val]:
            for step in range(CHUNK_STEPS):
                xs = [(factors + chunk * CHUNK)[step * STEP + term] for term in range(STEP)]
                for i, (group, half) in enumerate(vectors):
                    scale, offset = ((fields + (2 * i + j) * lanes).load(lanes) for j in range(2))
                    for x, code in zip(xs, _terms(group.codes(chunk, step, half)), strict=True):
                        sums[i] = b.fma(x, b.fma(code.to(DType.float32), scale, offset), sums[i])
            return sums

        return b.fold(0, len(groups[0].chunks()), sums, add_chunk, runs=True)
