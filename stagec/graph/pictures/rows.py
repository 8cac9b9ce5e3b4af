"""The first steps of the layout: gives each box a row, and orders each row so few wires cross.

A wire gets a slot in every row that it passes, which is the dummy node of Sugiyama's method.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias

#: The wires may have this many slots for each box, and this many more. Without a bound, the
#: slots of a graph with many long wires would grow as the square of its size.
_SLOTS_PER_BOX, _SPARE_SLOTS = 4, 10_000
#: A large grid gets fewer sweeps, so that all of them together visit about this many slots.
_EFFORT = 100_000
_MOST_SWEEPS = 8

Rows: TypeAlias = list[list[int]]


class Size(NamedTuple):
    width: float
    height: float


class Net(NamedTuple):
    """A wire from one box to any number of others."""

    source: int
    readers: Sequence[int]
    #: The width that its label takes under the source.
    label_width: float


@dataclass
class Track:
    """The way of a net through the grid."""

    #: The source, then a slot in each row below it.
    down: list[int]
    #: For readers that are not below the source: a slot in its row, and in each above that.
    up: list[int] = field(default_factory=list)
    #: Each reader with the slot that it is reached from, or None if the wire is left out.
    ends: list[tuple[int, int | None]] = field(default_factory=list)


class Grid:
    """A graph whose every link joins two neighboring rows. The first slots are the boxes."""

    def __init__(self, sizes: Sequence[Size], nets: Sequence[Net]) -> None:
        self.sizes, self.nets = sizes, nets
        self.row = _rows(len(sizes), nets)
        self.above: list[list[int]] = [[] for _ in sizes]
        self.below: list[list[int]] = [[] for _ in sizes]
        #: The slots at which a wire makes a U-turn. They affect the order, but take no room.
        self.turns: set[int] = set()
        reach = self._affordable_reach()
        self.tracks = [self._track(net, reach) for net in nets]

    def is_box(self, slot: int) -> bool:
        return slot < len(self.sizes)

    def width(self, slot: int) -> float:
        return self.sizes[slot].width if self.is_box(slot) else 0

    def _affordable_reach(self) -> int:
        """The most rows that a wire may span."""
        row = self.row
        spans = [[abs(row[box] - row[net.source]) for box in net.readers] for net in self.nets]

        def slots_needed(reach: int) -> int:
            return sum(max((span - 1 for span in net if span <= reach), default=0) for net in spans)

        reach, budget = max(row, default=0), _SLOTS_PER_BOX * len(row) + _SPARE_SLOTS
        while slots_needed(reach) > budget:
            reach //= 2
        return reach

    def _track(self, net: Net, reach: int) -> Track:
        track, start = Track([net.source]), self.row[net.source]
        for reader in net.readers:
            span = self.row[reader] - start
            if abs(span) > reach:
                track.ends.append((reader, None))
            elif span > 0:
                while len(track.down) < span:
                    track.down.append(self._slot(start + len(track.down)))
                    self._link(track.down[-2], track.down[-1])
                self._link(track.down[span - 1], reader)
                track.ends.append((reader, track.down[span - 1]))
            else:
                if not track.up:
                    track.up.append(self._slot(start))
                    self._turn(start + 1, net.source, track.up[0])
                while len(track.up) <= -span:
                    track.up.append(self._slot(start - len(track.up)))
                    self._link(track.up[-1], track.up[-2])
                self._turn(start + span - 1, reader, track.up[-span])
                track.ends.append((reader, track.up[-span]))
        return track

    def _slot(self, row: int) -> int:
        self.row.append(row)
        self.above.append([])
        self.below.append([])
        return len(self.row) - 1

    def _link(self, upper: int, lower: int) -> None:
        self.below[upper].append(lower)
        self.above[lower].append(upper)

    def _turn(self, row: int, *ends: int) -> None:
        turn = self._slot(row)
        self.turns.add(turn)
        for end in ends:
            self._link(*sorted((turn, end), key=self.row.__getitem__))


def _rows(count: int, nets: Sequence[Net]) -> list[int]:
    """The row of each box, as close above its readers as it can be. Row 0 is left for U-turns."""
    readers: list[list[int]] = [[] for _ in range(count)]
    for net in nets:
        readers[net.source] += [reader for reader in net.readers if reader != net.source]
    rank = _ranks(readers)
    later = [[r for r in readers[box] if rank[r] > rank[box]] for box in range(count)]
    rows = [1] * count
    for box in rank:
        for reader in later[box]:
            rows[reader] = max(rows[reader], rows[box] + 1)
    _spread_dead_ends(rows, later)
    for box in reversed(rank):
        rows[box] = min((rows[reader] - 1 for reader in later[box]), default=rows[box])
    return rows


def _spread_dead_ends(rows: list[int], readers: Sequence[Sequence[int]]) -> None:
    """Lowers unread boxes toward the boxes that run before them, if no wire gets longer for it."""
    limits: dict[int, int] = {}
    for box, found in enumerate(readers):
        if len(found) > 1 or rows[box] > 1:
            deepest = max((rows[reader] for reader in found), default=0)
            limits.update({reader: min(limits.get(reader, deepest), deepest) for reader in found})
    for box, reached in enumerate(list(accumulate(rows, max))):
        if not readers[box] and box in limits:
            rows[box] = max(rows[box], min(limits[box], reached))


def _ranks(readers: Sequence[Sequence[int]]) -> dict[int, int]:
    """The boxes in a topological order, which enters a cycle at its first box."""
    waiting = [0] * len(readers)
    for found in readers:
        for reader in found:
            waiting[reader] += 1
    heap = sorted((count > 0, box) for box, count in enumerate(waiting))
    rank: dict[int, int] = {}
    while heap:
        _, box = heapq.heappop(heap)
        if box not in rank:
            rank[box] = len(rank)
            for reader in readers[box]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(heap, (False, reader))
    return rank


def order_rows(grid: Grid) -> Rows:
    """The slots of each row, from left to right: the best order that any sweep finds."""
    sweeps = max(1, min(_MOST_SWEEPS, _EFFORT // (2 * len(grid.row) + 1)))
    best: tuple[int, Rows] | None = None
    for is_downward in (False, True):
        order = _Order(grid, _depth_first(grid, is_downward))
        for sweep in range(sweeps):
            order.sort_by_neighbors(is_downward if sweep % 2 == 0 else not is_downward)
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
            there_and_back = *range(1, len(row)), *range(len(row) - 2, 0, -1)
            for at in there_and_back:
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

    def _ends(self, row: Sequence[int], links: Sequence[Sequence[int]]) -> dict[int, list[int]]:
        return {slot: sorted([self._position[end] for end in links[slot]]) for slot in row}

    def _number(self, row: Sequence[int]) -> None:
        for position, slot in enumerate(row):
            self._position[slot] = position


def _gain(left: Sequence[int], right: Sequence[int]) -> int:
    """How many crossings go if two slots swap, given the sorted far ends of their links."""
    if len(left) > len(right):
        return -_gain(right, left)
    crossing_now = sum(bisect_left(right, end) for end in left)
    crossing_then = sum(len(right) - bisect_right(right, end) for end in left)
    return crossing_now - crossing_then
