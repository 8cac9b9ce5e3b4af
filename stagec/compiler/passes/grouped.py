"""Multiplies int8 weights by activations that are rounded in groups, as integers."""

from __future__ import annotations

from stagec.compiler.passes import dots
from stagec.compiler.passes.packing import width_for_columns
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.ops.rounding import STEP_TERMS, UNSIGNED_SHIFT
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget


def int8_panels(codes: Term, op: ops.GroupedMatMul, target: CpuTarget) -> Term:
    """The int8 `codes` of a matrix, in the panels that `op` reads."""
    codes = dots.in_whole_steps(codes, -2, op.group_size)
    if op.instruction == "vpdpbusd":
        codes = (codes.cast(DType.int16) + UNSIGNED_SHIFT).cast(DType.uint8)
    width = width_for_columns(target, DType.int32, op.columns)
    return dots.interleaved(codes, STEP_TERMS[op.instruction], width)
