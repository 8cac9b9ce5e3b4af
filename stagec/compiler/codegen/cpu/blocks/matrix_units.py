"""Multiplies rounded rows by expanded panels with AMX, or with the i8mm of AArch64.

Both take signed codes, so the format's zero is taken off the expansion once, and not off each sum.
They scale the same sums in the same order as the tiles of `integers.py`, and give the same bits.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import amx, amx_groups, row_pairs
from stagec.compiler.codegen.cpu.blocks.integers import Expanded, IntegerTiling
from stagec.compiler.codegen.cpu.blocks.layout import HALVES, Group
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct
from stagec.compiler.passes import dots
from stagec.ir import dims, ops
from stagec.ir.block_formats import STEP
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType


def integer_tiling(
    kernel: Kernel, rows: Size, op: ops.BlockMatMul, block_groups: int
) -> IntegerTiling:
    """The fastest tiles that the target has for `rows` rows."""
    if op.instruction == "sdot" and dots.has_row_pairs(kernel.target):
        return _PairTiling(kernel, rows, op, block_groups)
    fewest = amx_groups.fewest_rows(op.blocks.group_size // STEP)
    has_amx = op.instruction == "vpdpbusd" and amx.serves(kernel.target, DType.int8)
    if has_amx and fewest is not None and dims.bounds(rows)[1] >= fewest:
        return _AmxTiling(kernel, rows, op, block_groups, fewest)
    return IntegerTiling(kernel, rows, op, block_groups)


def _centered(codes: Val, zero: int) -> Val:
    """Words of `code - zero`, as signed bytes."""
    b = codes.builder
    return b.reinterpret(b.reinterpret(codes, DType.uint8) - zero, DType.int32) if zero else codes


class _Finished(Expanded):
    """A group that the running routine does not write, so that all rows can share its fields."""

    def field(self, field: int, half: int) -> Val:
        place = self.vector(self.steps + field, half).cast(DType.float32)
        return place.load(self.lanes, constant=True)


class _AmxTiling(IntegerTiling):
    has_matrix_unit = True

    def __init__(
        self, kernel: Kernel, rows: Size, op: ops.BlockMatMul, block_groups: int, fewest: int
    ) -> None:
        super().__init__(kernel, rows, op, block_groups)
        self.height, self._has_few_rows = amx.BAND, kernel.indexer.is_negative(rows - fewest)
        self._vectors = IntegerTiling(kernel, dims.minimum(rows, fewest - 1), op, block_groups)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        few, many = self._vectors.multiply, super().multiply
        b.branch(self._has_few_rows, partial(few, b, block), partial(many, b, block))

    def _multiply_expanded(
        self, b: Builder, rows: Val, groups: Val, left: Matrix, packed: Matrix, product: Matrix
    ) -> None:
        name, scratch = self.op.format, self._scratch
        if self.format.zero:
            b.call_routine(f"center_{name}", self._center, groups, scratch)
        b.call_routine(f"amx_{name}", self._bands, rows, groups, left, scratch, packed, product)

    def _center(self, b: Builder, groups: Val, scratch: Ptr) -> None:
        with b.loop(0, groups) as number:
            group = self.expanded(scratch, number)
            for place in (group.vector(step, i) for step in range(self.steps) for i in HALVES):
                place.store(_centered(place.load(self.lanes), self.format.zero))

    def _bands(
        self,
        b: Builder,
        rows: Val,
        groups: Val,
        left: Matrix,
        scratch: Ptr,
        packed: Matrix,
        product: Matrix,
    ) -> None:
        (part,), steps = self._parts, amx_groups.steps_at_once(self.steps)

        def group_at(first: Val, number: Val) -> amx_groups.Group:
            group = _Finished(*self.expanded(scratch, number))
            return amx_groups.Group(
                Matrix(left.row(first) + number * self.op.group_length, left.stride),
                Matrix(group.start, b.index(self.width)),
                lambda row, half, sums, total: self.add_scaled(group, half, part, row, sums, total),
                lambda: Group(self.format, self.lanes, packed.start, number).fetch(packed.stride),
            )

        with amx.each_band(rows, steps, DType.int8, DType.int8) as (first, band):
            own_groups, sums = partial(group_at, first), product.from_row(first)
            amx_groups.add_groups(band, groups, self.steps, own_groups, sums, len(HALVES))


class _PairTiling(IntegerTiling):
    """In its expansion, the four vectors of two steps each have both steps of two columns."""

    def _expand(self, b: Builder, groups: Val, panel: Ptr, scratch: Ptr) -> None:
        super()._expand(b, groups, panel, scratch)
        (part,) = self._parts
        with b.loop(0, groups) as number:
            for step in range(0, self.steps, 2):
                places = self._vectors(self.expanded(scratch, number), b.index(step))
                words = [_centered(place.load(self.lanes), part.zero) for place in places]
                zipped = [
                    words[half].shuffle(words[half + 2], [i, i + 4, i + 1, i + 5])
                    for half in HALVES
                    for i in (0, 2)
                ]
                for place, vector in zip(places, zipped, strict=True):
                    place.store(vector)

    @staticmethod
    def _vectors(group: Expanded, step: Val) -> list[Ptr]:
        return [group.vector(step + i, half) for i in range(2) for half in HALVES]

    def _add_group(self, group: Group | Expanded, rows: list[Ptr], lines: list[Ptr]) -> None:
        if isinstance(group, Group):
            super()._add_group(group, rows, lines)
            return
        (part,), finished = self._parts, _Finished(*group)

        def columns(step: Val) -> list[Val]:
            return [place.load(self.lanes) for place in self._vectors(finished, step * 2)]

        sums = row_pairs.sum_group(rows, self.steps // 2, columns, self.width)
        for row, line, vectors in zip(rows, lines, sums, strict=True):
            for half, own in enumerate(vectors):
                place = line + half * self.lanes
                place.store(self.add_scaled(finished, half, part, row, own, place.load(self.lanes)))
