"""A layered drawing of a directed graph, by Sugiyama's method. It knows only the sizes of boxes.

`rows` assigns and orders the rows. This module finds the coordinates, and routes the wires. A wire
passes a row straight, in a lane of its own, and bends only between rows, so it never crosses a box.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from stagec.graph.pictures.rows import Grid, Net, Rows, Size, Track, order_rows

_BOX_GAP, _LANE_GAP = 22, 14
_SWEEPS = 8
#: The room for labels under the boxes of a row, and the bounds of the gap that follows it.
_LABEL_HEIGHT, _LEAST_GAP, _WIDEST_GAP = 20, 20, 180
#: A wire ends straight for this long, to carry its arrowhead.
_TIP = 8
_PORT_GAP, _CORNER = 12, 14


class Point(NamedTuple):
    x: float
    y: float


class Route(NamedTuple):
    """A net as lines. Two successive points at one height are the ends of a U-turn."""

    start: Point
    #: The lines that only run down, and those that lead back up.
    forward: list[list[Point]]
    backward: list[list[Point]]
    #: Where it meets each reader.
    tips: list[Point]
    #: The loose ends of a wire that is too long to draw.
    breaks: list[Point]


class Layout(NamedTuple):
    width: float
    height: float
    #: The top left corner of each box.
    corners: list[Point]
    routes: list[Route]


def lay_out(sizes: Sequence[Size], nets: Sequence[Net]) -> Layout:
    """Places boxes of these sizes, and routes the nets between them. Cycles are allowed."""
    grid = Grid(sizes, nets)
    rows = order_rows(grid)
    return _Router(grid, rows, _place(grid, rows)).layout()


def _place(grid: Grid, rows: Rows) -> list[float]:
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
    """Aligns linked slots into columns that never cross. Gives the top of each slot's column."""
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
        ranked = []
        for upper, lower in links:
            boxes = grid.is_box(upper) + grid.is_box(lower)
            off_middle = abs(position[lower] - middle[upper]) + abs(position[upper] - middle[lower])
            # Lanes come first, then the longest chains of boxes, then the middle link of a fan.
            ranked.append((boxes > 0, boxes == 1, -depth[upper], off_middle, upper, lower))
        taken = [(-inf, -inf), (inf, inf)]
        for *_, upper, lower in sorted(ranked):
            link = position[upper], position[lower]
            at = bisect_left(taken, link)
            before, after = taken[at - 1], taken[at]
            if before[0] < link[0] < after[0] and before[1] < link[1] < after[1]:
                taken.insert(at, link)
                column[lower] = column[upper]
    return column


class _Router:
    """Turns a placed grid into a `Layout`."""

    def __init__(self, grid: Grid, rows: Rows, x: Sequence[float]) -> None:
        self._grid, self._x = grid, x
        self._tops: list[float] = []
        self._bottoms: list[float] = []
        y = 0.0
        for row in rows:
            heights = [grid.sizes[slot].height for slot in row if grid.is_box(slot)]
            self._tops.append(y - _TIP)
            y += max(heights) + _LABEL_HEIGHT if heights else 0
            self._bottoms.append(y)
            links = ((s, e) for s in row for e in grid.below[s] if grid.turns.isdisjoint((s, e)))
            shift = max((abs(x[upper] - x[lower]) for upper, lower in links), default=0)
            y += min(_LEAST_GAP + shift / 8, _WIDEST_GAP) + _TIP
        self._exits = self._place_exits()
        self._entries = self._place_entries()

    def layout(self) -> Layout:
        grid, x = self._grid, self._x
        corners = [
            Point(x[box] - size.width / 2, self._tops[grid.row[box]] + _TIP)
            for box, size in enumerate(grid.sizes)
        ]
        routes = [self._route(net, track) for net, track in enumerate(grid.tracks)]
        width = max((center + grid.width(slot) / 2 for slot, center in enumerate(x)), default=0)
        return Layout(width, self._bottoms[-1], corners, routes)

    def _place_exits(self) -> dict[int, float]:
        """The x at which each net leaves its source. They are sorted by where they are going."""
        grid, x = self._grid, self._x
        leaving: dict[int, list[tuple[float, int]]] = {}
        for net, track in enumerate(grid.tracks):
            source = track.down[0]
            near = [reader for reader, slot in track.ends if slot == source]
            goals = [*track.down[1:2], *track.up[:1], *near] or [source]
            leaving.setdefault(source, []).append((fmean([x[goal] for goal in goals]), net))
        exits = {}
        for source, nets in leaving.items():
            left = x[source] - sum(grid.nets[net].label_width for _, net in nets) / 2
            for _, net in sorted(nets):
                exits[net] = left + grid.nets[net].label_width / 2
                left += grid.nets[net].label_width
        return exits

    def _place_entries(self) -> dict[tuple[int, int], float]:
        """The x at which each net meets each reader: apart, and near to where it comes from."""
        arriving: dict[int, list[tuple[float, int]]] = {}
        for net, track in enumerate(self._grid.tracks):
            for reader, slot in track.ends:
                origin = self._x[reader] if slot is None else self._x_of(net, slot)
                arriving.setdefault(reader, []).append((origin, net))
        entries = {}
        for reader, nets in arriving.items():
            half = max(self._grid.width(reader) / 2 - _CORNER, 0)
            gap = min(_PORT_GAP, 2 * half / len(nets))
            low, high = self._x[reader] - half, self._x[reader] + half - gap * (len(nets) - 1)
            for origin, net in sorted(nets):
                entries[net, reader] = min(max(origin, low), high)
                low, high = entries[net, reader] + gap, high + gap
        return entries

    def _x_of(self, net: int, slot: int) -> float:
        return self._exits[net] if self._grid.is_box(slot) else self._x[slot]

    def _top(self, net: int, slot: int) -> Point:
        return Point(self._x_of(net, slot), self._tops[self._grid.row[slot]])

    def _bottom(self, net: int, slot: int) -> Point:
        return Point(self._x_of(net, slot), self._bottoms[self._grid.row[slot]])

    def _route(self, net: int, track: Track) -> Route:
        row, (source, *lane) = self._grid.row, track.down
        start = Point(self._exits[net], self._tops[row[source]] + _TIP)
        start = start._replace(y=start.y + self._grid.sizes[source].height)
        way_out = self._bottom(net, source)
        down = [point for s in lane for point in (self._top(net, s), self._bottom(net, s))]
        trunk = [_straightened([start, way_out, *down])] if track.ends else []
        route = Route(start, trunk, [], [], [])
        if track.up:
            up = [point for s in track.up for point in (self._bottom(net, s), self._top(net, s))]
            route.backward.append(_straightened([start, way_out, *up]))
        for reader, slot in track.ends:
            way_in = Point(self._entries[net, reader], self._tops[row[reader]])
            tip = Point(way_in.x, way_in.y + _TIP)
            route.tips.append(tip)
            if slot is None:
                route.breaks.append(Point(way_in.x, way_in.y - _TIP))
                route.forward.append([route.breaks[-1], tip])
            elif row[slot] < row[reader]:
                route.forward.append(_straightened([self._bottom(net, slot), way_in, tip]))
            else:
                route.backward.append([self._bottom(net, slot), self._top(net, slot), way_in, tip])
        if route.breaks:
            route.breaks.append(way_out)
        return route


def _straightened(points: Sequence[Point]) -> list[Point]:
    """The same line, without the points that lie within a vertical stretch."""
    bends = pairwise(pairwise(points))
    inner = [point for (before, point), (_, after) in bends if not before.x == point.x == after.x]
    return [points[0], *inner, points[-1]]
