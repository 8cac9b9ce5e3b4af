"""The online softmax, of a row whose scores come a few at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import Scoring
from stagec.compiler.codegen.gpu.builder import GpuBuilder, warp_reduce
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir.dtypes import DType


def online_softmax(
    old_max: Val, scores: Sequence[Val], threads: int = 1
) -> tuple[Val, Val, list[Val]]:
    """Takes in more scores of a row that `threads` neighbors share.

    It gives the largest score so far, the factor that rescales what was summed under `old_max`,
    and the weights of the new scores.
    """
    row_max = warp_reduce(reduce(_larger, scores, old_max), _larger, threads)
    shift = row_max.eq(-math.inf).select(0, row_max)
    return row_max, _exp(old_max - shift), [_exp(score - shift) for score in scores]


def normalize(scoring: Scoring, acc: Val, row_sum: Val) -> Val:
    """The result, from the sum of the weighted values and that of the weights."""
    return scoring.is_empty(row_sum).select(0, acc * (1 / row_sum))


def _larger(x: Val, y: Val) -> Val:
    """A maximum that passes over NaN, which reaches the result through its exponential anyway."""
    return x.builder.pure("llvm.intr.maxnum", [x, y], x.dtype, 1)


def _exp(x: Val) -> Val:
    """For x <= 0. The hardware's error is within a few roundings of the largest weight, 1."""
    if x.dtype is DType.float64:
        return exp_nonpositive(x)
    assert isinstance(x.builder, GpuBuilder)
    return x.builder.intrinsic("llvm.nvvm.ex2.approx.ftz.f", [x * math.log2(math.e)], x.dtype)
