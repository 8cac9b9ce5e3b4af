"""Tiled matmuls that read a large weight in long streams whenever they have a single row.

Such a product waits for memory, which is fastest in a few long streams of reads, and a tile reads a
stream for each of its panels. So the task is wider than usual, and the panels of a tile lie far
apart in it. The next tile then goes on where each stream has ended. No sum changes its order.
"""

from __future__ import annotations

from stagec.compiler.codegen.common.sizes import Span, exceeds, sealed
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.compiler.codegen.cpu.tiled_matmul import MOST_NARROW_BLOCKS, TiledMatMul
from stagec.compiler.codegen.cpu.tiles import BlockProduct
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.indices import Index

#: The length of a stream at which starting it costs little. A smaller weight is not streamed.
_STREAM_BYTES = 1 << 18
#: The most panels in a stream, which bounds a task's scratch memory.
_MOST_PANELS = 32


class StreamedMatMul(TiledMatMul):
    """With several rows, or without a large packed weight, it is a plain `TiledMatMul`."""

    @property
    def _may_stream(self) -> bool:
        if not (self.is_packed and self.right.type.is_static and self.form is Matrix):
            return False
        fewest, most = dims.bounds(self.rows)
        is_large = self._panel_bytes * int(self.right.shape[-3]) >= _STREAM_BYTES
        is_summed_at_once = dims.bounds(self.depth)[1] <= MOST_NARROW_BLOCKS * self.block_depth
        return fewest <= 1 <= most and is_large and is_summed_at_once

    @property
    def _panel_bytes(self) -> int:
        return int(dims.product(self.right.shape[-2:])) * self.right.dtype.itemsize

    def _task_columns(self) -> Size:
        if not self._may_stream:
            return self.block_columns
        panels = min(int(dims.ceil_divide(_STREAM_BYTES, self._panel_bytes)), _MOST_PANELS)
        more = max(panels * self.tiling.group_width - self.block_columns, 0)
        one_if_single = sealed(1 - exceeds(sealed(self.rows), 1))
        return sealed(self.block_columns + more * one_if_single)

    def _sum_blocks(
        self, batch: Index, rows: Span, columns: Span, blocks: Span, product: Matrix
    ) -> None:
        if not self._may_stream:
            super()._sum_blocks(batch, rows, columns, blocks, product)
            return
        kernel, b, tiling = self.kernel, self.kernel.builder, self.tiling
        width, value = tiling.width, kernel.value
        is_single, count = value(self.rows).eq(1), value(columns.length).ceil_divide(width)
        # A pass takes every so many panels, and its sums are then put in their places. Several rows
        # take all panels in one pass.
        passes = is_single.select(count.ceil_divide(tiling.group_width // width), 1)
        own_sums = kernel.scratch(self.accumulator, tiling.group_width)
        (start,) = b.choose(is_single, lambda: [own_sums], lambda: [product.start])
        with b.loop(0, passes) as first:
            own_count = (count - first + passes - 1) // passes
            own_columns = is_single.select(own_count * width, value(columns.length))
            with kernel.each(blocks) as block:
                depth = kernel.block(self.depth, self.block_depth, block)
                left = self._rows(self._left(batch), rows, depth)
                panels = self._panels(batch, depth, columns)
                own_panels = Matrix(panels.row(first), panels.stride * passes)
                sizes = value(rows.length), own_columns, value(depth.length)
                sums, is_later = Matrix(start, product.stride), value(block) > value(blocks.start)
                tiling.multiply(b, BlockProduct(*sizes, left, own_panels, sums, is_later))
            with b.when(is_single), b.loop(0, own_count) as number:
                place = product.start + (first + number * passes) * width
                place.store((own_sums + number * width).load(width))
