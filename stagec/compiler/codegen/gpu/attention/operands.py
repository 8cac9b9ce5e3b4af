"""The queries, keys and values of one head, and how they get into shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import multiple_of
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.shared_memory import Tile, copy_async
from stagec.compiler.codegen.math import conversions
from stagec.compiler.passes.patterns import behind
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index
from stagec.ir.op import View

#: The threads that together copy a cache line of 128 bytes.
_THREADS_PER_LINE = 8


def narrow_dtype(value: Value) -> DType:
    """The 16-bit float that `value` was widened from, or else its own dtype."""
    value = behind(value, View)
    is_widened = isinstance(value.op, ops.Cast) and value.operands[0].dtype.widened is value.dtype
    return value.operands[0].dtype if is_widened else value.dtype


@dataclass(frozen=True)
class Operand:
    """A matrix with one row for each query or key. The keys are `transposed` in their value."""

    kernel: GpuKernel
    value: Value
    batch: Index
    transposed: bool = False

    @staticmethod
    def all_of(kernel: GpuKernel, node: Node, batch: Index) -> list[Operand]:
        """The queries, the keys and the values."""
        return [Operand(kernel, x, batch, i == 1) for i, x in enumerate(node.inputs[:3])]

    @property
    def rows(self) -> Size:
        return self.value.shape[-1 if self.transposed else -2]

    @property
    def columns(self) -> Size:
        return self.value.shape[-2 if self.transposed else -1]

    def source(self, row: Size, column: Size) -> tuple[Value, Index]:
        """The value and the index that an element comes from, through views and widening casts."""
        value, index = self.value, self._index(row, column)
        while True:
            if isinstance(value.op, View):
                index = value.op.source_index(index, value.operands[0].shape)
            elif narrow_dtype(value) is value.dtype:
                return value, index
            (value,) = value.operands

    def _index(self, row: Size, column: Size) -> Index:
        leading = broadcast_index(self.batch, self.value.shape[:-2])
        return (*leading, column, row) if self.transposed else (*leading, row, column)

    def vector(self, row: Size, number: Size, width: int) -> Val:
        """The `number`th vector of a row, widened, with zeros past the row's end."""
        column, mask = self.kernel.vector(self.columns, number, width)
        vector = self.kernel.elements.at(self.value, self._index(row, column), mask).spread(width)
        return vector if mask is None else mask.lanes.select(vector, 0)

    def vector_before(self, end: Val, row: Size, number: Size, width: int) -> Val:
        """A `vector`, which is zero and reads nothing unless its row comes before `end`."""
        b, position = self.kernel.builder, self.kernel.value(row)
        return b.choose(
            position < end,
            lambda: [self.vector(self.kernel.variable(self.rows, position), number, width)],
            lambda: [b.constant(0, self.value.dtype, width)],
        )[0]

    def fill(self, tile: Tile, first_row: Size, end: Val, first_column: Size = 0) -> None:
        """Starts to copy a block into `tile`. Rows from `end` on are not read, and become zeros."""
        layout = self._layout(tile)
        if layout is None:
            self._evaluate(tile, first_row, end, first_column)
            return
        kernel, (corner, stride) = self.kernel, layout
        across = math.gcd(tile.columns // tile.width, _THREADS_PER_LINE)
        own_row, own_column = kernel.thread // across, kernel.thread % across * tile.width
        row, column = first_row + own_row, first_column + own_column
        source = kernel.pointer(corner, column, row * stride)
        rows_left = (end - kernel.value(row)).minimum(tile.rows).maximum(0).to(DType.int32)
        for down in range(0, tile.rows, kernel.threads // across):
            with kernel.within(own_row + down, tile.rows) as tile_row:
                for right in range(0, tile.columns, across * tile.width):
                    is_real = rows_left > down
                    is_inside = kernel.is_below(column + right, self.columns)
                    if is_inside is not True:
                        is_real &= is_inside
                    target = tile.at(tile_row, own_column + right)
                    copy_async(target, kernel.pointer(source, down * stride + right), is_real)

    def _evaluate(self, tile: Tile, first_row: Size, end: Val, first_column: Size) -> None:
        """Fills `tile` through registers, where the rows cannot be copied as they are."""
        width = tile.width
        with tile.each_vector() as (row, number):
            vector = self.vector_before(end, first_row + row, first_column // width + number, width)
            place = tile.at(row, number * width)
            place.store(conversions.to_storage(vector, place.dtype))

    def _layout(self, tile: Tile) -> tuple[Ptr, Size] | None:
        """The first element and the stride, if the rows lie in memory as whole aligned vectors."""
        row, column = self.kernel.indexer.variables.over((self.rows, self.columns))
        found = self.kernel.elements.rows_in_memory(*self.source(row, column), row, column)
        if found is None or found[0].dtype is not tile.start.dtype:
            return None
        base, corner, stride = found
        if any(multiple_of(x, tile.width) < tile.width for x in (corner, stride, self.columns)):
            return None
        return self.kernel.pointer(base, corner), stride
