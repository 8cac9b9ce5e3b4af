"""The product of a block of rows with the panels of a dot-product instruction, by AMX.

A band of rows is copied to a buffer that stays in the first cache, and all panels stream by it.
The copy aligns the rows, joins the runs of a window, and fills up the last instruction with zeros.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu import amx
from stagec.compiler.codegen.cpu.amx import BAND, SIDE, Band
from stagec.compiler.codegen.cpu.dots import DotTiling
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, Runs
from stagec.compiler.codegen.cpu.tiles import BlockProduct
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.dots import DOTS

#: With fewer rows, vectors keep up with memory, and need no configuration.
FEWEST_ROWS = 4
#: The most words of a copied row. One more vector spreads the rows over the sets of the cache.
_MOST_STEPS = 256
_COPY_STRIDE = _MOST_STEPS + SIDE


class AmxTiling(DotTiling):
    """Like a `DotTiling`, but a "tile" is a band. A block of `Runs` has at most 256 steps."""

    has_matrix_unit = True

    def __init__(self, kernel: Kernel, rows: Size, instruction: str, width: int) -> None:
        super().__init__(kernel.target, rows, instruction, width)
        self.kernel, self.height = kernel, BAND
        few_rows = dims.minimum(rows, FEWEST_ROWS - 1)
        self._vectors = DotTiling(kernel.target, few_rows, instruction, width)
        self._copy = kernel.scratch(DType.int32, BAND * _COPY_STRIDE)
        self._last_steps = kernel.scratch(DType.int32, SIDE * width)

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        # The two round differently, so all rows decide, and not those that a task happens to have.
        b.branch(
            self.kernel.indexer.is_negative(self.rows - FEWEST_ROWS),
            lambda: self._vectors.multiply(b, block),
            lambda: self._multiply_in_parts(b, self._in_words(block)),
        )

    def _multiply_in_parts(self, b: Builder, block: BlockProduct) -> None:
        """Cuts the depth into parts that fit the copy."""
        name, buffers = f"amx_{self._name_for(block.left)}", (self._copy, self._last_steps)
        _, _, depth, left, panels, _, accumulate = block
        if not isinstance(left, Matrix):
            b.call_routine(name, self._multiply_bands, block, *buffers)
            return
        with b.loop(0, depth.maximum(1), _MOST_STEPS) as first:
            part = block._replace(
                depth=(depth - first).minimum(_MOST_STEPS),
                left=Matrix(left.start + first, left.stride),
                panels=Matrix(panels.start + first * self.width, panels.stride),
                accumulate=accumulate | (first > 0),
            )
            b.call_routine(name, self._multiply_bands, part, *buffers)

    def _multiply_bands(self, b: Builder, block: BlockProduct, buffer: Ptr, last: Ptr) -> None:
        """The routine. A panel's steps beyond whole instructions are copied to the zeros `last`."""
        rows, columns, depth, left, panels, product, accumulate = block
        dot, width = DOTS[self.instruction], self.width
        copy, whole = Matrix(buffer, b.index(_COPY_STRIDE)), depth.round_down(SIDE)
        with b.when(whole < depth):
            last.fill(0, SIDE * width, b.constant(0, DType.int32, SIDE))

        def sum_strip(band: Band, first: Val, panel: Val, column: int, vectors: int) -> None:
            sums = Matrix(product.row(first) + panel * width + column, product.stride)

            def add(step: Val, weights: Matrix) -> None:
                band.add(Matrix(copy.start + step, copy.stride), weights, vectors, streams=True)

            b.branch(accumulate, lambda: band.load(sums, vectors), lambda: band.clear(vectors))
            with b.loop(0, whole, SIDE) as step:
                weights = Matrix(panels.row(panel) + column, b.index(width)).from_row(step)
                amx.fetch_ahead(first, weights, SIDE)
                add(step, weights)
            with b.when(whole < depth):
                add(whole, Matrix(last + column, b.index(width)))
            band.store(sums, vectors)

        with amx.each_band(rows, SIDE, dot.left, dot.right) as (first, band):
            _copy_rows(left.from_row(first), band.count, depth, copy)
            with b.loop(0, columns.ceil_divide(width)) as panel:
                with b.loop(0, (depth - whole) * width, SIDE) as i:
                    (last + i).store((panels.row(panel) + whole * width + i).load(SIDE))
                for column, vectors in amx.strips(width):
                    sum_strip(band, first, panel, column, vectors)


def _copy_rows(left: Rows, count: Val, depth: Val, copy: Matrix) -> None:
    """Copies `depth` words of `count` rows, and puts a vector of zeros after each."""
    b = count.builder
    with b.loop(0, count) as row:
        line = copy.row(row)
        if isinstance(left, Runs):
            with b.loop(0, depth // left.length) as run:
                source = (left.table.row(row) + run).load_pointer(DType.int32)
                _copy_words(source, left.length, line + run * left.length)
        else:
            assert isinstance(left, Matrix)
            _copy_words(left.row(row), depth, line)
        (line + depth).store(b.constant(0, DType.int32, SIDE))


def _copy_words(source: Ptr, count: Val, target: Ptr) -> None:
    """It reads exactly `count` words, but writes whole vectors."""
    b, whole = count.builder, count.round_down(SIDE)
    with b.loop(0, whole, SIDE) as i:
        (target + i).store((source + i).load(SIDE))
    with b.when(whole < count):
        active = b.vector(range(SIDE), DType.int32) < (count - whole).to(DType.int32)
        (target + whole).store((source + whole).load(SIDE, active))
