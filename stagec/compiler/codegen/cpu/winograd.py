"""The generator of Winograd convolutions, with their epilogues.

A task owns a block of 2x2 output tiles and a block of filters. It transforms the 4x4 input patch of
each tile into 16 planes, multiplies each plane with its own packed matrix, and transforms the 16
products back into the tile.

The transforms add and subtract neighboring pixels, whatever their weights. So an output is summed
directly if it is not finite, or if one pixel of its patch dwarfs another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.grid import Cut, own_block
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.compiler.codegen.math.floats import is_finite
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

_PLANES = 16
#: The most and the fewest tiles of a task. Each task reads all the weights of its filters.
_BLOCK_TILES, _FEWEST_TILES = 60, 24
_BLOCK_FILTERS = 128
#: Planes are a cache line further apart than their size, so that they fall into different sets.
_PLANE_GAP = 16
#: The transforms' rounding errors grow with the largest pixel, and swamp one this much smaller.
_WIDEST_RANGE = 256


def emit_winograd(kernel: Kernel, node: Node) -> None:
    _Winograd(kernel, node).emit()


def _patch_line(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    """The input transform, `B^T x`, of one row or column."""
    return [a - c, b + c, c - b, b - d]


def _product_line(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    """The output transform, `A^T x`, of one row or column."""
    return [a + b + c, b - c - d]


def _along_both_axes(line: Callable[..., list[Val]], square: Sequence[Val]) -> list[Val]:
    """Applies `line` to the rows of a 4x4 square, and then to the columns of the result."""
    rows = [line(*square[start : start + 4]) for start in range(0, _PLANES, 4)]
    columns = [line(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


class _Winograd:
    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node = kernel, node
        self.x, self.panels, self.taps = node.inputs
        batch, height, width, filters = node.output.shape
        self.panel_count, self.channels, panel_width = map(int, self.panels.shape[1:])
        self.grid = batch, dims.ceil_divide(height, 2), dims.ceil_divide(width, 2)
        tile_count = dims.product(self.grid)
        self.tiling = Tiling(kernel.target, tile_count, DType.float32, DType.float32, panel_width)
        most_filters = min(int(filters), _BLOCK_FILTERS)
        self.block_filters = int(dims.round_up(most_filters, self.tiling.group_width))
        height = self.tiling.height
        block_tiles = int(dims.round_up(_BLOCK_TILES, height))
        _, self.tiles, self.filters = own_block(
            kernel,
            (),
            Cut(tile_count, height, _FEWEST_TILES, block_tiles),
            Cut(filters, panel_width, panel_width, self.block_filters),
        )

        most_tiles = int(min(block_tiles, dims.bounds(tile_count)[1]))
        self.row = int(dims.round_up(self.channels, kernel.width))
        self.input_plane = most_tiles * self.row + _PLANE_GAP
        self.product_plane = most_tiles * self.block_filters + _PLANE_GAP
        self.inputs = kernel.scratch(DType.float32, _PLANES * self.input_plane)
        self.products = kernel.scratch(DType.float32, _PLANES * self.product_plane)
        self.outputs = kernel.scratch(DType.float32, 4 * self.block_filters)
        #: For each tile, whether one pixel of its patch dwarfs another.
        self.is_uneven = kernel.scratch(DType.bool, most_tiles)

    def emit(self) -> None:
        kernel, b, value = self.kernel, self.kernel.builder, self.kernel.value
        with kernel.each(self.tiles) as tile:
            self._transform_patch(tile)
        with b.loop(0, _PLANES) as plane:
            sizes = value(self.tiles.length), value(self.filters.length), value(self.channels)
            panel_size = value(self.channels * self.tiling.width)
            left = Matrix(self.inputs + plane * self.input_plane, value(self.row))
            panels = Matrix(self._weights(self.panels, plane, self.filters.start), panel_size)
            product = Matrix(self.products + plane * self.product_plane, value(self.block_filters))
            accumulate = b.constant(False, DType.bool)
            self.tiling.multiply(b, BlockProduct(*sizes, left, panels, product, accumulate))
        with kernel.each(self.tiles) as tile:
            self._finish_tile(tile)

    def _weights(self, planes: Value, plane: Val, column: Size) -> Ptr:
        """The weight of the first channel, for one plane and filter."""
        value, width = self.kernel.value, self.tiling.width
        panel = plane * self.panel_count + value(column // width)
        start = self.kernel.memory[planes] + panel * (self.channels * width)
        return start + value(column % width)

    def _corner(self, tile: Size) -> Index:
        """The image, row and column of a tile's first output, and of its patch's first input."""
        image, row, column = self.kernel.unflatten(tile, self.grid)
        return image, row * 2, column * 2

    def _copy_pixel(self, image: Size, row: Size, column: Size, scratch: Ptr) -> Val:
        """Copies a pixel's channels, and gives their largest magnitude.

        Past the edge, for unused outputs, the edge repeats.
        """
        kernel, extents = self.kernel, self.x.shape[1:3]
        place = [
            kernel.bind(dims.minimum(at, extent - 1), extent)
            for at, extent in zip((row, column), extents, strict=True)
        ]

        def copy(lanes: Lanes, peaks: Val) -> Val:
            vector = kernel.elements.at(self.x, (image, *place, lanes.position), lanes.mask)
            lanes.store(scratch, vector)
            # The bits of magnitudes have their order, and compare in one instruction.
            magnitude = vector.bitcast(DType.int32) & DType.int32.highest
            return peaks.maximum(lanes.masked(magnitude, 0))

        zeros = kernel.builder.constant(0, DType.int32, kernel.width)
        peaks = kernel.accumulate(self.channels, kernel.width, zeros, copy)
        return peaks.fold(Val.maximum)

    def _transform_patch(self, tile: Size) -> None:
        kernel, (image, top, left) = self.kernel, self._corner(tile)
        first = kernel.pointer(self.inputs, (tile - self.tiles.start) * self.row)
        b, peaks = kernel.builder, kernel.builder.stack(DType.int32, _PLANES)
        with kernel.each(4) as i, kernel.each(4) as j:
            plane = j + i * 4
            scratch = kernel.pointer(first, plane * self.input_plane)
            peak = self._copy_pixel(image, top + i, left + j, scratch)
            kernel.pointer(peaks, plane).store(peak)
        bits = peaks.load(_PLANES)
        limit = bits.fold(Val.maximum).bitcast(DType.float32) * (1 / _WIDEST_RANGE)
        is_dwarfed = (bits > 0) & (bits.bitcast(DType.float32) < limit)
        self._flag(tile).store(is_dwarfed.any())
        with b.loop(0, self.row, kernel.width) as channel:
            places = [first + channel + plane * self.input_plane for plane in range(_PLANES)]
            patch = [place.load(kernel.width) for place in places]
            for place, vector in zip(places, _along_both_axes(_patch_line, patch), strict=True):
                place.store(vector)

    def _flag(self, tile: Size) -> Ptr:
        return self.kernel.pointer(self.is_uneven, tile - self.tiles.start)

    def _finish_tile(self, tile: Size) -> None:
        kernel, b, (image, top, left) = self.kernel, self.kernel.builder, self._corner(tile)
        first = kernel.pointer(self.products, (tile - self.tiles.start) * self.block_filters)

        def transform(offset: Val, carried: list[Val]) -> list[Val]:
            products = [
                (first + offset + plane * self.product_plane).load(kernel.width)
                for plane in range(_PLANES)
            ]
            outputs = _along_both_axes(_product_line, products)
            for position, vector in enumerate(outputs):
                (self.outputs + offset + position * self.block_filters).store(vector)
            return [carried[0] + ((outputs[0] + outputs[1]) + (outputs[2] + outputs[3]))]

        zeros = b.constant(0, DType.float32, kernel.width)
        (total,) = b.fold(0, kernel.value(self.filters.length), [zeros], transform, kernel.width)
        height, width = self.node.output.shape[1:3]
        rows = Span(height, top, dims.minimum(top + 2, height))
        columns = Span(width, left, dims.minimum(left + 2, width))
        with kernel.each(rows) as row, kernel.each(columns) as column:
            position = column - left + (row - top) * 2
            results = kernel.pointer(self.outputs, position * self.block_filters)
            is_not_finite = (total - total).ne(0).any()
            is_uneven = self._flag(tile).load()
            with b.when(is_not_finite | is_uneven):
                sums = self._sum_directly(image, row, column)
                # Each filter chooses for itself, whichever others happen to share its task.
                with b.loop(0, kernel.value(self.filters.length), kernel.width) as offset:
                    fast, direct = ((x + offset).load(kernel.width) for x in (results, sums))
                    (results + offset).store((is_finite(fast) & ~is_uneven).select(fast, direct))

            def write(lanes: Lanes) -> None:
                index = image, row, column, lanes.position
                kernel.write_from(self.node, index, lanes.load(results), lanes.mask)

            kernel.sweep(self.filters, kernel.width, write)

    def _sum_directly(self, image: Size, row: Size, column: Size) -> Ptr:
        """One pixel by the plain sum."""
        results = self.kernel.scratch(DType.float32, self.block_filters)
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        pixel = kernel.scratch(DType.float32, self.row)
        with kernel.each(3) as i, kernel.each(3) as j:
            self._copy_pixel(image, row + i, column + j, pixel)
            tap = kernel.value(j + i * 3)

            def add_tap(lanes: Lanes) -> None:
                place = lanes.address_in(results)
                taps = self._weights(self.taps, tap, self.filters.start + lanes.offset)

                def add(channel: Val, total: list[Val]) -> list[Val]:
                    weight = (taps + channel * self.tiling.width).load(width)
                    return [b.fma(pixel[channel], weight, total[0])]

                earlier = (tap > 0).select(place.load(width), 0)
                place.store(b.fold(0, self.channels, [earlier], add)[0])

            kernel.sweep(self.filters, width, add_tap)
        return results
