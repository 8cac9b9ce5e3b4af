"""The generator of Winograd convolutions of 8-bit integers, whose sums are exact.

The transforms of the pixels and of the filters fit 16 bits, so `pmaddwd` multiplies them. A task
transforms its own filters, a panel at a time. That costs little, and the weights keep their size.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.dots import DotTiling
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.winograd import (
    PLANES,
    Winograd,
    along_both_axes,
    grid_of,
    plane_size,
)
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.runtime.target import CpuTarget

_TAPS = 9


def emit_integer_winograd(kernel: Kernel, node: Node) -> None:
    _IntegerWinograd(kernel, node).emit()


def _filter_line(a: Val, b: Val, c: Val) -> list[Val]:
    """The filter transform of one row or column, with its two middle numbers doubled."""
    return [a, a + c + b, a + c - b, c]


def _product_line(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    """The output transform, which halves those again. Their sum and their difference are even."""
    return [a + ((b + c) >> 1), ((b - c) >> 1) - d]


class _TransformTiling(DotTiling):
    """Products with a single panel, whose numbers have 16 bits."""

    def __init__(self, target: CpuTarget, rows: Size, width: int) -> None:
        super().__init__(target, rows, "pmaddwd", width)
        self.stored, self.group_width = DType.int32, width

    def _panels_for(self, height: int) -> int:
        return 1


class _IntegerWinograd(Winograd):
    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.taps = node.inputs[1]
        count, width = dims.product(grid_of(node)), int(self.taps.shape[3]) // 2
        super().__init__(kernel, node, _TransformTiling(kernel.target, count, width))

    def _copy_patch(self, tile: Size) -> None:
        with self._each_input(tile) as (_, pixel, scratch):

            def copy(lanes: Lanes) -> None:
                codes = self.kernel.elements.at(self.x, (*pixel, lanes.position), lanes.mask)
                lanes.store(scratch, codes.to(DType.int16))

            self.kernel.sweep(self.channels, self.lanes, copy)

    def _multiply_planes(self) -> None:
        kernel, b, width, filters = (
            self.kernel,
            self.kernel.builder,
            self.tiling.width,
            self.filters,
        )
        _, count, steps, _ = map(int, self.taps.shape)
        size = 2 * steps * width
        stride = plane_size(DType.int16, size)
        transforms = kernel.scratch(DType.int16, PLANES * stride)
        panels = Span(count, filters.start // width, dims.ceil_divide(filters.stop, width))
        with kernel.each(panels) as panel:
            first = kernel.address(self.taps, (0, panel, 0, 0))
            with b.loop(0, size, self.lanes) as i:
                places = [first + i + tap * count * size for tap in range(_TAPS)]
                taps = [place.load(self.lanes).to(DType.int16) for place in places]
                for number, vector in enumerate(along_both_axes(_filter_line, taps)):
                    (transforms + i + number * stride).store(vector)
            columns = Span(count * width, panel * width, panel * width + width)
            with b.loop(0, PLANES) as plane:
                transformed = Matrix(transforms + plane * stride, b.index(0))
                self._multiply_plane(plane, 2 * steps, transformed, columns)

    def _finish_tile(self, tile: Size) -> None:
        kernel = self.kernel
        with kernel.builder.loop(0, kernel.value(self.filters.length), kernel.width) as offset:
            self._transform_products(_product_line, tile, offset)
        self._write_outputs(tile)
