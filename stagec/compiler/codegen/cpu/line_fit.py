"""Finds the scale and the offset with which codes of 4 bits stand best for a group of weights.

Each lane works on one column.
"""

from __future__ import annotations

import math

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.conversions import round_to
from stagec.compiler.codegen.math.floats import is_finite, nearest
from stagec.ir.dtypes import DType
from stagec.ir.ops.int4 import TOP_CODE, TRIALS


def nearest_code(position: Val) -> Val:
    """The code that is nearest to `position`; 0 for NaN."""
    positive = (position > 0).select(position, 0)
    return nearest((positive < TOP_CODE).select(positive, TOP_CODE))


def fit_line(b: Builder, weights: Ptr, count: Val, size: int, lanes: int) -> tuple[Val, Val]:
    """The scale and the offset. The fit is to weights mapped to [0, 1], so nothing overflows."""
    end, units = count * lanes, b.stack(DType.float32, size * lanes)

    def extend(i: Val, bounds: list[Val]) -> list[Val]:
        weight = (weights + i).load(lanes)
        return [bounds[0].minimum(weight), bounds[1].maximum(weight)]

    low, high = b.fold(0, end, [weights.load(lanes)] * 2, extend, lanes)
    span = high - low
    with b.loop(0, end, lanes) as i:
        (units + i).store((span > 0).select(((weights + i).load(lanes) - low) / span, 0))
    slope, intercept = _best_line(b, units, count, lanes)
    scale = is_finite(span).select(slope * span, math.nan)
    return round_to(scale, DType.bfloat16), round_to(low + intercept * span, DType.bfloat16)


def _best_line(b: Builder, units: Ptr, count: Val, lanes: int) -> list[Val]:
    """Fits `units` to each trial's codes by least squares. Gives the best slope and offset."""
    zero = b.constant(0, DType.float32, lanes)
    share = 1 / count.to(DType.float32)
    table = b.stack(DType.float32, 2 * len(TRIALS))
    table.store(b.vector([number for trial in TRIALS for number in trial], DType.float32))

    def try_one(trial: Val, best: list[Val]) -> list[Val]:
        steps, middle = table[trial * 2], table[trial * 2 + 1]

        def add(i: Val, sums: list[Val]) -> list[Val]:
            unit = (units + i).load(lanes) - 0.5  # Centered terms cancel less in the sums.
            code = nearest_code(b.fma(unit, steps, middle)) - TOP_CODE / 2
            terms = unit, code, code * code, code * unit
            return [total + term for total, term in zip(sums, terms, strict=True)]

        total, codes, squares, products = b.fold(0, count * lanes, [zero] * 4, add, lanes)
        covariance = products - codes * total * share
        slope = covariance / (squares - codes * codes * share)
        intercept = (total - slope * codes) * share + 0.5 - slope * (TOP_CODE / 2)
        explained = slope * covariance
        is_better, found = explained > best[0], (explained, slope, intercept)
        return [is_better.select(new, old) for new, old in zip(found, best, strict=True)]

    return b.fold(0, len(TRIALS), [zero] * 3, try_one)[1:]
