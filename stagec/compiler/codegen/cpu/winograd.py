"""The generator of Winograd convolutions, with their epilogues.

A task owns a block of 2x2 output tiles and a block of filters. It transforms the 4x4 input patch of
each tile into 16 planes, multiplies each plane with its own packed matrix, and transforms the 16
products back into the tile.

The transforms add and subtract neighboring pixels, whatever their weights. So an output is summed
directly if it is not finite, or if one pixel of its patch dwarfs another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import Span
from stagec.compiler.codegen.cpu.grid import Cut, own_block
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.compiler.codegen.math.floats import is_finite
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index

PLANES = 16
#: The most and the fewest tiles of a task. Each task reads all the weights of its filters.
_BLOCK_TILES, _FEWEST_TILES = 60, 24
_BLOCK_FILTERS = 128
#: The transforms' rounding errors grow with the largest pixel, and swamp one this much smaller.
_WIDEST_RANGE = 256


def emit_winograd(kernel: Kernel, node: Node) -> None:
    _FloatWinograd(kernel, node).emit()


def _patch_line(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    """The input transform, `B^T x`, of one row or column."""
    return [a - c, b + c, c - b, b - d]


def _product_line(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    """The output transform, `A^T x`, of one row or column."""
    return [a + b + c, b - c - d]


def along_both_axes(line: Callable[..., list[Val]], square: Sequence[Val]) -> list[Val]:
    """Applies `line` to the rows of a square, and then to the columns of the result."""
    side = math.isqrt(len(square))
    rows = [line(*square[start : start + side]) for start in range(0, len(square), side)]
    columns = [line(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def plane_size(dtype: DType, count: int) -> int:
    """Planes are a cache line further apart than their size, so they fall into different sets."""
    return count + CACHE_LINE // dtype.itemsize


class Winograd:
    """The task's block and its planes, for any dtype. The `tiling` multiplies a plane."""

    def __init__(self, kernel: Kernel, node: Node, tiling: Tiling) -> None:
        self.kernel, self.node, self.tiling, self.x = kernel, node, tiling, node.inputs[0]
        self.channels, filters = int(self.x.shape[3]), int(node.output.shape[3])
        self.block_filters = int(dims.round_up(min(filters, _BLOCK_FILTERS), tiling.group_width))
        block_tiles = int(dims.round_up(_BLOCK_TILES, tiling.height))
        _, self.tiles, self.filters = own_block(
            kernel,
            (),
            Cut(tiling.rows, tiling.height, _FEWEST_TILES, block_tiles),
            Cut(filters, tiling.width, tiling.width, self.block_filters),
        )

        self.most_tiles = int(min(block_tiles, dims.bounds(tiling.rows)[1]))
        #: The channels in a vector.
        self.lanes = kernel.target.vector_bytes // tiling.factors.itemsize
        self.row = int(dims.round_up(self.channels, self.lanes))
        self.input_plane = plane_size(tiling.factors, self.most_tiles * self.row)
        self.product_plane = plane_size(tiling.dtype, self.most_tiles * self.block_filters)
        self.inputs = kernel.scratch(tiling.factors, PLANES * self.input_plane)
        self.products = kernel.scratch(tiling.dtype, PLANES * self.product_plane)
        self.outputs = kernel.scratch(tiling.dtype, 4 * self.block_filters)

    def emit(self) -> None:
        with self.kernel.each(self.tiles) as tile:
            self._copy_patch(tile)
            self._transform_patch(tile)
        self._multiply_planes()
        with self.kernel.each(self.tiles) as tile:
            self._finish_tile(tile)

    def _copy_patch(self, tile: Size) -> None:
        """Puts each pixel of the tile's patch in its plane of the inputs."""
        raise NotImplementedError

    def _multiply_planes(self) -> None:
        raise NotImplementedError

    def _finish_tile(self, tile: Size) -> None:
        """Transforms the tile's products, and has `_write_outputs` write them."""
        raise NotImplementedError

    def _multiply_plane(self, plane: Val, depth: int, panels: Matrix, columns: Span) -> None:
        """Multiplies one plane of the inputs with the `panels` of some of the task's filters."""
        b, value = self.kernel.builder, self.kernel.value
        sizes = value(self.tiles.length), value(columns.length), value(depth)
        left = Matrix(self.inputs + plane * self.input_plane, value(self.row))
        sums = (
            self.products + plane * self.product_plane + value(columns.start - self.filters.start)
        )
        product, accumulate = Matrix(sums, value(self.block_filters)), b.constant(False, DType.bool)
        self.tiling.multiply(b, BlockProduct(*sizes, left, panels, product, accumulate))

    def _corner(self, tile: Size) -> Index:
        """The image, row and column of a tile's first output, and of its patch's first input."""
        image, row, column = self.kernel.unflatten(tile, grid_of(self.node))
        return image, row * 2, column * 2

    def _pixel(self, image: Size, row: Size, column: Size) -> Index:
        """The index of an input pixel. Past the edge, for unused outputs, the edge repeats."""
        places = zip((row, column), self.x.shape[1:3], strict=True)
        return image, *(self.kernel.bind(dims.minimum(at, size - 1), size) for at, size in places)

    @contextmanager
    def _each_input(self, tile: Size) -> Iterator[tuple[Size, Index, Ptr]]:
        """A loop over a patch. It gives each plane, its pixel, and the place of its channels."""
        kernel, (image, top, left) = self.kernel, self._corner(tile)
        first = kernel.pointer(self.inputs, (tile - self.tiles.start) * self.row)
        with kernel.each(4) as i, kernel.each(4) as j:
            plane, pixel = j + i * 4, self._pixel(image, top + i, left + j)
            yield plane, pixel, kernel.pointer(first, plane * self.input_plane)

    def _transform_patch(self, tile: Size) -> None:
        first = self.kernel.pointer(self.inputs, (tile - self.tiles.start) * self.row)
        with self.kernel.builder.loop(0, self.row, self.lanes) as channel:
            places = [first + channel + plane * self.input_plane for plane in range(PLANES)]
            patch = [place.load(self.lanes) for place in places]
            for place, vector in zip(places, along_both_axes(_patch_line, patch), strict=True):
                place.store(vector)

    def _transform_products(
        self, line: Callable[..., list[Val]], tile: Size, offset: Val
    ) -> list[Val]:
        """Stores and gives the four outputs of a tile, for one vector of filters."""
        kernel = self.kernel
        first = kernel.pointer(self.products, (tile - self.tiles.start) * self.block_filters)
        places = (first + offset + plane * self.product_plane for plane in range(PLANES))
        outputs = along_both_axes(line, [place.load(kernel.width) for place in places])
        for position, vector in enumerate(outputs):
            (self.outputs + offset + position * self.block_filters).store(vector)
        return outputs

    def _write_outputs(self, tile: Size, mend: Callable[[Index, Ptr], None] | None = None) -> None:
        """Writes each pixel of a tile. `mend` may change its outputs first."""
        kernel, (image, top, left) = self.kernel, self._corner(tile)
        height, width = self.node.output.shape[1:3]
        rows = Span(height, top, dims.minimum(top + 2, height))
        columns = Span(width, left, dims.minimum(left + 2, width))
        with kernel.each(rows) as row, kernel.each(columns) as column:
            position = column - left + (row - top) * 2
            results = kernel.pointer(self.outputs, position * self.block_filters)
            if mend is not None:
                mend((image, row, column), results)

            def write(lanes: Lanes) -> None:
                index = image, row, column, lanes.position
                kernel.write_from(self.node, index, lanes.load(results), lanes.mask)

            kernel.sweep(self.filters, kernel.width, write)


def grid_of(node: Node) -> Shape:
    """The images, and the rows and columns of tiles in each."""
    batch, height, width, _ = node.output.shape
    return batch, dims.ceil_divide(height, 2), dims.ceil_divide(width, 2)


class _FloatWinograd(Winograd):
    def __init__(self, kernel: Kernel, node: Node) -> None:
        _, self.panels, self.taps = node.inputs
        self.panel_count, _, width = map(int, self.panels.shape[1:])
        count = dims.product(grid_of(node))
        tiling = Tiling(kernel.target, count, DType.float32, DType.float32, width)
        super().__init__(kernel, node, tiling)
        #: For each tile, whether one pixel of its patch dwarfs another.
        self.is_uneven = kernel.scratch(DType.bool, self.most_tiles)

    def _multiply_planes(self) -> None:
        b = self.kernel.builder
        with b.loop(0, PLANES) as plane:
            start = self._weights(self.panels, plane, self.filters.start)
            panels = Matrix(start, b.index(self.channels * self.tiling.width))
            self._multiply_plane(plane, self.channels, panels, self.filters)

    def _weights(self, planes: Value, plane: Val, column: Size) -> Ptr:
        """The weight of the first channel, for one plane and filter."""
        value, width = self.kernel.value, self.tiling.width
        panel = plane * self.panel_count + value(column // width)
        start = self.kernel.memory[planes] + panel * (self.channels * width)
        return start + value(column % width)

    def _copy_pixel(self, pixel: Index, scratch: Ptr) -> Val:
        """Copies a pixel's channels, and gives their largest magnitude."""
        kernel = self.kernel

        def copy(lanes: Lanes, peaks: Val) -> Val:
            vector = kernel.elements.at(self.x, (*pixel, lanes.position), lanes.mask)
            lanes.store(scratch, vector)
            # The bits of magnitudes have their order, and compare in one instruction.
            magnitude = vector.bitcast(DType.int32) & DType.int32.highest
            return peaks.maximum(lanes.masked(magnitude, 0))

        zeros = kernel.builder.constant(0, DType.int32, kernel.width)
        peaks = kernel.accumulate(self.channels, kernel.width, zeros, copy)
        return peaks.fold(Val.maximum)

    def _copy_patch(self, tile: Size) -> None:
        peaks = self.kernel.builder.stack(DType.int32, PLANES)
        with self._each_input(tile) as (plane, pixel, scratch):
            self.kernel.pointer(peaks, plane).store(self._copy_pixel(pixel, scratch))
        bits = peaks.load(PLANES)
        limit = bits.fold(Val.maximum).bitcast(DType.float32) * (1 / _WIDEST_RANGE)
        is_dwarfed = (bits > 0) & (bits.bitcast(DType.float32) < limit)
        self._flag(tile).store(is_dwarfed.any())

    def _flag(self, tile: Size) -> Ptr:
        return self.kernel.pointer(self.is_uneven, tile - self.tiles.start)

    def _finish_tile(self, tile: Size) -> None:
        kernel, b = self.kernel, self.kernel.builder

        def transform(offset: Val, carried: list[Val]) -> list[Val]:
            outputs = self._transform_products(_product_line, tile, offset)
            return [carried[0] + ((outputs[0] + outputs[1]) + (outputs[2] + outputs[3]))]

        zeros = b.constant(0, DType.float32, kernel.width)
        (total,) = b.fold(0, kernel.value(self.filters.length), [zeros], transform, kernel.width)

        def mend(pixel: Index, results: Ptr) -> None:
            is_not_finite = (total - total).ne(0).any()
            is_uneven = self._flag(tile).load()
            with b.when(is_not_finite | is_uneven):
                sums = self._sum_directly(*pixel)
                # Each filter chooses for itself, whichever others happen to share its task.
                with b.loop(0, kernel.value(self.filters.length), kernel.width) as offset:
                    fast, direct = ((x + offset).load(kernel.width) for x in (results, sums))
                    (results + offset).store((is_finite(fast) & ~is_uneven).select(fast, direct))

        self._write_outputs(tile, mend)

    def _sum_directly(self, image: Size, row: Size, column: Size) -> Ptr:
        """One pixel by the plain sum."""
        results = self.kernel.scratch(DType.float32, self.block_filters)
        kernel, b, width = self.kernel, self.kernel.builder, self.kernel.width
        pixel = kernel.scratch(DType.float32, self.row)
        with kernel.each(3) as i, kernel.each(3) as j:
            self._copy_pixel(self._pixel(image, row + i, column + j), pixel)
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
