"""The generator of `RoundGroups`, which computes a row and rounds it while it is in cache."""

from __future__ import annotations

import math
import operator
from functools import partial, reduce

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, split_evenly
from stagec.compiler.codegen.cpu.reductions.folds import reduce_row
from stagec.compiler.codegen.math.floats import is_finite, nearest
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops.rounding import GROUP_TAIL, GROUP_UNIT, INT8_MAX

#: The instructions that round one vector.
_COST = 12


def emit_round_groups(kernel: Kernel, node: Node) -> None:
    assert isinstance(node.op, ops.RoundGroups)
    b, op, (x,), width = kernel.builder, node.op, node.inputs, kernel.width
    leading, depth = x.shape[:-1], int(x.shape[-1])
    padded = int(dims.round_up(depth, op.group_size))
    row = kernel.scratch(DType.float32, padded)
    row.fill(depth // width * width, padded, b.constant(0, DType.float32, width))
    cost = sum(map(cost_of, kernel.graph.nodes))
    with kernel.each(split_evenly(kernel, dims.product(leading), depth * (cost + _COST))) as number:
        index = kernel.unflatten(number, leading)
        reduce_row(kernel, index)

        def save(lanes: Lanes) -> None:
            element = kernel.elements.at(x, (*index, lanes.position), lanes.mask)
            lanes.store(row, lanes.masked(element.spread(lanes.width), 0))

        kernel.sweep(depth, width, save)
        operands = row, padded // op.group_size, kernel.address(node.output, (*index, 0))
        name = f"round_groups_{op.group_size}_{op.terms}_{op.is_paired:d}"
        b.call_routine(name, partial(_round_groups, op, width), *operands)


def _round_groups(
    op: ops.RoundGroups, width: int, b: Builder, row: Ptr, count: Val, words: Ptr
) -> None:
    with b.loop(0, count) as number:
        group, target = row + number * op.group_size, words + number * op.group_words
        scale = _scale_of([(group + i).load(width) for i in range(0, op.group_size, width)])
        divisor, total = (scale > 0).select(scale, 1), b.constant(0, DType.int32, width)
        for i in range(0, op.group_size, GROUP_UNIT):
            codes = _codes((group + i).load(GROUP_UNIT) / divisor)
            (target.cast(op.code_dtype) + i).store(codes.to(op.code_dtype))
            total += codes.fold(operator.add, width)
        tail = target + (op.group_words - GROUP_TAIL)
        tail[0], tail[1] = scale.bitcast(DType.int32), _last_word(op, total)


def _last_word(op: ops.RoundGroups, sums: Val) -> Val:
    if not op.is_paired:
        return sums.fold(operator.add)
    four = sums.fold(operator.add, 4)
    low, high = (four.lane(i) + four.lane(i + 1) for i in (0, 2))
    return (low & 0xFFFF) | (high << 16)


def _scale_of(vectors: list[Val]) -> Val:
    # As integers, magnitudes keep their order, and NaN is the greatest.
    peak = reduce(Val.maximum, (abs(x).bitcast(DType.int32) for x in vectors)).fold(Val.maximum)
    scale = peak.bitcast(DType.float32) / INT8_MAX
    return is_finite(scale).select(scale, math.nan)


def _codes(ratios: Val) -> Val:
    """A ratio is out of range only if its scale is subnormal or NaN."""
    below = (ratios < INT8_MAX).select(ratios, INT8_MAX)
    return nearest((below > -INT8_MAX).select(below, -INT8_MAX)).to(DType.int32)
