"""Finds the horizontal place of each slot, keeping lanes and chains of boxes straight."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from math import inf
from statistics import median

from stagec.graph.pictures.layout.grid import Grid
from stagec.graph.pictures.layout.ordering import Rows

_BOX_GAP, _LANE_GAP = 22, 14
_SWEEPS = 8


def place(grid: Grid, rows: Rows) -> list[float]:
    """The x of each slot's center. The drawing begins at 0."""
    rows = [[slot for slot in row if slot not in grid.turns] for row in rows]
    column = _columns(grid, rows)
    # For each column: the least distance to each of its neighbors, and the columns linked to it.
    lefts: dict[int, dict[int, float]] = {column[slot]: {} for row in rows for slot in row}
    rights: dict[int, dict[int, float]] = {top: {} for top in lefts}
    linked: dict[int, list[int]] = {top: [] for top in lefts}
    for row in rows:
        for a, b in pairwise(row):
            gap = _BOX_GAP if grid.is_box(a) or grid.is_box(b) else _LANE_GAP
            left, right = column[a], column[b]
            distance = max(gap + (grid.width(a) + grid.width(b)) / 2, lefts[right].get(left, 0))
            lefts[right][left] = rights[left][right] = distance
        for slot in row:
            ends = (column[end] for end in _neighbors(grid, slot))
            linked[column[slot]] += [end for end in ends if end != column[slot]]

    order = list(TopologicalSorter(lefts).static_order())
    leftmost, rightmost = _packed(order, lefts), _packed(order[::-1], rights)
    x = {top: (leftmost[top] - rightmost[top]) / 2 for top in order}
    for sweep in range(_SWEEPS):
        for top in reversed(order) if sweep % 2 else order:
            low = max((x[left] + gap for left, gap in lefts[top].items()), default=-inf)
            high = min((x[right] - gap for right, gap in rights[top].items()), default=inf)
            wanted = median([x[end] for end in linked[top]] or [0])
            x[top] = min(max(wanted, low), high)
    start = min((x[column[s]] - grid.width(s) / 2 for row in rows for s in row), default=0)
    return [x.get(top, start) - start for top in column]


def _neighbors(grid: Grid, slot: int) -> Iterator[int]:
    for end in (*grid.above[slot], *grid.below[slot]):
        yield from (*grid.above[end], *grid.below[end]) if end in grid.turns else (end,)


def _packed(order: Sequence[int], gaps: dict[int, dict[int, float]]) -> dict[int, float]:
    """How far each column is from one side, if all are pushed against it."""
    x: dict[int, float] = {}
    for top in order:
        x[top] = max((x[other] + gap for other, gap in gaps[top].items()), default=0)
    return x


def _columns(grid: Grid, rows: Rows) -> list[int]:
    """For each slot, the top one of those that it is aligned with. Columns never cross."""
    column = list(range(len(grid.row)))
    position = {slot: at for row in rows for at, slot in enumerate(row)}
    depth = [0] * len(column)
    for row in rows:
        links = [(upper, slot) for slot in row for upper in grid.above[slot] if upper in position]
        for upper, lower in links:
            depth[lower] = max(depth[lower], depth[upper] + grid.is_box(upper))
        fans: dict[int, list[int]] = {}
        for upper, lower in links:
            fans.setdefault(upper, []).append(position[lower])
            fans.setdefault(lower, []).append(position[upper])
        middle = {slot: median(ends) for slot, ends in fans.items()}
        # Lanes come first, then the longest chains of boxes, then the middle link of a fan.
        ranked = sorted(
            (
                (0, 2, 1)[grid.is_box(upper) + grid.is_box(lower)],
                -depth[upper],
                abs(position[lower] - middle[upper]) + abs(position[upper] - middle[lower]),
                upper,
                lower,
            )
            for upper, lower in links
        )
        taken = [(-inf, -inf), (inf, inf)]
        for *_, upper, lower in ranked:
            link = position[upper], position[lower]
            at = bisect_left(taken, link)
            before, after = taken[at - 1], taken[at]
            if before[0] < link[0] < after[0] and before[1] < link[1] < after[1]:
                taken.insert(at, link)
                column[lower] = column[upper]
    return column
