"""Multiplies int8 weights by activations that are rounded in groups, as integers."""

from __future__ import annotations

from stagec.compiler.passes import dots
from stagec.compiler.passes.packing import width_for_columns
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.ops.rounding import UNSIGNED_SHIFT
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget


def matmul_for(target: CpuTarget, columns: int, size: int, instruction: str) -> ops.GroupedMatMul:
    """The op for groups of `size`, on a target that multiplies one row by the `instruction`."""
    has_pairs = instruction == "sdot" and dots.has_row_pairs(target)
    return ops.GroupedMatMul(columns, size, "smmla" if has_pairs else instruction)


def int8_panels(codes: Term, op: ops.GroupedMatMul, target: CpuTarget) -> Term:
    """The int8 `codes` of a matrix, in the panels that `op` reads."""
    codes = dots.in_whole_steps(codes, -2, op.group_size)
    if op.instruction == "vpdpbusd":
        codes = (codes.cast(DType.int16) + UNSIGNED_SHIFT).cast(DType.uint8)
    width = width_for_columns(target, DType.int32, op.columns)
    return dots.interleaved(codes, op.terms, width)
