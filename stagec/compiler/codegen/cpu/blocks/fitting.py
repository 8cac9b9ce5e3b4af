"""The generator of `FitBlocks`, which searches for the scales that round weights best.

Each lane works on one column.
"""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import OFFSET, SCALE, Group
from stagec.compiler.codegen.cpu.int4 import fit_line
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.math.conversions import round_to, to_storage
from stagec.compiler.codegen.math.floats import nearest
from stagec.ir import dims, ops
from stagec.ir.block_formats import STEP, BlockFormat
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

#: How many scales a group tries. They put its largest weight near the lowest code: from so many
#: steps short of it, to so many beyond, where that weight is clipped.
_TRIALS, _SHORT, _BEYOND = 12, 1.25, 1.0
#: The multiple that puts the largest weight of a block at the lowest code.
_LARGEST_MULTIPLE = 116


def emit_fit_blocks(kernel: Kernel, node: Node) -> None:
    """A task makes one panel."""
    assert isinstance(node.op, ops.FitBlocks)
    b, op, (source,) = kernel.builder, node.op, node.inputs
    format, lanes, depth = op.blocks, op.lanes, source.shape[-2]
    *batch, panel = kernel.split_into_tasks(*node.output.shape[:-2])
    matrix = Operand(kernel, source, source.dtype, lambda row, column: (*batch, row, column))
    columns, size = kernel.block(source.shape[-1], 2 * lanes, panel), format.span * 2 * lanes
    scratch, zeros = kernel.scratch(DType.float32, size), b.constant(0, DType.float32, lanes)
    words = kernel.address(node.output, (*batch, panel, 0, 0))
    words.fill(0, int(node.output.shape[-2]) * lanes, b.constant(0, DType.int32, lanes))
    with kernel.each(dims.ceil_divide(depth, format.span)) as number:
        rows = kernel.block(depth, format.span, number)
        scratch.fill(0, size, zeros)
        matrix.copy_panels(rows, columns, scratch, format.span, lanes)
        block = kernel.pointer(words, number * (format.vectors(format.span) * lanes))
        name, fit = f"fit_{op.format}x{lanes}", partial(_fit_block, format, lanes)
        b.call_routine(name, fit, scratch, kernel.value(rows.length), block)


def _fit_block(
    format: BlockFormat, lanes: int, b: Builder, halves: Ptr, count: Val, block: Ptr
) -> None:
    """`halves` is `[2, span, lanes]`, and is zero after its first `count` rows."""
    with b.loop(0, 2) as half:
        weights, first = (
            halves + half * (format.span * lanes),
            Group(format, lanes, block, half * 0),
        )
        if not format.is_nested:
            scale, offset = fit_line(b, weights, count, format.span, lanes)
            for field, number in ((SCALE, scale), (OFFSET, offset)):
                first.floats(field, half).store(to_storage(number, format.dtype))
            _write_codes(first, half, weights, scale, offset)
        else:
            peak = abs(_peak(weights, count, lanes))
            unit = round_to(peak / (format.zero * _LARGEST_MULTIPLE), format.dtype)
            first.floats(SCALE, half).store(to_storage(unit, format.dtype))
            with b.loop(0, count.ceil_divide(format.group_size)) as number:
                group = Group(format, lanes, block, number)
                own = weights + number * (format.group_size * lanes)
                multiple = _best_multiple(format, own, unit)
                group.multiples(SCALE, half).store(multiple.to(DType.int32).to(DType.int8))
                _write_codes(group, half, own, multiple * unit, unit.like(0))


def _peak(weights: Ptr, count: Val, lanes: int) -> Val:
    """The weight with the largest magnitude."""

    def larger(i: Val, peak: list[Val]) -> list[Val]:
        weight = (weights + i).load(lanes)
        return [(abs(weight) > abs(peak[0])).select(weight, peak[0])]

    b = weights.builder
    return b.fold(0, count * lanes, [b.constant(0, DType.float32, lanes)], larger, lanes)[0]


def _nearest_within(x: Val, lowest: int, highest: int) -> Val:
    """The nearest whole number in this range. For NaN it is the lowest."""
    above = (x > lowest).select(x, lowest)
    return nearest((above < highest).select(above, highest))


def _best_multiple(format: BlockFormat, weights: Ptr, unit: Val) -> Val:
    """The multiple of `unit` that, as the group's scale, leaves the least squared error.

    Its sign gives the largest weight the lowest code, which has no counterpart above zero.
    """
    b, lanes, size, zero = weights.builder, unit.lanes, format.group_size, format.zero
    units = b.stack(DType.float32, size * lanes)  # In these no square overflows.
    with b.loop(0, size * lanes, lanes) as i:
        (units + i).store((unit > 0).select((weights + i).load(lanes) / unit, 0))
    peak, zeros = _peak(units, b.index(size), lanes), unit.like(0)

    def try_one(trial: Val, best: list[Val]) -> list[Val]:
        reach = trial.to(DType.float32) * ((_SHORT + _BEYOND) / (_TRIALS - 1)) + (zero - _SHORT)
        # A group of small weights must not get a scale that clips most of them.
        length = _nearest_within(abs(peak) / reach, 1, DType.int8.highest)
        multiple = (peak > 0).select(-length, length)
        inverse = 1 / multiple

        def add(i: Val, sums: list[Val]) -> list[Val]:
            xs = [(units + i + j * lanes).load(lanes) for j in range(len(sums))]
            errors = [
                b.fma(_nearest_within(x * inverse, -zero, zero - 1), -multiple, x) for x in xs
            ]
            return [b.fma(x, x, total) for x, total in zip(errors, sums, strict=True)]

        even, odd = b.fold(0, size * lanes, [zeros] * 2, add, 2 * lanes, runs=True)
        is_better = even + odd < best[0]
        return [is_better.select(even + odd, best[0]), is_better.select(multiple, best[1])]

    return b.fold(0, _TRIALS, [unit.like(float("inf")), zeros], try_one)[1]


def _write_codes(group: Group, half: Val, weights: Ptr, scale: Val, offset: Val) -> None:
    b, format, lanes = weights.builder, group.format, group.lanes
    lowest, highest = -format.zero, (1 << format.bits) - 1 - format.zero
    with b.loop(0, format.group_size // STEP) as step:
        words = b.constant(0, DType.uint32, lanes)
        for term in range(STEP):
            weight = (weights + (step * STEP + term) * lanes).load(lanes)
            code = _nearest_within((weight - offset) / scale, lowest, highest) + format.zero
            words |= code.to(DType.int32).bitcast(DType.uint32) << 8 * term
        group.add_codes(step, half, words)
