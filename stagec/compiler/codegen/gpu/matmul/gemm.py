"""The product of large matrices: a tile of the result for each block of threads.

The main loop is a software pipeline. The operands pass through a ring of stages in shared memory:
while one is multiplied, the others are on their way. The accumulators leave through the same
memory, so that the epilogue runs along the result and its stores are coalesced.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import power_of_two_below
from stagec.compiler.codegen.gpu import wgmma
from stagec.compiler.codegen.gpu.builder import WARP
from stagec.compiler.codegen.gpu.kernel import MOST_COST
from stagec.compiler.codegen.gpu.matmul.loaders import Store, TileLoader
from stagec.compiler.codegen.gpu.matmul.problem import Problem, SplitK, Sums
from stagec.compiler.codegen.gpu.matmul.warp_mma import TensorCoreMma, WarpgroupMma, WarpMma
from stagec.compiler.codegen.gpu.shared_memory import SwizzledTile, commit_copies, wait_for_copies
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph
from stagec.ir.indices import Index, unflatten_index

#: Blocks run down this many tiles before they move right, to share operands in the L2 cache.
_GROUP_M = 8
#: The spare elements in a row of staged sums, which spread a fragment's rows over the banks.
_PADDING = 8
#: A thread runs the epilogue on this many vectors together, so that its loads overlap.
_EPILOGUE_UNROLL = 4
_REGISTER_HUNGRY = tuple(map(ops.Elementwise, ("sin", "cos", "tan", "pow")))

#: Starts the loads that go with one slice of a stage.
_Prefetch = Callable[[int], list[Store]]


class Config(NamedTuple):
    """The tile of a block, and its pipeline."""

    block_m: int
    block_n: int
    #: The bytes along k in one stage.
    k_bytes: int
    #: How the warps lie over the tile's rows and columns.
    warps: tuple[int, int]
    stages: int
    #: Estimated multiply-adds in a cycle of one multiprocessor. They only rank the configs.
    rate: int
    #: The registers that the accumulators and the fragments leave for the loaders.
    spare_registers: float
    #: The stages whose `wgmma` may still run when the next begins: `stages - 3` at most.
    in_flight: int = 0
    #: See `GpuKernel.min_blocks`.
    min_blocks: int = 1


class Gemm:
    """A config for a problem. With `assume_aligned`, it may serve only some values of the dims."""

    def __init__(
        self, problem: Problem, config: Config, warp_mma: type[WarpMma], assume_aligned: bool
    ) -> None:
        self.problem, self.kernel = problem, problem.kernel
        self.config, self.warp_mma = config, warp_mma
        block_m, block_n, dtype = config.block_m, config.block_n, problem.factor_dtype
        self.block_k = config.k_bytes // dtype.itemsize
        self.threads = WARP * math.prod(config.warps)
        left, right = self.loaders = [
            TileLoader(operand, dtype, mn, self.block_k, self.threads, assume_aligned)
            for operand, mn in ((problem.left, block_m), (problem.right, block_n))
        ]
        #: Zero for the values of the dims that it serves.
        self.misalignment = left.misalignment + right.misalignment
        m, n = problem.rows, problem.columns
        self.tiles = dims.ceil_divide(m, block_m), dims.ceil_divide(n, block_n)
        self.blocks = problem.count * dims.product(self.tiles)
        self.stage_bytes = left.nbytes + right.nbytes
        sums_bytes = block_m * (block_n + _PADDING) * problem.dtype.itemsize
        self.shared_bytes = max(config.stages * self.stage_bytes, sums_bytes)

    def emit(self, gate: Size, split_k: SplitK) -> None:
        kernel = self.kernel
        kernel.new_launch(gate)
        counts = (*self.problem.batch, split_k.count, dims.product(self.tiles))
        index = kernel.grid(self.threads, *counts)
        batch, (split, tile) = index[:-2], index[-2:]
        corner = self._corner(tile)
        shared = kernel.shared(DType.uint8, self.shared_bytes)
        kernel.min_blocks = 1 if _may_take_all_registers(kernel.graph) else self.config.min_blocks
        warp_mma = self.warp_mma(kernel, self.loaders, self.config.warps)
        acc = _MainLoop(self, warp_mma, shared, batch, corner).emit(split, split_k.count)

        staged, pitch = shared.cast(self.problem.dtype), self.config.block_n + _PADDING
        wait_for_copies(kernel.builder)
        kernel.barrier()
        for m, n, sums in warp_mma.results(acc):
            kernel.pointer(staged, m * pitch + n).store(sums)
        kernel.barrier()
        self._epilogue(staged, batch, corner, split_k, split)

    def _corner(self, tile: Size) -> Index:
        """The first row and column of a tile. Tiles are numbered in Triton's grouped order."""
        kernel = self.kernel
        number, tiles_m, tiles_n = (kernel.value(x).to(DType.uint32) for x in (tile, *self.tiles))
        group, in_group = number // (tiles_n * _GROUP_M), number % (tiles_n * _GROUP_M)
        height = (tiles_m - group * _GROUP_M).minimum(_GROUP_M)
        place = group * _GROUP_M + in_group % height, in_group // height
        tile_m, tile_n = map(kernel.variable, self.tiles, map(kernel.builder.index, place))
        return tile_m * self.config.block_m, tile_n * self.config.block_n

    def _epilogue(
        self, staged: Ptr, batch: Index, corner: Index, split_k: SplitK, split: Size
    ) -> None:
        kernel = self.kernel
        problem, block_m, block_n = self.problem, self.config.block_m, self.config.block_n
        is_column_major = problem.is_stored_by_columns()
        per_thread = block_m * block_n // kernel.threads
        width = 1 if is_column_major else min(problem.store_width, per_thread)
        vectors = per_thread // width
        affordable = MOST_COST // (width * kernel.cost)
        unroll = math.gcd(vectors, power_of_two_below(min(affordable, _EPILOGUE_UNROLL)))

        def read(number: Size) -> Sums:
            if is_column_major:
                vector, row = unflatten_index(number, (block_n, block_m))
            else:
                row, vector = unflatten_index(number, (block_m, block_n // width))
            m, row_mask = kernel.clamp(corner[0] + row, problem.rows)
            j, column_mask = kernel.clamp(corner[1] // width + vector, problem.columns // width)
            n = kernel.indexer.vector_variable(problem.columns, j, width)
            sums = kernel.pointer(staged, row * (block_n + _PADDING) + vector * width).load(width)
            return Sums(problem.index(batch, m, n), sums, (row_mask, column_mask))

        with kernel.builder.loop(0, vectors // unroll, runs=True) as counter:
            first = kernel.variable(vectors // unroll, counter) * unroll
            numbers = [(first + i) * kernel.threads + kernel.thread for i in range(unroll)]
            split_k.write_all(split, [read(number) for number in numbers])


def _may_take_all_registers(graph: Graph) -> bool:
    """Whether the kernel's arithmetic may spill if it has only half of a thread's registers."""
    return any(
        node.op in _REGISTER_HUNGRY
        or isinstance(node.op, ops.Foreign)
        or any(value.dtype is DType.float64 for value in node.outputs)
        for node in graph.nodes
    )


class _MainLoop:
    """Each step multiplies one stage, and refills one that is no longer read."""

    def __init__(
        self, gemm: Gemm, warp_mma: WarpMma, shared: Ptr, batch: Index, corner: Index
    ) -> None:
        self.gemm, self.warp_mma, self.kernel = gemm, warp_mma, gemm.kernel
        self.shared, self.batch, self.corner = shared, batch, corner
        self.steps = dims.ceil_divide(gemm.problem.depth, gemm.block_k)
        self.is_async = isinstance(warp_mma, WarpgroupMma)
        #: How many steps a stage is fetched before it is multiplied.
        self.ahead = gemm.config.stages - 1 - gemm.config.in_flight
        #: The vectors that a thread moves into each stage, by their side and number.
        self.vectors = [(side, i) for side, x in enumerate(gemm.loaders) for i in range(x.vectors)]

    def emit(self, split: Size, splits: Size) -> list[Val]:
        """The accumulators, after the steps of one split."""
        b, value, warp_mma = self.kernel.builder, self.kernel.value, self.warp_mma
        stage_bytes, ahead = self.gemm.stage_bytes, self.ahead
        start, self.stop = ((value(split) + i) * value(self.steps) // value(splits) for i in (0, 1))
        # A stage is known by its offset in shared memory.
        first, unfilled, last = (
            b.constant(n * stage_bytes, DType.uint32)
            for n in (0, ahead, self.gemm.config.stages - 1)
        )
        with b.loop(0, ahead) as stage:
            with b.when(start + stage < self.stop):
                offset = (stage * stage_bytes).to(DType.uint32)
                for store in self._fetch(start + stage, offset, self.vectors):
                    store()
            commit_copies(b)
        self._await_stage()
        zeros = warp_mma.zeros()
        # Fragments are loaded a slice ahead, and so across the barrier that ends a step.
        early = warp_mma.load(self._stage(first), 0) if type(warp_mma) is TensorCoreMma else []

        def step(number: Val, carried: list[Val]) -> list[Val]:
            full, empty, *rest = carried
            acc, fragments = rest[: len(zeros)], rest[len(zeros) :]
            next_full, next_empty = (
                x.eq(last).select(first, x + stage_bytes) for x in (full, empty)
            )

            def prefetch(k_slice: int) -> list[Store]:
                return self._fetch(number + ahead, empty, self._vectors_of(k_slice))

            if early:
                acc, fragments = self._step_buffered(full, next_full, prefetch, acc, fragments)
            elif self.is_async:
                acc = self._step_async(full, prefetch, acc)
            else:
                acc = self._step(full, prefetch, acc)
            return [next_full, next_empty, *acc, *fragments]

        _, _, *rest = b.fold(start, self.stop, [first, unfilled, *zeros, *early], step)
        acc = rest[: len(zeros)]
        return wgmma.wait(acc) if self.is_async else acc

    def _step(self, full: Val, prefetch: _Prefetch, acc: list[Val]) -> list[Val]:
        """Adds the product of the stage `full` to `acc`."""
        warp_mma, stores = self.warp_mma, []
        for i in range(warp_mma.slices):
            fragments = warp_mma.load(self._stage(full), i)
            stores += prefetch(i)
            acc = warp_mma.multiply(fragments, acc)
        self._commit(stores)
        self._await_stage()
        return acc

    def _step_buffered(
        self, full: Val, next_full: Val, prefetch: _Prefetch, acc: list[Val], fragments: list[Val]
    ) -> tuple[list[Val], list[Val]]:
        """A `_step` that is given the fragments of its first slice, and gives the next step's."""
        warp_mma, last, stores = self.warp_mma, self.warp_mma.slices - 1, []
        for i in range(last):
            upcoming = warp_mma.load(self._stage(full), i + 1)
            stores += prefetch(i)
            acc, fragments = warp_mma.multiply(fragments, acc), upcoming
        self._commit(stores + prefetch(last))
        self._await_stage()
        upcoming = warp_mma.load(self._stage(next_full), 0)
        return warp_mma.multiply(fragments, acc), upcoming

    def _step_async(self, full: Val, prefetch: _Prefetch, acc: list[Val]) -> list[Val]:
        """A `_step` by `wgmma`.

        The fence for the next stage is a memory barrier, so it comes before the new copies start.
        """
        acc = self.warp_mma.multiply(self.warp_mma.load(self._stage(full), 0), acc)
        self._await_copies(self.ahead - 2)
        stores = prefetch(0)
        acc = wgmma.wait(acc, self.gemm.config.in_flight)
        self._commit(stores)
        self.kernel.barrier()
        return acc

    def _vectors_of(self, k_slice: int) -> list[tuple[int, int]]:
        """What a slice fetches. Copies are spread over the slices, and loads start in the first."""
        loaders, spread = self.gemm.loaders, max(self.warp_mma.slices - 1, 1)
        return [
            (side, number)
            for i, (side, number) in enumerate(self.vectors)
            if k_slice == (i * spread // len(self.vectors) if loaders[side].is_copied else 0)
        ]

    def _stage(self, offset: Val) -> tuple[SwizzledTile, SwizzledTile]:
        (left, right), start = self.gemm.loaders, self.shared + offset
        return left.tile_at(start), right.tile_at(start + left.nbytes)

    def _fetch(self, step: Val, offset: Val, vectors: list[tuple[int, int]]) -> list[Store]:
        kernel, loaders, tiles = self.kernel, self.gemm.loaders, self._stage(offset)
        # Past the end a copy reads nothing. A load has no such mask, so it repeats the last step.
        number = step if all(x.is_copied for x in loaders) else step.minimum(self.stop - 1)
        k, is_needed = kernel.variable(self.steps, number) * self.gemm.block_k, step < self.stop
        return [
            loaders[side].fetch(tiles[side], self.batch, (self.corner[side], k), i, is_needed)
            for side, i in vectors
        ]

    def _commit(self, stores: list[Store]) -> None:
        for store in stores:
            store()
        commit_copies(self.kernel.builder)

    def _await_stage(self) -> None:
        self._await_copies(self.ahead - 1)
        self.kernel.barrier()

    def _await_copies(self, pending: int) -> None:
        wait_for_copies(self.kernel.builder, pending)
        if self.is_async:
            wgmma.fence_shared_writes(self.kernel.builder)
