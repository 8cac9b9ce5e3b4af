"""Multiplies quantized weights by activations that are rounded in groups, as integers."""

from __future__ import annotations

from stagec.compiler.passes import dots
from stagec.compiler.passes.packing import width_for_columns
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.ops.int4 import NIBBLES
from stagec.ir.ops.rounding import GROUP_TAIL, STEP_TERMS, UNSIGNED_SHIFT
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget, Target, enabled_features

#: The bytes of a word, each of which has the codes of two columns.
_BYTES = NIBBLES // 2


def instruction_for(target: Target, format: str) -> str | None:
    """The best instruction for 8-bit activations and weights of `format`, if the target has one."""
    instruction = dots.instruction_for(target, DType.int8, DType.int8)
    if instruction != "pmaddwd" or format == "int8":
        return instruction
    assert isinstance(target, CpuTarget)
    return "pmaddubsw" if "ssse3" in enabled_features(target.features) else None


def int8_panels(codes: Term, op: ops.GroupedMatMul, target: CpuTarget) -> Term:
    """The int8 `codes` of a matrix, in the panels that `op` reads."""
    codes = dots.in_whole_steps(codes, -2, op.group_size)
    if op.instruction == "vpdpbusd":
        codes = (codes.cast(DType.int16) + UNSIGNED_SHIFT).cast(DType.uint8)
    width = width_for_columns(target, DType.int32, op.columns)
    return dots.interleaved(codes, STEP_TERMS[op.instruction], width)


def int4_panels(words: Term, op: ops.GroupedMatMul) -> Term:
    """The `words` of a `QuantizeInt4`, in the panels that `op` reads.

    Each byte of the words becomes a panel, whose own words hold that byte of four rows.
    """
    *batch, count, vectors, lanes = words.shape
    size, panels = op.group_size, dims.product([*batch, count])
    groups = vectors // (size + NIBBLES)
    by_group = words.reshape(panels, groups, size + NIBBLES, lanes)

    def rows(start: int, length: int) -> Term:
        shape = (panels, groups, length, lanes)
        return by_group.apply(ops.Slice((0, 0, start, 0), shape, (1,) * 4))

    codes = rows(0, size).reshape(panels, 1, groups, size // _BYTES, _BYTES, lanes)
    codes = codes.broadcast(panels, _BYTES, *codes.shape[2:])
    byte, term = (codes.positions(axis).cast(DType.int32) * 8 for axis in (1, 4))
    placed = (codes.map("bitwise_right_shift", byte) & 0xFF).map("bitwise_left_shift", term)
    steps = placed.reduce("sum", 4).reshape(panels, _BYTES, groups, size // _BYTES, lanes)
    tails = rows(size, NIBBLES).reshape(panels, groups, _BYTES, GROUP_TAIL, lanes)
    joined = steps.apply(ops.Concat(3), tails.permute(0, 2, 1, 3, 4))
    return joined.reshape(*batch, count * _BYTES, vectors // _BYTES, lanes)
