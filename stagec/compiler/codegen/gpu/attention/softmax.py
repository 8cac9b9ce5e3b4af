"""The softmax of a row whose scores come a few at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.gpu import warp
from stagec.compiler.codegen.gpu.builder import GpuBuilder
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir.dtypes import DType


class Weighing(NamedTuple):
    """The largest score so far, the factor for what was summed below the last, and new weights."""

    peak: Val
    decay: Val
    weights: list[Val]


def weigh(old_peak: Val, scores: Sequence[Val], threads: int = 1) -> Weighing:
    """Takes in more scores of a row that `threads` neighbors share."""
    peak = warp.reduce(reduce(_larger, scores, old_peak), _larger, threads)
    shift = peak.eq(-math.inf).select(0, peak)
    return Weighing(peak, _exp(old_peak - shift), [_exp(score - shift) for score in scores])


def normalize(scoring: Scoring, weighted: Val, total: Val) -> Val:
    """The result, from the sum of the weighted values and that of the weights."""
    return scoring.is_empty(total).select(0, weighted * (1 / total))


def _larger(x: Val, y: Val) -> Val:
    """A maximum that passes over NaN, which reaches the result through its exponential anyway."""
    return x.builder.pure("llvm.intr.maxnum", [x, y], x.dtype, 1)


def _exp(x: Val) -> Val:
    """For x <= 0. The hardware's error is within a few roundings of the largest weight, 1."""
    if x.dtype is DType.float64:
        return exp_nonpositive(x)
    assert isinstance(x.builder, GpuBuilder)
    return x.builder.intrinsic("llvm.nvvm.ex2.approx.ftz.f", [x * math.log2(math.e)], x.dtype)
