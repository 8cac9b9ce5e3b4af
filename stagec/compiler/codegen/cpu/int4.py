"""Multiplies a recurrent state by 4-bit weights, and quantizes those and the ones of a GPU.

`ir.ops.int4` describes their layout. A few rows multiply the codes themselves, and scale each
group's sums. For more rows, it is cheaper to expand a panel to float32 once, and to leave the rest
to the ordinary tiles.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.line_fit import fit_line, nearest_code
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops.int4 import NIBBLES, TOP_CODE

_MOST_DIRECT_ROWS = 3
_PREFETCH_WORDS = 1024
#: A mask leaves each nibble of half a word where it is, which multiplies its code by this.
_PLACE_VALUES = (1, 16, 256, 4096)
#: If a group's factors add up to this, its weights are expanded first. Otherwise the separate sums
#: for its codes and for its offset might be infinities that cancel.
_HUGE_FACTOR = 2.0**100


class Int4Tiling(Tiling):
    """Products with words of `lanes` lanes. A panel of words expands to a group of float32 panels.

    A block has up to `block_depth` steps of the depth, and begins where a group of codes does.
    """

    def __init__(
        self, kernel: Kernel, rows: Size, group_size: int, lanes: int, block_depth: int
    ) -> None:
        assert block_depth % group_size == 0
        super().__init__(kernel.target, rows, DType.float32, DType.float32, 2 * lanes)
        self.group_size, self._lanes = group_size, lanes
        self._scratch = kernel.scratch(DType.float32, block_depth * self.group_width)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        """The panel that begins at `column`, and its vector at which the group of `row` begins."""
        vector = row // self.group_size * (self.group_size + NIBBLES)
        return column // self.group_width, vector

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        assert isinstance(block.left, Matrix)
        name, width = f"int4_{self.group_size}x{self._lanes}", self.group_width
        fewest, most = dims.bounds(self.rows)
        direct_rows = _MOST_DIRECT_ROWS if fewest <= _MOST_DIRECT_ROWS else 0
        with b.loop(0, block.columns, width) as column:
            words = block.panels.row(column // width)
            product = Matrix(block.product.start + column, block.product.stride)
            if direct_rows:
                with b.when(block.rows <= direct_rows), b.loop(0, block.rows) as row:
                    operands = block.depth, block.left.row(row), words, product.row(row)
                    b.call_routine(f"row_{name}", self._multiply_row, *operands, block.accumulate)
            if most > _MOST_DIRECT_ROWS:
                with b.when(block.rows > direct_rows):
                    b.call_routine(
                        f"expand_{name}", self._expand, block.depth, words, self._scratch
                    )
                    panels = Matrix(self._scratch, block.depth * self.width)
                    columns = (block.columns - column).minimum(width)
                    part = block._replace(columns=columns, panels=panels, product=product)
                    super().multiply(b, part)

    def _group(self, words: Ptr, first_row: Val) -> Ptr:
        """The words of the group that begins at `first_row`: its codes, then its scales."""
        words_per_group = (self.group_size + NIBBLES) * self._lanes
        return words + first_row // self.group_size * words_per_group

    def _codes(self, group: Ptr, row: Val) -> list[Val]:
        """The eight vectors of one row, each times its place value."""
        place = group + row * self._lanes
        (place + _PREFETCH_WORDS).prefetch()
        word = place.load(self._lanes)
        masks = [TOP_CODE * value for value in _PLACE_VALUES]
        masked = [half & mask for half in (word, word >> 16) for mask in masks]
        return [codes.to(DType.float32) for codes in masked]

    def _scale_and_offset(self, group: Ptr, nibble: int) -> tuple[Val, Val]:
        """The scales and offsets for one vector of `_codes`."""
        place = group + (self.group_size + nibble) * self._lanes
        (place + _PREFETCH_WORDS).prefetch()
        word = place.load(self._lanes)
        # The upper half of a word is the scale in bfloat16, and the lower half is the offset.
        scale = (word & ~0xFFFF).bitcast(DType.float32)
        value = _PLACE_VALUES[nibble % len(_PLACE_VALUES)]
        return scale * (1 / value), (word << 16).bitcast(DType.float32)

    def _multiply_row(
        self, b: Builder, depth: Val, factors: Ptr, words: Ptr, product: Ptr, accumulate: Val
    ) -> None:
        """For each group, `product += scale * sum(factor * code) + offset * sum(factor)`."""
        lanes, zero = self._lanes, b.constant(0, DType.float32, self._lanes)
        places = [product + nibble * lanes for nibble in range(NIBBLES)]
        with b.when(~accumulate):
            for place in places:
                place.store(zero)
        with b.loop(0, depth, self.group_size) as first:
            group = self._group(words, first)

            def step(row: Val, carried: list[Val]) -> list[Val]:
                *sums, factor_sum = carried
                factor = (factors + first)[row].spread(lanes)
                pairs = zip(self._codes(group, row), sums, strict=True)
                sums = [b.fma(factor, codes, total) for codes, total in pairs]
                return [*sums, factor_sum + factor]

            count = (depth - first).minimum(self.group_size)
            *sums, factor_sum = b.fold(0, count, [zero] * (NIBBLES + 1), step)
            is_ordinary = abs(factor_sum.lane(0)) < _HUGE_FACTOR
            with b.when(is_ordinary):
                for nibble, (total, place) in enumerate(zip(sums, places, strict=True)):
                    scale, offset = self._scale_and_offset(group, nibble)
                    place.store(place.load(lanes) + b.fma(total, scale, factor_sum * offset))
            with b.when(~is_ordinary), b.loop(0, count) as row:
                factor = (factors + first)[row].spread(lanes)
                for nibble, codes in enumerate(self._codes(group, row)):
                    weights = b.fma(codes, *self._scale_and_offset(group, nibble))
                    places[nibble].store(b.fma(factor, weights, places[nibble].load(lanes)))

    def _expand(self, b: Builder, depth: Val, words: Ptr, scratch: Ptr) -> None:
        lanes, width = self._lanes, self.width
        with b.loop(0, depth, self.group_size) as first:
            group, count = self._group(words, first), (depth - first).minimum(self.group_size)
            # One float32 panel at a time leaves registers for its scales and offsets.
            for column in range(0, NIBBLES * lanes, width):
                panel = scratch + depth * column + first * width
                nibbles = range(column // lanes, (column + width) // lanes)
                scalings = [self._scale_and_offset(group, nibble) for nibble in nibbles]
                with b.loop(0, count) as row:
                    codes = self._codes(group, row)[nibbles.start : nibbles.stop]
                    for i, (code, scaling) in enumerate(zip(codes, scalings, strict=True)):
                        (panel + row * width + i * lanes).store(b.fma(code, *scaling))


def emit_quantize_int4(kernel: Kernel, node: Node) -> None:
    """A task makes one panel, and each lane works on one column."""
    assert isinstance(node.op, ops.QuantizeInt4)
    b, size, lanes = kernel.builder, node.op.group_size, node.op.lanes
    (source,), shape, width = node.inputs, node.output.shape, NIBBLES * lanes
    *batch, panel = kernel.split_into_tasks(*shape[:-2])
    matrix = Operand(kernel, source, source.dtype, lambda row, column: (*batch, row, column))
    depth, scratch = source.shape[-2], kernel.scratch(DType.float32, size * width)
    columns = kernel.block(source.shape[-1], width, panel)
    group_count = dims.ceil_divide(depth, size)
    name, encode = f"quantize_int4_{size}x{lanes}", partial(_encode, size, lanes)
    scratch.fill(0, size * width, b.constant(0, DType.float32, lanes))  # This pads the last panel.
    with b.loop(0, kernel.value(group_count)) as counter:
        group = kernel.variable(group_count, counter)
        rows = kernel.block(depth, size, group)
        matrix.copy_panels(rows, columns, scratch, size, lanes)
        words = kernel.address(node.output, (*batch, panel, group * (size + NIBBLES), 0))
        b.call_routine(name, encode, scratch, kernel.value(rows.length), words)


def _encode(size: int, lanes: int, b: Builder, group: Ptr, count: Val, words: Ptr) -> None:
    """Turns `group`, which is `[8, size, lanes]`, into words. Only `count` of its rows are real."""
    end = count * lanes
    words.fill(0, size * lanes, b.constant(0, DType.int32, lanes))
    with b.loop(0, NIBBLES) as nibble:
        weights = group + nibble * (size * lanes)
        scale, offset = fit_line(b, weights, count, size, lanes)
        both = scale.bitcast(DType.uint32) | (offset.bitcast(DType.uint32) >> 16)
        (words + (nibble + size) * lanes).store(both.bitcast(DType.int32))
        with b.loop(0, end, lanes) as i:
            code = nearest_code(((weights + i).load(lanes) - offset) / scale).to(DType.int32)
            word, shift = words + i, (nibble * 4).to(DType.int32)
            word.store(word.load(lanes) | (code << shift))
