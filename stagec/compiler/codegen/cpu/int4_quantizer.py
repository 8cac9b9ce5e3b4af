"""The generator of `QuantizeInt4`. A task makes one panel, and each lane works on one column."""

from __future__ import annotations

import math
from typing import NamedTuple

from stagec.compiler.codegen.builder.core import Builder
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.cpu.operands import Operand
from stagec.compiler.codegen.math.floats import is_finite
from stagec.compiler.codegen.math.rounding import nearest
from stagec.compiler.codegen.numerics import conversions
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import flatten_index
from stagec.ir.ops.int4 import NIBBLES, TOP_CODE, TRIALS


def emit_quantize_int4(kernel: Kernel, node: Node) -> None:
    assert isinstance(node.op, ops.QuantizeInt4)
    b, size, lanes = kernel.builder, node.op.group_size, node.op.lanes
    (source,), shape, width = node.inputs, node.output.shape, NIBBLES * lanes
    *batch, panel = kernel.split_into_tasks(*shape[:-2])
    matrix = Operand(kernel, source, lambda row, column: (*batch, row, column))
    depth, room = source.shape[-2], kernel.scratch(DType.float32, size * width)
    columns = kernel.block(source.shape[-1], width, panel)
    group_count = dims.ceil_divide(depth, size)
    routine = b.unit.routine(
        f"quantize_int4_{size}x{lanes}",
        [PointerTo(DType.float32), DType.int64, PointerTo(DType.int32)],
        _Encoder(size, lanes).encode,
    )
    room.fill(0, size * width, b.constant(0, DType.float32, lanes))  # This pads the last panel.
    with b.loop(0, kernel.indexer.value(group_count)) as counter:
        group = kernel.indexer.variable(group_count, counter)
        rows = kernel.block(depth, size, group)
        matrix.copy_panels(rows, columns, room, size, lanes)
        corner = flatten_index((*batch, panel, dims.multiply(group, size + NIBBLES), 0), shape)
        words = kernel.pointer(kernel.memory[node.output], corner)
        b.call(routine, room, kernel.indexer.value(rows.length), words)


def _code(position: Val) -> Val:
    """The code that is nearest to `position`; 0 for NaN."""
    positive = (position > 0).select(position, 0)
    return nearest((positive < TOP_CODE).select(positive, TOP_CODE))


class _Encoder(NamedTuple):
    """Turns one group of a panel into words."""

    size: int
    lanes: int

    def encode(self, b: Builder, group: Ptr, count: Val, words: Ptr) -> None:
        """`group` is `[8, size, lanes]`, and only `count` of its `size` rows are real."""
        lanes, end = self.lanes, count * self.lanes
        words.fill(0, self.size * lanes, b.constant(0, DType.int32, lanes))
        with b.loop(0, NIBBLES) as nibble:
            weights = group + nibble * (self.size * lanes)
            scale, offset = self._grid(b, weights, count)
            grid = scale.bitcast(DType.uint32) | offset.bitcast(DType.uint32) >> 16
            (words + (nibble + self.size) * lanes).store(grid.bitcast(DType.int32))
            with b.loop(0, end, lanes) as i:
                code = _code(((weights + i).load(lanes) - offset) / scale).to(DType.int32)
                (words + i).store((words + i).load(lanes) | code << (nibble * 4).to(DType.int32))

    def _grid(self, b: Builder, weights: Ptr, count: Val) -> tuple[Val, Val]:
        """The scale and the offset. They are fitted between 0 and 1, where nothing overflows."""
        lanes, end = self.lanes, count * self.lanes
        units = b.stack(DType.float32, self.size * lanes)

        def widen(i: Val, bounds: list[Val]) -> list[Val]:
            weight = (weights + i).load(lanes)
            return [bounds[0].minimum(weight), bounds[1].maximum(weight)]

        low, high = b.fold(0, end, [weights.load(lanes)] * 2, widen, lanes)
        span = high - low
        with b.loop(0, end, lanes) as i:
            (units + i).store((span > 0).select(((weights + i).load(lanes) - low) / span, 0))
        slope, intercept = self._best_line(b, units, count)
        scale = is_finite(span).select(slope * span, math.nan)
        return (
            conversions.round_to(scale, DType.bfloat16),
            conversions.round_to(low + intercept * span, DType.bfloat16),
        )

    def _best_line(self, b: Builder, units: Ptr, count: Val) -> list[Val]:
        """The slope and intercept, from codes to `units`, of the trial that explains the most."""
        lanes, zero = self.lanes, b.constant(0, DType.float32, self.lanes)
        share = 1 / count.to(DType.float32)
        table = b.stack(DType.float32, 2 * len(TRIALS))
        table.store(b.vector([number for trial in TRIALS for number in trial], DType.float32))

        def try_one(trial: Val, best: list[Val]) -> list[Val]:
            steps, middle = table[trial * 2], table[trial * 2 + 1]

            def add(i: Val, sums: list[Val]) -> list[Val]:
                unit = (units + i).load(lanes) - 0.5  # Centered terms cancel less in the sums.
                code = _code(b.fma(unit, steps, middle)) - TOP_CODE / 2
                terms = unit, code, code * code, code * unit
                return [total + term for total, term in zip(sums, terms, strict=True)]

            total, codes, squares, products = b.fold(0, count * lanes, [zero] * 4, add, lanes)
            covariance = products - codes * total * share
            slope = covariance / (squares - codes * codes * share)
            intercept = (total - slope * codes) * share + 0.5 - slope * (TOP_CODE / 2)
            found = slope * covariance, slope, intercept
            return [(found[0] > best[0]).select(*pair) for pair in zip(found, best, strict=True)]

        return b.fold(0, len(TRIALS), [zero] * 3, try_one)[1:]
