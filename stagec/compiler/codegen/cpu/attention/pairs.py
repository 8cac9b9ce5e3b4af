"""The two products of attention in bfloat16, by instructions that take their terms in pairs."""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.attention.products import Products
from stagec.compiler.codegen.cpu.dot_tilings import dot_tiling
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import Tiling
from stagec.compiler.codegen.math.conversions import round_to
from stagec.compiler.codegen.math.floats import bits_of
from stagec.compiler.passes.bfloat16 import holds_bfloat16
from stagec.compiler.passes.packing import panel_width
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: Half of a bfloat16's last place, in the bits of a float32.
_HALF_PLACE = 1 << 15


class PairedProducts(Products):
    """Rounds the operands as it copies them. Each is then the upper half of its float32."""

    @staticmethod
    def tiling_for(kernel: Kernel, node: Node) -> Tiling:
        assert isinstance(node.op, ops.DotAttention)
        width = panel_width(kernel.target, node.output.dtype)
        return dot_tiling(kernel, node.output.shape[-2], node.op.instruction, width)

    def as_factors(self, weights: Val) -> Val:
        """Ties round up. A NaN may be lost, but it reaches the result through the total."""
        return _upper_halves(bits_of(weights) + _HALF_PLACE)

    def _copy_rows(self, matrix: Operand, rows: Span, scratch: Ptr, stride: Size) -> Matrix:
        kernel = self.kernel

        def copy(row: Size, lanes: Lanes) -> None:
            line = kernel.pointer(scratch, (row - rows.start) * stride)
            lanes.store(line, _upper_halves(_bits_at(matrix, row, lanes)))

        with kernel.each(rows) as row:
            kernel.sweep(self.head, kernel.width, partial(copy, row))
        return Matrix(scratch, kernel.value(stride))

    def _copy_panels(
        self, matrix: Operand, rows: Span, columns: Span, scratch: Ptr, height: Size
    ) -> None:
        """Two rows make one row of words. A last single row is paired with zeros."""
        kernel, width, words = self.kernel, self.tiling.width, scratch.cast(DType.uint32)
        start, last = kernel.value(rows.start), kernel.value(rows.stop - 1)

        def copy(step: Size, lanes: Lanes) -> None:
            first = start + kernel.value(step) * 2
            pair = (kernel.variable(rows.extent, x) for x in (first, (first + 1).minimum(last)))
            low, high = (_bits_at(matrix, row, lanes) for row in pair)
            place = kernel.pointer(words, lanes.offset * (height // 2), step * width)
            place.store((low >> 16) | (first < last).select(high, 0))

        steps = Span(dims.ceil_divide(rows.extent, 2), 0, dims.ceil_divide(rows.length, 2))
        with kernel.each(steps) as step:
            kernel.sweep(columns, width, partial(copy, step))


def _bits_at(matrix: Operand, row: Size, lanes: Lanes) -> Val:
    """The bits of a rounded vector of float32, with zeros after the end of the row."""
    vector = matrix.at(row, lanes.position, lanes.mask).spread(lanes.width)
    if not holds_bfloat16(matrix.value):
        vector = round_to(vector, DType.bfloat16)
    return bits_of(lanes.masked(vector, 0))


def _upper_halves(bits: Val) -> Val:
    halves = bits.builder.reinterpret(bits, DType.uint16)
    return halves.shuffle(halves, list(range(1, halves.lanes, 2))).bitcast(DType.bfloat16)
