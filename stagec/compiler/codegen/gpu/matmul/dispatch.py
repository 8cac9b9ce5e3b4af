"""Chooses the launches of a matmul: thin or tiled, the tiles' size, and the parts of the depth.

Where sizes are symbolic there are several choices, and each run launches just one of them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stagec.compiler.codegen.common.sizes import estimate, excess
from stagec.compiler.codegen.gpu.matmul.gemm import Tiled, TileShape
from stagec.compiler.codegen.gpu.matmul.gemv import Thin
from stagec.compiler.codegen.gpu.matmul.loaders import Tile
from stagec.compiler.codegen.gpu.matmul.problem import Product
from stagec.compiler.codegen.gpu.matmul.warp_mma import Core, ScalarCore, TensorCore, WarpGroupCore
from stagec.compiler.codegen.gpu.warp import WARP
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.target import GpuTarget


class Choice(NamedTuple):
    """A way to multiply, for the runs in which `obstacle` is zero and no earlier way applies."""

    way: Thin | Tiled
    parts: Size
    obstacle: Size = 0


_ANY = float("inf")
_TENSOR_SHAPES = (
    TileShape(128, 256, 128, (2, 4), 4, 900, 26),
    TileShape(128, 128, 128, (2, 2), 3, 800, 24),
    TileShape(128, 128, 128, (2, 4), 3, 650, 80),
    TileShape(128, 64, 128, (2, 2), 3, 550, 80),
    TileShape(64, 64, 128, (2, 2), 4, 400, 80),
    TileShape(32, 64, 128, (2, 2), 4, 250, 80),
    TileShape(64, 64, 64, (2, 4), 3, 200, 80),
    TileShape(32, 64, 64, (2, 2), 3, 150, _ANY),
)
_WARP_GROUP_SHAPES = (
    TileShape(128, 256, 128, (8, 1), 4, 1600, 60, lag=1),
    TileShape(128, 128, 128, (8, 1), 3, 1400, 40, residents=2),
    TileShape(128, 64, 128, (8, 1), 4, 1000, 60, residents=2),
    TileShape(64, 64, 128, (4, 1), 4, 600, 120),
)
_SCALAR_SHAPES = (
    TileShape(128, 64, 64, (4, 1), 3, 100, 56),
    TileShape(64, 64, 64, (2, 2), 3, 80, 80),
    TileShape(32, 64, 64, (2, 2), 4, 60, _ANY),
)
_WIDE_SHAPES = (
    TileShape(64, 64, 64, (4, 2), 3, 40, 80),
    TileShape(32, 32, 64, (2, 2), 3, 25, _ANY),
)

#: The most rows of a thin product, where the alternative is the tensor cores and where it is not.
_FEW_FOR_TENSOR_CORES, _FEW = 8, 16
#: The rows that a thin product takes at a time if their number is symbolic and above one.
_ROWS_AT_A_TIME = 4
#: The values of a symbolic size that the small and the large tiles are chosen for.
_SMALL, _LARGE = 64, 4096
#: Tiles of a middle size are compiled if the rates on both sides differ by this factor.
_WORTH_A_KERNEL = 1.35
#: The cycles that a block spends outside its main loop, and that a second launch takes.
_BLOCK_CYCLES, _LAUNCH_CYCLES = 1500, 4000
_CACHE_BYTES_PER_CYCLE = 2000
#: The steps that a part of the depth has at least.
_STEPS_OF_A_PART = 8
#: Code for sm_80 also runs on GPUs that have no more shared memory than this.
_PORTABLE_SHARED_BYTES = 99 << 10


def choose(product: Product, target: GpuTarget) -> list[Choice]:
    few = _FEW_FOR_TENSOR_CORES if _uses_tensor_cores(product, target) else _FEW
    (least, most), columns = dims.bounds(product.rows), dims.bounds(product.columns)[1]
    if columns <= _FEW_FOR_TENSOR_CORES and columns < most:
        return [_thin(product, target, int(columns), is_turned=True)]
    if isinstance(product.rows, int) and product.rows <= few:
        return [_thin(product, target, product.rows)]
    choices = []
    least = max(least, math.gcd(*dims.terms_of(product.rows).values()))  # No rows need no launch.
    if least <= 1:
        choices.append(_thin(product, target, 1)._replace(obstacle=excess(product.rows, 1)))
    if least <= few:
        several = _thin(product, target, _ROWS_AT_A_TIME)
        choices.append(several._replace(obstacle=excess(product.rows, few)))
    return choices + _tiled(product, target)


def _uses_tensor_cores(product: Product, target: GpuTarget) -> bool:
    dtype = product.factor_dtype
    return dtype.is_half or (dtype is DType.float32 and target.tf32)


def _thin(product: Product, target: GpuTarget, rows: int, is_turned: bool = False) -> Choice:
    way = Thin.plan(product, target, rows, is_turned)
    return Choice(way, way.parts(target))


def _tiled(product: Product, target: GpuTarget) -> list[Choice]:
    """Larger tiles come first, each for the sizes at which it has enough blocks."""
    sizes = product.rows, product.columns, product.depth
    least = next(
        typical
        for typical in (1, 4, 16, _SMALL)
        if all(estimate(n, typical) >= min(estimate(n, _SMALL), _SMALL) for n in sizes)
    )
    small, parts = _fastest(product, target, least, hopeful=False)
    if not dims.symbols(product.count, *sizes):
        return [Choice(small, parts)]
    middle, large = (_fastest(product, target, n, hopeful=True)[0] for n in (16 * least, _LARGE))
    ways = [large] if large != small else []
    if (
        _WORTH_A_KERNEL * small.shape.rate
        <= middle.shape.rate
        <= large.shape.rate / _WORTH_A_KERNEL
    ):
        ways.append(middle)
    choices = []
    for way in ways:
        too_few = excess(target.multiprocessors * 2 // 3, way.blocks)
        misaligned = dims.add(way.tiles[0].obstacle, way.tiles[1].obstacle)
        choices.append(Choice(way, 1, dims.add(too_few, misaligned)))
    return [*choices, Choice(small, _most_parts(small, target))]


def _most_parts(way: Tiled, target: GpuTarget) -> Size:
    """Enough parts for two blocks on each multiprocessor, if the depth is worth that many."""
    room = dims.floor_divide(2 * target.multiprocessors, dims.maximum(way.blocks, 1))
    worth = dims.floor_divide(way.product.depth, _STEPS_OF_A_PART * way.tiles[0].depth)
    return dims.maximum(dims.minimum(room, worth), 1)


def _fastest(
    product: Product, target: GpuTarget, typical: int, *, hopeful: bool
) -> tuple[Tiled, int]:
    """The tiles and parts that a simple model favors, if each symbolic size were `typical`."""
    timed = []
    results, depth = (estimate(n, typical) for n in (product.node.output.type.size, product.depth))
    for way in _ways(product, target, hopeful):
        shape, blocks = way.shape, estimate(way.blocks, typical)
        for parts in range(1, estimate(_most_parts(way, target), typical) + 1):
            waves = -(-blocks * parts // target.multiprocessors)
            cycles = waves * shape.rows * shape.columns * depth / (parts * shape.rate)
            cycles += _BLOCK_CYCLES * (1 + waves / 4)
            if parts > 1:
                traffic = 2 * parts * results * product.dtype.itemsize
                cycles += _LAUNCH_CYCLES + traffic / _CACHE_BYTES_PER_CYCLE
            timed.append((cycles, (way, parts)))
    return min(timed, key=lambda pair: pair[0])[1]


def _shapes(product: Product, target: GpuTarget) -> list[tuple[type[Core], TileShape]]:
    dtype = product.factor_dtype
    if not _uses_tensor_cores(product, target):
        return [(ScalarCore, s) for s in (_SCALAR_SHAPES if dtype.bits == 32 else _WIDE_SHAPES)]
    of_groups = _WARP_GROUP_SHAPES if target.is_hopper and dtype.is_half else ()
    return [*((WarpGroupCore, s) for s in of_groups), *((TensorCore, s) for s in _TENSOR_SHAPES)]


def _ways(product: Product, target: GpuTarget, hopeful: bool) -> list[Tiled]:
    """The shapes whose stages fit shared memory, and whose threads fit their registers."""
    dtype = product.factor_dtype
    room = target.shared_bytes if target.capability >= 90 else _PORTABLE_SHARED_BYTES
    found = []
    for core, shape in _shapes(product, target):
        sizes = shape.line_bytes // dtype.itemsize, WARP * shape.warps[0] * shape.warps[1]
        left = Tile.plan(product.left, dtype, shape.rows, *sizes, hopeful=hopeful)
        right = Tile.plan(product.right, dtype, shape.columns, *sizes, hopeful=hopeful)
        way = Tiled(product, shape, (left, right), core)
        fits = (
            way.shared_bytes <= room and left.registers + right.registers <= shape.spare_registers
        )
        if fits and right.width >= product.right.least_width:
            found.append(way)
    return found
