"""Orders the slots of each row, so that few links cross."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from typing import TypeAlias

from stagec.graph.pictures.layout.grid import Grid

Rows: TypeAlias = list[list[int]]
_Links: TypeAlias = Sequence[Sequence[int]]

#: A large grid gets fewer sweeps, so that all of them together visit about this many slots.
_EFFORT = 100_000
_MOST_SWEEPS = 8


def order_rows(grid: Grid) -> Rows:
    """The slots of each row, from left to right: the best order that any sweep finds."""
    sweeps = max(1, min(_MOST_SWEEPS, _EFFORT // (2 * len(grid.row) + 1)))
    best: tuple[int, Rows] | None = None
    for is_downward in (False, True):
        order = _Order(grid, _depth_first(grid, is_downward))
        for sweep in range(sweeps):
            order.sort_by_neighbors(is_downward == (sweep % 2 == 0))
            order.swap_neighbors()
            crossings = order.crossings()
            if not crossings:
                return order.rows
            if best is None or crossings < best[0]:
                best = crossings, [list(row) for row in order.rows]
    assert best is not None
    return best[1]


def _depth_first(grid: Grid, is_downward: bool) -> Rows:
    """The order of a depth-first walk, in which a tree has no crossing."""
    behind, ahead = (grid.above, grid.below) if is_downward else (grid.below, grid.above)
    rows: Rows = [[] for _ in range(max(grid.row, default=0) + 1)]
    seen = set()
    pending = [slot for slot in reversed(range(len(grid.row))) if not behind[slot]]
    while pending:
        slot = pending.pop()
        if slot not in seen:
            seen.add(slot)
            rows[grid.row[slot]].append(slot)
            pending += reversed(ahead[slot])
    return rows


class _Order:
    def __init__(self, grid: Grid, rows: Rows) -> None:
        self.rows, self._grid = rows, grid
        self._position = [0] * len(grid.row)
        for row in rows:
            self._number(row)

    def sort_by_neighbors(self, is_downward: bool) -> None:
        """Sorts each row by the mean position of its neighbors in the row before."""
        links, position = self._grid.above if is_downward else self._grid.below, self._position
        for row in self.rows if is_downward else reversed(self.rows):
            means = {s: sum(position[n] for n in links[s]) / len(links[s]) for s in row if links[s]}
            movable = iter(sorted(means, key=means.__getitem__))
            row[:] = [next(movable) if slot in means else slot for slot in row]
            self._number(row)

    def swap_neighbors(self) -> None:
        """Swaps slots that stand side by side, wherever that undoes crossings."""
        for row in self.rows:
            above, below = self._ends(row, self._grid.above), self._ends(row, self._grid.below)
            for at in (*range(1, len(row)), *range(len(row) - 2, 0, -1)):
                left, right = row[at - 1], row[at]
                if _gain(above[left], above[right]) + _gain(below[left], below[right]) > 0:
                    row[at - 1], row[at] = right, left
            self._number(row)

    def crossings(self) -> int:
        count = 0
        for row in self.rows:
            passed: list[int] = []
            for ends in self._ends(row, self._grid.below).values():
                for end in ends:
                    count += len(passed) - bisect_right(passed, end)
                    insort(passed, end)
        return count

    def _ends(self, row: Sequence[int], links: _Links) -> dict[int, list[int]]:
        return {slot: sorted([self._position[end] for end in links[slot]]) for slot in row}

    def _number(self, row: Sequence[int]) -> None:
        for position, slot in enumerate(row):
            self._position[slot] = position


def _gain(left: Sequence[int], right: Sequence[int]) -> int:
    """How many crossings go if two slots swap, given the sorted far ends of their links."""
    if len(left) > len(right):
        return -_gain(right, left)
    return sum(bisect_left(right, end) + bisect_right(right, end) - len(right) for end in left)
