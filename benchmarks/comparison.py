"""Turns times into ratios."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.results import Result
from benchmarks.suite import STAGEC, Case, Suite


class Ratio(NamedTuple):
    """The median of the rounds' ratios, and their range."""

    middle: float
    low: float
    high: float

    @staticmethod
    def of(dividends: Sequence[float], divisors: Sequence[float]) -> Ratio:
        """Compares round by round, which cancels the machine's slow changes of pace."""
        ratios = [a / b for a, b in zip(dividends, divisors, strict=True)]
        return Ratio(median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.middle:.2f} ({self.low:.2f} to {self.high:.2f})"


class Standing(NamedTuple):
    """How many times as fast as its best peer stagec is at one case."""

    case: Case
    peer: str
    speed: Ratio


def standings(suite: Suite, result: Result) -> list[Standing]:
    """One for each case that a peer has run. The best peer is the one with the least median."""
    found = []
    for case in suite.cases:
        times = result.seconds.get(case.name, {})
        medians = {name: median(times[name]) for name in times if name in suite.peers}
        if medians and case.target is not None:
            peer = min(medians, key=medians.__getitem__)
            found.append(Standing(case, peer, Ratio.of(times[peer], times[STAGEC])))
    return found


def share_of_limit(case: Case, seconds: float, result: Result) -> float:
    """The least time that arithmetic or memory allows, over the time taken. Zero if unknown."""
    weight_bytes, _ = result.weights.get(case.name, {}).get(STAGEC, (0, None))
    read = case.bytes_read + case.weight_reads * weight_bytes
    work = [(case.flops, result.flops_per_second), (read, result.bytes_per_second)]
    return max((amount / rate for amount, rate in work if rate), default=0) / seconds
