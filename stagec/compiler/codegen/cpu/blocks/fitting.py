"""The generator of `FitBlocks`, which searches for the scales that round weights best.

Each lane works on one column.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import SCALE, Group
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.line_fit import fit_line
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
#: The multiple that puts the largest weight of a block at the lowest code, and the largest one.
_USUAL_MULTIPLE, _MOST_MULTIPLE = 116, 127
#: Gives the group of a block that has a number.
_GroupAt: TypeAlias = Callable[[Val], Group]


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
    fit = _fit_line if not format.is_nested else _fit_lines if format.has_offsets else _fit_scales
    with b.loop(0, 2) as half:
        fit(
            partial(Group, format, lanes, block), half, halves + half * (format.span * lanes), count
        )


def _fit_line(group_at: _GroupAt, half: Val, weights: Ptr, count: Val) -> None:
    """Gives the only group of a block a scale and an offset."""
    group = group_at(count.like(0))
    line = fit_line(count.builder, weights, count, group.format.span, group.lanes)
    stored = [_write_unit(group, field, half, number) for field, number in enumerate(line)]
    _write_codes(group, half, weights, *stored)


def _fit_lines(group_at: _GroupAt, half: Val, weights: Ptr, count: Val) -> None:
    """Fits a scale and an offset to each group, and rounds those to multiples of the block's."""
    b, first = count.builder, group_at(count.like(0))
    format, lanes, size = first.format, first.lanes, first.format.group_size
    groups, fitted = (
        count.ceil_divide(size),
        [b.stack(DType.float32, format.groups * lanes) for _ in range(2)],
    )
    with b.loop(0, groups) as number:
        own, rows = weights + number * (size * lanes), (count - number * size).minimum(size)
        for numbers, found in zip(fitted, fit_line(b, own, rows, size, lanes), strict=True):
            (numbers + number * lanes).store(found)
    peaks = (abs(_peak(numbers, groups, lanes)) for numbers in fitted)
    units = [_write_unit(first, field, half, x / _MOST_MULTIPLE) for field, x in enumerate(peaks)]
    with b.loop(0, groups) as number:
        group, line = group_at(number), []
        for field, (numbers, unit) in enumerate(zip(fitted, units, strict=True)):
            ratio = (numbers + number * lanes).load(lanes) / unit
            multiple = _nearest_within(ratio, -_MOST_MULTIPLE, _MOST_MULTIPLE)
            group.multiples(field, half).store(multiple.to(DType.int32).to(DType.int8))
            line.append(multiple * unit)
        _write_codes(group, half, weights + number * (size * lanes), *line)


def _fit_scales(group_at: _GroupAt, half: Val, weights: Ptr, count: Val) -> None:
    """Gives each group the best multiple of the block's scale."""
    first = group_at(count.like(0))
    format, lanes = first.format, first.lanes
    peak = abs(_peak(weights, count, lanes))
    unit = _write_unit(first, SCALE, half, peak / (format.zero * _USUAL_MULTIPLE))
    with count.builder.loop(0, count.ceil_divide(format.group_size)) as number:
        group, own = group_at(number), weights + number * (format.group_size * lanes)
        multiple = _best_multiple(format, own, unit)
        group.multiples(SCALE, half).store(multiple.to(DType.int32).to(DType.int8))
        _write_codes(group, half, own, multiple * unit, unit.like(0))


def _write_unit(group: Group, field: int, half: Val, unit: Val) -> Val:
    """Stores a float of the block, and gives it as it was rounded."""
    rounded = round_to(unit, group.format.dtype)
    group.floats(field, half).store(to_storage(rounded, group.format.dtype))
    return rounded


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
        length = _nearest_within(abs(peak) / reach, 1, _MOST_MULTIPLE)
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
