"""Draws the next token of each text inside the compiled program, as transformers samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stagec import Dim, Tensor, TensorType
from stagec import functional as F

#: The weight of the likeliest token. Weights are integers, so no order of summing changes a draw.
_FULL_WEIGHT = 2.0**40


@dataclass(frozen=True)
class Sampling:
    """How one text chooses its tokens. The default takes the likeliest."""

    temperature: float = 0.0
    #: Only so many of the likeliest tokens may be drawn. 0 allows all.
    top_k: int = 0
    #: Of those, only the fewest whose probabilities add up to this.
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if min(self.top_k, self.seed) < 0:
            raise ValueError("top_k and the seed must not be negative")

    def candidates(self, vocabulary: int) -> int:
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1

    def random(self, position: int) -> float:
        """A number above 0 and at most 1, which depends on nothing but the seed and `position`."""
        if not self.temperature:  # Any number takes the one candidate.
            return 1.0
        return 1 - np.random.default_rng([self.seed, position]).random()


class Draws(NamedTuple):
    """The arguments of `sample`: arrays, their types, or tensors. Most have a row for each text."""

    temperature: Any
    top_k: Any
    top_p: Any
    random: Any
    #: The numbers below the largest `top_k`. Its length decides how many tokens are put in order.
    ranks: Any

    @staticmethod
    def types(batch: Dim, vocabulary: int) -> Draws:
        rows = [TensorType(x, [batch, 1]) for x in ("float32", "int64", "float64", "float64")]
        return Draws._make([*rows, TensorType("int64", [Dim("ranks", min=1, max=vocabulary)])])

    @staticmethod
    def of(samplings: Sequence[Sampling], positions: Sequence[int], vocabulary: int) -> Draws:
        """The arrays for drawing each text's token at its position."""
        temperature = np.array([[each.temperature] for each in samplings], np.float32)
        top_k = np.array([[each.candidates(vocabulary)] for each in samplings])
        top_p = np.array([[each.top_p] for each in samplings], np.float64)
        random = np.array(
            [[each.random(at)] for each, at in zip(samplings, positions, strict=True)]
        )
        return Draws(temperature, top_k, top_p, random, np.arange(top_k.max()))


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """One token for each row of `logits`."""
    scores, tokens = F.top_k(logits, draws.ranks.shape[0])
    odds = F.exp((scores - scores[:, :1]) / F.maximum(draws.temperature, 1e-30))
    weights = F.where(draws.ranks < draws.top_k, F.astype(odds * _FULL_WEIGHT, F.int64), 0)
    totals = F.astype(F.cumulative_sum(weights, axis=1), F.float64)

    def first_to_reach(total: Tensor) -> Tensor:
        return F.count_nonzero(totals < total, axis=1, keepdims=True)

    kept = F.take_along_axis(totals, first_to_reach(draws.top_p * totals[:, -1:]), axis=1)
    return F.take_along_axis(tokens, first_to_reach(draws.random * kept), axis=1)[:, 0]
