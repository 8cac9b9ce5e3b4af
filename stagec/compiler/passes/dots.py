"""Gives matmuls of 8-bit integers and of bfloat16 to the CPU's dot-product instructions.

An instruction takes its integers with one sign only. An operand of the other sign is shifted by
128, and what that adds to each sum is taken off again, so the result stays exact.
"""

from __future__ import annotations

from stagec.compiler.passes.packing import Asserted, pack_panels, width_for_columns
from stagec.compiler.passes.patterns import moves_behind, windows_behind
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import View
from stagec.ir.ops.dots import DOTS, PAIRED_LIMIT
from stagec.ir.ops.terms import Term
from stagec.runtime.target import CpuTarget, Target, enabled_features

_SHIFT = 128
_ROWS_WORTH_PACKING = 16


def instruction_for(target: Target, left: DType, right: DType) -> str | None:
    """The best of `DOTS` that takes a row of these dtypes, if the target has one.

    AMX reads the same panels as the instruction for vectors, so only the generator tells of it.
    """
    if not isinstance(target, CpuTarget):
        return None
    features, is_x86 = enabled_features(target.features), target.triple.startswith("x86")
    if {left, right} <= ops.BYTES:
        if is_x86:
            return "vpdpbusd" if features & {"avx512vnni", "avxvnni"} else "pmaddwd"
        return "sdot" if "dotprod" in features else None
    if left is right is DType.bfloat16:
        return "vdpbf16ps" if "avx512bf16" in features else "bfdot" if "bf16" in features else None
    return None


def has_row_pairs(target: CpuTarget) -> bool:
    return "i8mm" in enabled_features(target.features)


def by_dot_products(left: Term, right: Term, is_weight: bool, target: Target) -> Term | None:
    """`left @ right`, summed in 32 bits. None if the target has no instruction that gains."""
    instruction = instruction_for(target, left.dtype, right.dtype)
    if instruction is None or not (is_weight or _pays_for_packing(left, right)):
        return None
    assert isinstance(target, CpuTarget)
    if instruction == "sdot" and has_row_pairs(target):
        instruction = _for_row_pairs(left, right) or instruction
    can_pair = instruction == "pmaddwd" and "ssse3" in enabled_features(target.features)
    are_small = _are_small(right) if can_pair and is_weight else None
    instruction = instruction if are_small is None else "pmaddubsw"
    dot = DOTS[instruction]
    left_shift, right_shift = _shift(left.dtype, dot.left), _shift(right.dtype, dot.right)
    rows, columns = _stored_as(left, dot.left), _shifted(right, dot.right)
    width = width_for_columns(target, dot.accumulator, right.shape[-1])
    panels = interleaved(in_whole_steps(columns, -2, dot.terms), dot.terms, width)
    panels = panels if are_small is None else panels.apply(Asserted(), are_small)
    op = ops.DotMatMul(right.shape[-1], instruction)
    product = in_whole_steps(rows, -1, dot.terms).apply(op, panels)
    # With l = left + a and r = right + b: left * right = l * r - a * r - b * left.
    if left_shift:
        product -= columns.cast(DType.int32).reduce("sum", -2) * left_shift
    if right_shift:
        product -= left.cast(DType.int32).reduce("sum", -1) * right_shift
    return product


def _for_row_pairs(left: Term, right: Term) -> str | None:
    """The instruction of i8mm, unless its longer steps would need a padded copy of the rows."""
    name = "smmla" if left.dtype.is_signed else "usmmla" if right.dtype.is_signed else "ummla"
    windows = windows_behind(left.value)
    run = left.shape[-1] if windows is None else windows.operands[0].shape[-1]
    return None if run % DOTS["sdot"].terms == 0 and run % DOTS[name].terms != 0 else name


def small_weights(value: Value) -> list[Value]:
    """The weights that are marked as small, and of which `value` has only elements and zeros."""
    moves = moves_behind(value, View, ops.Pad)[1]
    return [move.output for move in moves if isinstance(move.op, ops.SmallWeight)]


def _are_small(right: Term) -> Term | None:
    """If `right` holds only zeros and a weight that is marked as small: whether that is true."""
    if not (marked := small_weights(right.value)):
        return None
    weight = Term(right.emit, marked[-1]).reshape(marked[-1].type.size)
    return ((weight >= -PAIRED_LIMIT) & (weight <= PAIRED_LIMIT)).reduce("min", 0)


def _pays_for_packing(left: Term, right: Term) -> bool:
    """Whether enough rows share `right`. If only the run knows, integers have more to gain."""
    rows = dims.product(left.shape[:-1]) if right.rank == 2 else left.shape[-2]
    fewest, most = dims.bounds(rows)
    return (most if left.dtype.is_integer else fewest) >= _ROWS_WORTH_PACKING


def _shift(source: DType, wanted: DType) -> int:
    """What must be added to each number of `source` for it to fit `wanted`."""
    if source is wanted or wanted not in ops.BYTES:
        return 0
    return -_SHIFT if wanted.is_signed else _SHIFT


def _shifted(x: Term, dtype: DType) -> Term:
    if not _shift(x.dtype, dtype):
        return x.cast(dtype)
    return x.cast(DType.uint8).map("bitwise_xor", _SHIFT).cast(dtype)


def _stored_as(x: Term, dtype: DType) -> Term:
    """`x` shifted to `dtype`. That happens ahead of its views and padding, where it is computed."""
    if x.dtype is dtype:
        return x
    moves: list[Node] = []
    value = x.value
    while value.node is not None and isinstance(value.op, View | ops.Pad):
        moves.append(value.node)
        value = value.operands[0]
    converted = _shifted(Term(x.emit, value), dtype).apply(ops.Stored())
    for move in reversed(moves):
        fills = [_shifted(Term(x.emit, fill), dtype) for fill in move.inputs[1:]]
        converted = converted.apply(move.op, *fills)
    return converted


def in_whole_steps(x: Term, axis: int, terms: int) -> Term:
    """`x` with zeros after its terms, up to a multiple of `terms`."""
    after = [0] * x.rank
    after[axis] = dims.round_up(x.shape[axis], terms) - x.shape[axis]
    return x.apply(ops.Pad((0,) * x.rank, tuple(after)), x.like(0)) if after[axis] != 0 else x


def interleaved(matrices: Term, terms: int, width: int) -> Term:
    """`[..., depth, columns]` in the panels of a `DotMatMul`."""
    panels = pack_panels(matrices, width)
    *leading, depth, _ = panels.shape
    steps = panels.reshape(*leading, depth // terms, terms, width).transpose()
    return steps.reshape(*leading, depth // terms, width * terms)
