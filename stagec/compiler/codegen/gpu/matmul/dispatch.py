"""Chooses the launches of a matmul: GEMV or GEMM, the size of the tiles, and the splits of k.

Where sizes are symbolic there are several candidates, and each run launches just one of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.common.sizes import estimate, excess, one_if_zero
from stagec.compiler.codegen.gpu.kernel import GpuKernel, count_splits
from stagec.compiler.codegen.gpu.matmul.gemm import Config, Gemm
from stagec.compiler.codegen.gpu.matmul.gemv import Gemv
from stagec.compiler.codegen.gpu.matmul.problem import Problem, SplitK
from stagec.compiler.codegen.gpu.matmul.warp_mma import (
    SimtMma,
    TensorCoreMma,
    WarpgroupMma,
    WarpMma,
)
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

_ANY = float("inf")
_MMA_CONFIGS = (
    Config(128, 256, 128, warps=(2, 4), stages=4, rate=900, spare_registers=26),
    Config(128, 128, 128, warps=(2, 2), stages=3, rate=800, spare_registers=24),
    Config(128, 128, 128, warps=(2, 4), stages=3, rate=650, spare_registers=80),
    Config(128, 64, 128, warps=(2, 2), stages=3, rate=550, spare_registers=80),
    Config(64, 64, 128, warps=(2, 2), stages=4, rate=400, spare_registers=80),
    Config(32, 64, 128, warps=(2, 2), stages=4, rate=250, spare_registers=80),
    Config(64, 64, 64, warps=(2, 4), stages=3, rate=200, spare_registers=80),
    Config(32, 64, 64, warps=(2, 2), stages=3, rate=150, spare_registers=_ANY),
)
_WGMMA_CONFIGS = (
    Config(128, 256, 128, warps=(8, 1), stages=4, rate=1600, spare_registers=60, in_flight=1),
    Config(128, 128, 128, warps=(8, 1), stages=3, rate=1400, spare_registers=40, min_blocks=2),
    Config(128, 64, 128, warps=(8, 1), stages=4, rate=1000, spare_registers=60, min_blocks=2),
    Config(64, 64, 128, warps=(4, 1), stages=4, rate=600, spare_registers=120),
)
_SIMT_CONFIGS = (
    Config(128, 64, 64, warps=(4, 1), stages=3, rate=100, spare_registers=56),
    Config(64, 64, 64, warps=(2, 2), stages=3, rate=80, spare_registers=80),
    Config(32, 64, 64, warps=(2, 2), stages=4, rate=60, spare_registers=_ANY),
)
_SIMT_64_BIT_CONFIGS = (
    Config(64, 64, 64, warps=(4, 2), stages=3, rate=40, spare_registers=80),
    Config(32, 32, 64, warps=(2, 2), stages=3, rate=25, spare_registers=_ANY),
)

#: The most rows of a GEMV, where the alternative is the tensor cores and where it is not.
_FEW_FOR_TENSOR_CORES, _FEW = 8, 16
#: The rows that a GEMV takes at a time if their number is symbolic and above one.
_ROWS_AT_A_TIME = 4
#: The values of a symbolic size that the small and the large tiles are chosen for.
_SMALL, _LARGE = 64, 4096
#: Tiles of a middle size are compiled if the rates on both sides differ by this factor.
_WORTH_A_KERNEL = 1.35
#: The cycles that a block spends outside its main loop, and that a second launch takes.
_BLOCK_CYCLES, _LAUNCH_CYCLES = 1500, 4000
_CACHE_BYTES_PER_CYCLE = 2000
#: The fewest iterations of the main loop that are worth a split of their own.
_STEPS_OF_A_SPLIT = 8
#: Code for sm_80 also runs on GPUs that have no more shared memory than this.
_PORTABLE_SHARED_BYTES = 99 << 10


class _Candidate(NamedTuple):
    """A variant for the runs in which `unless` is zero and no earlier candidate applies."""

    variant: Gemv | Gemm
    splits: Size
    unless: Size = 0


def emit_matmul(kernel: GpuKernel, node: Node) -> None:
    problem = Problem(kernel, node)
    launches: list[tuple[_Candidate, Size]] = []
    for candidate in _candidates(problem):
        gate = one_if_zero(candidate.unless, *(earlier for _, earlier in launches))
        if gate != 0:
            launches.append((candidate, gate))
    further_splits = sum(gate * excess(candidate.splits, 1) for candidate, gate in launches)
    splits, is_split = further_splits + 1, 1 - one_if_zero(further_splits)
    partials = kernel.reserve(problem.dtype, is_split * splits * node.output.type.size)
    for candidate, gate in launches:
        candidate.variant.emit(gate, SplitK(problem, candidate.splits, partials))
    if is_split != 0:
        SplitK(problem, splits, partials).emit_reduction(is_split)


def _candidates(problem: Problem) -> list[_Candidate]:
    def gemv(rows: int, unless: Size = 0, is_transposed: bool = False) -> _Candidate:
        variant = Gemv(problem, rows, is_transposed)
        return _Candidate(variant, variant.splits, unless)

    few = _FEW_FOR_TENSOR_CORES if _uses_tensor_cores(problem) else _FEW
    (least, most), columns = dims.bounds(problem.rows), dims.bounds(problem.columns)[1]
    if columns <= _FEW_FOR_TENSOR_CORES and columns < most:
        return [gemv(int(columns), is_transposed=True)]
    if isinstance(problem.rows, int) and problem.rows <= few:
        return [gemv(problem.rows)]
    candidates = []
    least = max(least, math.gcd(*dims.terms_of(problem.rows).values()))  # No rows need no launch.
    if least <= 1:
        candidates.append(gemv(1, unless=excess(problem.rows, 1)))
    if least <= few:
        candidates.append(gemv(_ROWS_AT_A_TIME, unless=excess(problem.rows, few)))
    return candidates + _gemm_candidates(problem)


def _uses_tensor_cores(problem: Problem) -> bool:
    dtype = problem.factor_dtype
    return dtype.is_half or (dtype is DType.float32 and problem.kernel.target.tf32)


def _gemm_candidates(problem: Problem) -> list[_Candidate]:
    """Larger tiles come first, each for the sizes at which it has enough blocks and is aligned."""
    sizes = problem.rows, problem.columns, problem.depth
    # The small tiles are chosen for the least value of the dims that brings each size up to
    # `_SMALL`, or as near as it gets.
    least = next(
        typical
        for typical in (1, 4, 16, _SMALL)
        if all(estimate(n, typical) >= min(estimate(n, _SMALL), _SMALL) for n in sizes)
    )
    small, splits = _fastest(problem, least, assume_aligned=False)
    if not dims.symbols(problem.count, *sizes):
        return [_Candidate(small, splits)]
    middle, _ = _fastest(problem, 16 * least, assume_aligned=True)
    large, _ = _fastest(problem, _LARGE, assume_aligned=True)
    is_same = large.config == small.config and large.misalignment == 0
    gemms = [] if is_same else [large]
    slow, medium, fast = (gemm.config.rate for gemm in (small, middle, large))
    if _WORTH_A_KERNEL * slow <= medium <= fast / _WORTH_A_KERNEL:
        gemms.append(middle)
    candidates = []
    for gemm in gemms:
        missing_blocks = excess(problem.kernel.target.multiprocessors * 2 // 3, gemm.blocks)
        candidates.append(_Candidate(gemm, 1, unless=missing_blocks + gemm.misalignment))
    return [*candidates, _Candidate(small, _most_splits(small))]


def _most_splits(gemm: Gemm) -> Size:
    """Enough for two blocks on each multiprocessor, if k is long enough for that many."""
    worthwhile = gemm.problem.depth // (_STEPS_OF_A_SPLIT * gemm.block_k)
    return count_splits(2 * gemm.kernel.target.multiprocessors, gemm.blocks, worthwhile)


def _fastest(problem: Problem, typical: int, *, assume_aligned: bool) -> tuple[Gemm, int]:
    """The tiles and splits that a simple cost model favors, if each dim were `typical`."""
    timed = []
    results, depth = (estimate(n, typical) for n in (problem.node.output.type.size, problem.depth))
    for gemm in _feasible_gemms(problem, assume_aligned):
        config, blocks = gemm.config, estimate(gemm.blocks, typical)
        for splits in range(1, estimate(_most_splits(gemm), typical) + 1):
            waves = math.ceil(blocks * splits / problem.kernel.target.multiprocessors)
            cycles = waves * config.block_m * config.block_n * depth / (splits * config.rate)
            cycles += _BLOCK_CYCLES * (1 + waves / 4)
            if splits > 1:
                traffic = 2 * splits * results * problem.dtype.itemsize
                cycles += _LAUNCH_CYCLES + traffic / _CACHE_BYTES_PER_CYCLE
            timed.append((cycles, (gemm, splits)))
    return min(timed, key=lambda pair: pair[0])[1]


def _feasible_gemms(problem: Problem, assume_aligned: bool) -> Iterator[Gemm]:
    """Those whose stages fit shared memory, and whose threads fit their registers."""
    dtype, target = problem.factor_dtype, problem.kernel.target
    room = target.shared_bytes if target.capability >= 90 else _PORTABLE_SHARED_BYTES
    tables: list[tuple[type[WarpMma], Sequence[Config]]] = [(TensorCoreMma, _MMA_CONFIGS)]
    if not _uses_tensor_cores(problem):
        tables = [(SimtMma, _SIMT_CONFIGS if dtype.bits == 32 else _SIMT_64_BIT_CONFIGS)]
    elif target.is_hopper and dtype.is_half:
        tables.insert(0, (WarpgroupMma, _WGMMA_CONFIGS))
    for warp_mma, configs in tables:
        for config in configs:
            gemm = Gemm(problem, config, warp_mma, assume_aligned)
            left, right = gemm.loaders
            if (
                gemm.shared_bytes <= room
                and left.registers + right.registers <= config.spare_registers
                and right.width >= problem.right.least_width
            ):
                yield gemm
