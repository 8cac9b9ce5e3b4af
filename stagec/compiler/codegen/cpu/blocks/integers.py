"""Multiplies rows that are rounded in groups by panels in a block format, as integers.

A tile sums one group in registers. It then scales those sums, and adds them to its part of the
product, which stays in the first cache. A few rows decode the panels as they go. For more rows a
panel is first expanded, to a byte for each code and a float32 for each scale and offset.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import dots
from stagec.compiler.codegen.cpu.blocks.layout import (
    CHUNK_STEPS,
    HALVES,
    OFFSET,
    SCALE,
    Group,
    in_each_byte,
)
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import ROW_AHEAD, BlockProduct, Tiling
from stagec.ir import dims, ops
from stagec.ir.block_formats import STEP, BlockFormat
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.rounding import INT8_MAX
from stagec.runtime.target import CpuTarget, enabled_features

#: Up to so many rows decode the panels as they go, in tiles of this height.
_MOST_DIRECT_ROWS, _DIRECT_HEIGHT = 4, 2
_SIGNS = 0x80808080 - (1 << 32)
_TWO_ONES = 0x0001_0001
#: Adds the words of both halves of a step to the sums.
_AddStep: TypeAlias = Callable[[Val, list[Val], list[Val]], list[Val]]


class Part(NamedTuple):
    """Some `steps` of a group that are summed in one go, as `codes - zero`.

    With a `nibble`, only the four bits from that one on count as the code.
    """

    steps: range
    zero: int
    nibble: int | None = None


def _parts(format: BlockFormat, instruction: str) -> list[Part]:
    """`pmaddubsw` sums in 16 bits. Those may wrap around on the way, if the whole part fits."""
    steps = range(format.group_size // STEP)
    if instruction != "pmaddubsw":
        return [Part(steps, 0 if instruction == "sdot" and format.bits == 8 else format.zero)]
    if format.bits == 8:
        zero = format.zero >> 4 if len(steps) <= _most_steps(16) else 0
        return [*_runs(steps, 16, 0, 0), *_runs(steps, 16, zero, 4)]
    if format.zero and len(steps) <= _most_steps(format.zero):
        return [Part(steps, format.zero)]
    return _runs(steps, 1 << format.bits, 0, None)


def _most_steps(magnitude: int) -> int:
    """The steps whose products with codes of this `magnitude` surely fit 16 bits."""
    return int(DType.int16.highest) // (2 * INT8_MAX * magnitude)


def _runs(steps: range, magnitude: int, zero: int, nibble: int | None) -> list[Part]:
    most = _most_steps(magnitude)
    return [Part(steps[first : first + most], zero, nibble) for first in steps[::most]]


class Expanded(NamedTuple):
    """A group after its expansion: the two vectors of each step, and then those of each field."""

    start: Ptr
    steps: int
    lanes: int

    def vector(self, pair: Val | int, half: int) -> Ptr:
        return self.start + pair * (2 * self.lanes) + half * self.lanes

    def field(self, field: int, half: int) -> Val:
        return self.vector(self.steps + field, half).cast(DType.float32).load(self.lanes)


class IntegerTiling(Tiling):
    """Products of `rows` rows of words, in blocks of up to `block_groups` groups.

    One panel is expanded at a time, and so cheaply that tasks may be as small as for any other.
    """

    def __init__(self, kernel: Kernel, rows: Size, op: ops.BlockMatMul, block_groups: int) -> None:
        super().__init__(kernel.target, rows, DType.float32, DType.int32, 2 * kernel.width)
        assert op.instruction is not None
        self.op, self.format, self.instruction = op, op.blocks, op.instruction
        self.factors, self.lanes = DType.int32, kernel.width
        self.steps = self.format.group_size // STEP
        self._parts = _parts(self.format, op.instruction)
        #: A group that is summed in several runs has its zero taken off as a float.
        self._has_zero_left = self.format.zero != 0 and len(self._parts[0].steps) < self.steps
        self._expanded_words = (self.steps + self.format.fields) * self.width
        self._scratch = kernel.scratch(DType.int32, block_groups * self._expanded_words)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        block = row // (self.op.group_length * self.format.groups)
        return column // self.width, block * self.format.vectors(self.format.span)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        assert isinstance(block.left, Matrix)
        left, name = block.left, f"{self.op.format}x{self.lanes}_{self.instruction}"
        groups, (fewest, most) = block.depth // self.op.group_length, dims.bounds(self.rows)
        count = block.columns.ceil_divide(self.width)
        with b.when(~block.accumulate), b.loop(0, block.rows) as row:
            block.product.row(row).fill(
                0, count * self.width, b.constant(0, self.dtype, self.width)
            )
        direct_rows = _MOST_DIRECT_ROWS if fewest <= _MOST_DIRECT_ROWS else 0

        def run_direct(height: int, row: Val) -> None:
            operands = groups, count, left.from_row(row), block.panels, block.product.from_row(row)
            b.call_routine(f"rows_{name}_{height}", partial(self._direct_tile, height), *operands)

        if direct_rows:
            with b.when(block.rows <= direct_rows):
                self._each_tile(block.rows, _DIRECT_HEIGHT, run_direct)
        if most > _MOST_DIRECT_ROWS:
            with b.when(block.rows > direct_rows), b.loop(0, count) as panel:
                packed = block.panels.from_row(panel)
                b.call_routine(f"expand_{name}", self._expand, groups, packed.start, self._scratch)
                product = Matrix(block.product.start + panel * self.width, block.product.stride)
                self._multiply_expanded(b, block.rows, groups, left, packed, product)

    def _each_tile(self, rows: Val, tallest: int, run: Callable[[int, Val], None]) -> None:
        """Covers the rows with the `tallest` tiles, and then with the shorter ones they need."""
        b, leftover, most = rows.builder, rows % tallest, dims.bounds(self.rows)[1]
        if tallest <= most:
            with b.loop(0, rows - leftover, tallest) as row:
                run(tallest, row)
        for height in (4, 2, 1):
            is_needed = not isinstance(self.rows, int) or self.rows % tallest & height
            if is_needed and height < tallest and height <= most:
                with b.when((leftover & height).ne(0)):
                    run(height, rows - (leftover & (2 * height - 1)))

    def _direct_tile(
        self,
        height: int,
        b: Builder,
        groups: Val,
        count: Val,
        left: Matrix,
        panels: Matrix,
        product: Matrix,
    ) -> None:
        """It reads several panels side by side, since one stream does not keep memory busy."""
        together = self.group_width // self.width
        with b.loop(0, count, together) as first, b.loop(0, groups) as number:
            rows = [left.row(b.index(row)) + number * self.op.group_length for row in range(height)]
            with b.loop(first, (first + together).minimum(count)) as panel:
                group = Group(self.format, self.lanes, panels.row(panel), number)
                group.fetch(b.index(ROW_AHEAD // DType.uint32.itemsize))
                lines = [product.row(b.index(row)) + panel * self.width for row in range(height)]
                self._add_group(group, rows, lines)

    def _codes(self, group: Group, step: int, half: int) -> Val:
        """The words of a step, as the instruction takes them."""
        codes = group.codes(*divmod(step, CHUNK_STEPS), half)
        return codes ^ _SIGNS if self.instruction == "sdot" and self.format.bits == 8 else codes

    def expanded(self, scratch: Ptr, number: Val) -> Expanded:
        return Expanded(scratch + number * self._expanded_words, self.steps, self.lanes)

    def _expand(self, b: Builder, groups: Val, panel: Ptr, scratch: Ptr) -> None:
        with b.loop(0, groups) as number:
            group = Group(self.format, self.lanes, panel, number)
            target = self.expanded(scratch, number)
            for step in range(self.steps):
                for half in HALVES:
                    target.vector(step, half).store(self._codes(group, step, half))
            for field in range(self.format.fields):
                for half in HALVES:
                    bits = group.field(field, half).bitcast(DType.int32)
                    target.vector(self.steps + field, half).store(bits)

    def _multiply_expanded(
        self, b: Builder, rows: Val, groups: Val, left: Matrix, packed: Matrix, product: Matrix
    ) -> None:
        """Multiplies by the expansion of the first of the `packed` panels, and fetches the next."""

        def run_tile(height: int, row: Val) -> None:
            name = f"tile_{self.op.format}x{self.lanes}_{self.instruction}_{height}"
            operands = groups, left.from_row(row), self._scratch, packed, product.from_row(row)
            b.call_routine(name, partial(self._expanded_tile, height), *operands)

        self._each_tile(rows, self.height, run_tile)

    def _expanded_tile(
        self,
        height: int,
        b: Builder,
        groups: Val,
        left: Matrix,
        scratch: Ptr,
        packed: Matrix,
        product: Matrix,
    ) -> None:
        with b.loop(0, groups, runs=True) as number:
            Group(self.format, self.lanes, packed.start, number).fetch(packed.stride)
            first_row = left.start + number * self.op.group_length
            rows = [b.opaque(first_row + left.stride * row) for row in range(height)]
            lines = [product.row(b.index(row)) for row in range(height)]
            self._add_group(self.expanded(scratch, number), rows, lines)

    def _add_group(self, group: Group | Expanded, rows: list[Ptr], lines: list[Ptr]) -> None:
        """Adds a group of each of the `rows` to its line of the product."""
        for part in self._parts:

            def add_step(
                step: Val, words: list[Val], sums: list[Val], part: Part = part
            ) -> list[Val]:
                if part.nibble is not None:
                    words = [(x >> part.nibble) & in_each_byte(4) for x in words]
                factors, totals = ((row + step)[0].spread(self.lanes) for row in rows), iter(sums)
                return [self._add_products(x, y, next(totals)) for x in factors for y in words]

            starts = [self._start(row, part) for row in rows for _ in HALVES]
            sums = iter(self._fold(group, part.steps, starts, add_step))
            for row, line in zip(rows, lines, strict=True):
                for half in HALVES:
                    place = line + half * self.lanes
                    total = place.load(self.lanes)
                    place.store(self.add_scaled(group, half, part, row, next(sums), total))

    def _fold(
        self, group: Group | Expanded, steps: range, sums: list[Val], add: _AddStep
    ) -> list[Val]:
        b = sums[0].builder
        if isinstance(group, Group):  # Each step has shifts of its own.
            for step in steps:
                sums = add(b.index(step), [self._codes(group, step, half) for half in HALVES], sums)
            return sums
        # With plain additions, LLVM would regroup the sums of several steps, and spill.
        unroll = 1 if self.instruction == "pmaddubsw" else 2

        def turn(first: Val, sums: list[Val]) -> list[Val]:
            for step in (first + i for i in range(unroll)):
                sums = add(step, [group.vector(step, i).load(self.lanes) for i in HALVES], sums)
            return sums

        return b.fold(steps.start, steps.stop, sums, turn, unroll, runs=True)

    def _start(self, row: Ptr, part: Part) -> Val:
        """Where the sums of a row begin, so that they lack the part's `zero` times each factor."""
        b, total = row.builder, row[self.steps + 1].spread(self.lanes)
        total = b.reinterpret(total, DType.int16) if self.op.rounding.is_paired else total
        return total * -part.zero if part.zero else total.like(0)

    def _add_products(self, factors: Val, codes: Val, sums: Val) -> Val:
        if self.instruction == "pmaddubsw":
            return sums + _pmaddubsw(codes, factors)
        return dots.add_products(self.instruction, codes, factors, sums)

    def add_scaled(
        self, group: Group | Expanded, half: int, part: Part, row: Ptr, sums: Val, total: Val
    ) -> Val:
        """`total + row's scale * (scale * sums + offset * sum(row's codes))`."""
        b = row.builder

        def codes() -> Val:
            return self._as_floats(row[self.steps + 1].spread(self.lanes), 1)

        floats, is_first = self._as_floats(sums, 1 << (part.nibble or 0)), part is self._parts[0]
        if self._has_zero_left and is_first:
            floats = b.fma(codes(), -self.format.zero, floats)
        weighted = floats * group.field(SCALE, half)
        if self.format.has_offsets and is_first:
            weighted = b.fma(codes(), group.field(OFFSET, half), weighted)
        return b.fma(weighted, row.cast(DType.float32)[self.steps], total)

    def _as_floats(self, sums: Val, factor: int) -> Val:
        """Under `pmaddubsw`, each lane's two sums of 16 bits are added up, times the `factor`."""
        if self.op.rounding.is_paired:
            pairs = sums.builder.reinterpret(sums, DType.int32)
            factors = pairs.like(factor * _TWO_ONES)
            sums = dots.add_products("pmaddwd", pairs, factors, pairs.like(0))
        return sums.to(DType.float32)


def _pmaddubsw(unsigned: Val, signed: Val) -> Val:
    """The 16-bit sum of each two neighboring products of the bytes in these words."""
    b, (name, feature) = unsigned.builder, dots.INTRINSICS["pmaddubsw"][unsigned.lanes]
    assert isinstance(b.target, CpuTarget)
    if feature not in {None, *enabled_features(b.target.features)}:
        low, high = map(_pmaddubsw, unsigned.halves(), signed.halves())
        return low.shuffle(high, list(range(2 * low.lanes)))
    operands = [b.reinterpret(x, DType.int8) for x in (unsigned, signed)]
    return b.intrinsic(name, operands, DType.int16, 2 * unsigned.lanes)
