"""The product of large matrices, a block of the result for each block of threads.

The operands pass through a ring of stages in shared memory: while one is multiplied, the others
are on their way. `cores.py` has the ways to multiply one. The sums leave through the same memory,
so that the epilogue runs along the result and its stores are coalesced.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import power_of_two_below
from stagec.compiler.codegen.gpu import mma, wgmma
from stagec.compiler.codegen.gpu.kernel import GpuKernel, enter_grid
from stagec.compiler.codegen.gpu.matmul.loaders import Move, Tile
from stagec.compiler.codegen.gpu.matmul.problem import Parts, Product, Run
from stagec.compiler.codegen.gpu.matmul.warp_mma import Core, TensorCore, WarpGroupCore
from stagec.compiler.codegen.gpu.widths import MOST_COST, may_take_all_registers
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index, unflatten_index

#: Blocks run down this many rows of blocks before they move right, to share operands in the cache.
_BAND = 8
#: The spare elements in a row of staged sums, which spread a fragment's rows over the banks.
_SKEW = 8
#: A thread runs the epilogue on this many vectors together, so that its loads overlap.
_ROUNDS_AT_ONCE = 4

#: An operand's side, and the number of a piece that each thread moves of it.
_Piece = tuple[int, int]
#: Starts the moves that go with one slice of a step.
_Fetch = Callable[[int], list[Move]]


class TileShape(NamedTuple):
    """The rows and columns of a block, and how it goes through the depth."""

    rows: int
    columns: int
    #: The bytes of a line in one stage.
    line_bytes: int
    warps: tuple[int, int]
    stages: int
    #: Estimated multiply-adds in a cycle of one multiprocessor. They only rank the shapes.
    rate: int
    #: The registers that the sums and the operands leave for moving pieces.
    spare_registers: float
    #: The steps for which a stage's products may run on in the background: `stages - 3` at most.
    lag: int = 0
    #: The blocks that a multiprocessor must have the registers for.
    residents: int = 1


@dataclass(frozen=True)
class Tiled:
    """One choice of tiles for a product."""

    product: Product
    shape: TileShape
    tiles: tuple[Tile, Tile]
    core: type[Core]

    @property
    def grid(self) -> tuple[Size, Size]:
        left, right = self.tiles
        rows, columns = self.product.rows, self.product.columns
        return dims.ceil_divide(rows, left.lines), dims.ceil_divide(columns, right.lines)

    @property
    def blocks(self) -> Size:
        return dims.product((self.product.count, *self.grid))

    @property
    def shared_bytes(self) -> int:
        left, right = self.tiles
        sums = left.lines * (right.lines + _SKEW) * self.product.dtype.itemsize
        return max(self.shape.stages * (left.nbytes + right.nbytes), sums)

    def emit(self, kernel: GpuKernel, gate: Size, parts: Parts) -> None:
        counts = (*self.product.batch, parts.count, dims.product(self.grid))
        *batch, part, block = enter_grid(kernel, self.tiles[0].threads, gate, *counts)
        places = zip(self._place(kernel, block), self.tiles, strict=True)
        corner = tuple(dims.multiply(place, tile.lines) for place, tile in places)
        shared = kernel.shared(DType.uint8, self.shared_bytes)
        kernel.residents = 1 if may_take_all_registers(kernel.graph) else self.shape.residents
        core = self.core(kernel, self.tiles, self.shape.warps)
        sums = _Ring(self, core, shared, tuple(batch), corner, part, parts.count).multiply()

        staged, stride = shared.cast(self.product.dtype), self.tiles[1].lines + _SKEW
        mma.wait_for_copies(kernel.builder)
        kernel.barrier()
        for row, column, run in core.results(sums):
            kernel.pointer(staged, dims.add(column, row, stride)).store(run)
        kernel.barrier()
        self._write(kernel, staged, tuple(batch), corner, parts, part)

    def _place(self, kernel: GpuKernel, block: Size) -> Index:
        """The row and the column of a block in the grid."""
        indexer = kernel.indexer
        number, down, across = (indexer.value(n).to(DType.uint32) for n in (block, *self.grid))
        band, inside = number // (across * _BAND), number % (across * _BAND)
        height = (down - band * _BAND).minimum(_BAND)
        places = band * _BAND + inside % height, inside // height
        return tuple(map(indexer.variable, self.grid, map(kernel.builder.index, places)))

    def _write(
        self, kernel: GpuKernel, staged: Ptr, batch: Index, corner: Index, parts: Parts, part: Size
    ) -> None:
        product, indexer = self.product, kernel.indexer
        rows, columns = (tile.lines for tile in self.tiles)
        is_turned = product.is_stored_by_columns(kernel.graph)
        width = 1 if is_turned else min(product.store_width, rows * columns // kernel.threads)
        rounds = rows * columns // (width * kernel.threads)
        affordable = MOST_COST // (width * sum(map(cost_of, kernel.graph.nodes)))
        together = math.gcd(rounds, power_of_two_below(min(affordable, _ROUNDS_AT_ONCE)))

        def run_at(number: Size) -> Run:
            if is_turned:
                vector, row = unflatten_index(number, (columns, rows))
            else:
                row, vector = unflatten_index(number, (rows, columns // width))
            offset = dims.add(dims.multiply(vector, width), row, columns + _SKEW)
            across = dims.add(vector, dims.floor_divide(corner[1], width))
            i, row_mask = kernel.nearest(dims.add(corner[0], row), product.rows)
            j, column_mask = kernel.nearest(across, dims.floor_divide(product.columns, width))
            index = product.index(batch, i, indexer.vector_variable(product.columns, j, width))
            return Run(index, kernel.pointer(staged, offset).load(width), (row_mask, column_mask))

        with kernel.builder.loop(0, rounds // together, runs=True) as counter:
            first = dims.multiply(indexer.variable(rounds // together, counter), together)
            numbers = (dims.add(first, i) for i in range(together))
            runs = [run_at(dims.add(kernel.thread, n, kernel.threads)) for n in numbers]
            parts.write_all(kernel, part, runs)


class _Ring:
    """The main loop. A step multiplies one stage, and refills one that is no longer read."""

    def __init__(
        self,
        tiled: Tiled,
        core: Core,
        shared: Ptr,
        batch: Index,
        corner: Index,
        part: Size,
        parts: Size,
    ) -> None:
        self.tiled, self.core, self.shared = tiled, core, shared
        self.kernel, self.batch, self.corner = core.kernel, batch, corner
        value = self.kernel.indexer.value
        self.steps = dims.ceil_divide(tiled.product.depth, tiled.tiles[0].depth)
        self.start, self.stop = (
            (value(part) + end) * value(self.steps) // value(parts) for end in (0, 1)
        )
        self.is_in_background = tiled.core is WarpGroupCore
        #: How many steps a stage is fetched before it is multiplied.
        self.ahead = tiled.shape.stages - 1 - tiled.shape.lag
        self.stage_bytes = sum(tile.nbytes for tile in tiled.tiles)
        self.pieces = [(side, i) for side, t in enumerate(tiled.tiles) for i in range(t.pieces)]

    def multiply(self) -> list[Val]:
        b, core, ahead = self.kernel.builder, self.core, self.ahead
        first, unfilled, last = (
            b.constant(n * self.stage_bytes, DType.uint32)
            for n in (0, ahead, self.tiled.shape.stages - 1)
        )
        with b.loop(0, ahead) as stage:
            with b.when(self.start + stage < self.stop):
                offset = (stage * self.stage_bytes).to(DType.uint32)
                for finish in self._fetch(self.start + stage, offset, self.pieces):
                    finish()
            mma.commit_copies(b)
        self._await_stage()
        sums = core.zeros()
        # Fragments are loaded a slice ahead, and so across the barrier that ends a step.
        early = core.load(self._stage(first), 0) if self.tiled.core is TensorCore else []

        def step(number: Val, carried: list[Val]) -> list[Val]:
            full, empty, *rest = carried
            totals, operands = rest[: len(sums)], rest[len(sums) :]
            following = [x.eq(last).select(first, x + self.stage_bytes) for x in (full, empty)]

            def fetch(part: int) -> list[Move]:
                return self._fetch(number + ahead, empty, self._pieces_of(part))

            if early:
                totals, operands = self._step_ahead(full, following[0], fetch, totals, operands)
            elif self.is_in_background:
                totals = self._step_behind(full, fetch, totals)
            else:
                totals = self._step(full, fetch, totals)
            return [*following, *totals, *operands]

        ended = b.fold(self.start, self.stop, [first, unfilled, *sums, *early], step)
        sums = ended[2 : 2 + len(sums)]
        return wgmma.wait(b, sums) if self.is_in_background else sums

    def _step(self, full: Val, fetch: _Fetch, sums: list[Val]) -> list[Val]:
        """Adds the product of the stage at `full` to `sums`."""
        core, moves = self.core, []
        for i in range(core.slices):
            operands = core.load(self._stage(full), i)
            moves += fetch(i)
            sums = core.multiply(operands, sums)
        self._end_step(moves)
        return sums

    def _step_behind(self, full: Val, fetch: _Fetch, sums: list[Val]) -> list[Val]:
        """A `_step` whose products run in the background.

        The fence for the next stage is a memory barrier, so it comes before the new copies start.
        """
        b, core = self.kernel.builder, self.core
        sums = core.multiply(core.load(self._stage(full), 0), sums)
        self._await_copies(self.ahead - 2)
        moves = fetch(0)
        sums = wgmma.wait(b, sums, self.tiled.shape.lag)
        self._commit(moves)
        self.kernel.barrier()
        return sums

    def _step_ahead(
        self, full: Val, following: Val, fetch: _Fetch, sums: list[Val], operands: list[Val]
    ) -> tuple[list[Val], list[Val]]:
        """A `_step` that is given the `operands` of its first slice, and gives the next step's."""
        core, last, moves = self.core, self.core.slices - 1, []
        for i in range(last):
            upcoming = core.load(self._stage(full), i + 1)
            moves += fetch(i)
            sums, operands = core.multiply(operands, sums), upcoming
        self._end_step(moves + fetch(last))
        upcoming = core.load(self._stage(following), 0)
        return core.multiply(operands, sums), upcoming

    def _pieces_of(self, number: int) -> list[_Piece]:
        """What a slice fetches. Copies are spread out; loads need the whole step to arrive."""
        tiles, spread = self.tiled.tiles, max(self.core.slices - 1, 1)
        return [
            (side, piece)
            for i, (side, piece) in enumerate(self.pieces)
            if number == (i * spread // len(self.pieces) if tiles[side].is_copied else 0)
        ]

    def _stage(self, offset: Val) -> tuple[Ptr, Ptr]:
        start = self.shared + offset
        return start, start + self.tiled.tiles[0].nbytes

    def _fetch(self, step: Val, offset: Val, pieces: list[_Piece]) -> list[Move]:
        kernel, tiles, stage = self.kernel, self.tiled.tiles, self._stage(offset)
        # Past the end nothing is copied, and what is evaluated is the last step's once more.
        number = step if all(tile.is_copied for tile in tiles) else step.minimum(self.stop - 1)
        term = dims.multiply(kernel.indexer.variable(self.steps, number), tiles[0].depth)
        is_needed = step < self.stop
        return [
            tiles[side].fetch(
                kernel, stage[side], self.batch, (self.corner[side], term), i, is_needed
            )
            for side, i in pieces
        ]

    def _end_step(self, moves: list[Move]) -> None:
        self._commit(moves)
        self._await_stage()

    def _commit(self, moves: list[Move]) -> None:
        for finish in moves:
            finish()
        mma.commit_copies(self.kernel.builder)

    def _await_stage(self) -> None:
        self._await_copies(self.ahead - 1)
        self.kernel.barrier()

    def _await_copies(self, pending: int) -> None:
        mma.wait_for_copies(self.kernel.builder, pending)
        if self.is_in_background:
            wgmma.publish_writes(self.kernel.builder)
