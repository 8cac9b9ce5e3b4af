"""Chooses the tiles that multiply the panels of a dot-product instruction."""

from __future__ import annotations

from stagec.compiler.codegen.cpu import amx
from stagec.compiler.codegen.cpu.amx_tiles import FEWEST_ROWS, AmxTiling
from stagec.compiler.codegen.cpu.dots import DotTiling
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.row_pairs import PairTiling
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.ops.dots import DOTS, ROW_PAIRS

#: Vectors finish a smaller product in the time that it takes to configure AMX.
_LEAST_WORK = 1 << 14


def dot_tiling(
    kernel: Kernel, rows: Size, instruction: str, width: int, work: Size = _LEAST_WORK
) -> DotTiling:
    """The fastest tiles for `rows` rows, and panels of `width` columns for the `instruction`.

    `work` is the steps of the whole product, times its rows and its columns.
    """
    if instruction in ROW_PAIRS:
        return PairTiling(kernel.target, rows, instruction, width)
    has_amx = instruction in ("vpdpbusd", "vdpbf16ps") and width % amx.SIDE == 0
    has_amx = has_amx and amx.serves(kernel.target, DOTS[instruction].left)
    if has_amx and dims.bounds(rows)[1] >= FEWEST_ROWS and dims.bounds(work)[1] >= _LEAST_WORK:
        return AmxTiling(kernel, rows, instruction, width)
    return DotTiling(kernel.target, rows, instruction, width)
