"""Measurements as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    """The median, and after it the least and the greatest value."""
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def speedup(seconds: Sequence[float], peer_seconds: Sequence[float]) -> str:
    """How many times as fast as a peer a contender was, compared round by round."""
    return median_and_range(
        [peer / own for own, peer in zip(seconds, peer_seconds, strict=True)], 2
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
