"""Minimum cuts of networks, by Dinic's maximum flow on flat lists, which outruns networkx's."""

from __future__ import annotations

#: More than any tensors' bytes add up to. As an int, it keeps the arithmetic exact.
_UNBOUNDED = 1 << 256


class Network:
    """Vertices from 0 to `size`, a source and a sink. Arc `a ^ 1` is the reverse of arc `a`."""

    def __init__(self, size: int) -> None:
        self.source, self.sink = size, size + 1
        self._arcs: list[list[int]] = [[] for _ in range(size + 2)]
        self._heads: list[int] = []
        self._room: list[int] = []

    def add_vertex(self) -> int:
        self._arcs.append([])
        return len(self._arcs) - 1

    def add_arc(self, tail: int, head: int, capacity: int = _UNBOUNDED) -> None:
        arc = len(self._heads)
        self._arcs[tail].append(arc)
        self._arcs[head].append(arc + 1)
        self._heads += (head, tail)
        self._room += (capacity, 0)

    def minimum_cut(self) -> tuple[int, set[int]]:
        """The least capacity of a cut, and the smallest source side that has it."""
        total = 0
        while (levels := self._levels())[self.sink] >= 0:
            total += self._saturate(levels)
        return total, {vertex for vertex, level in enumerate(levels) if level >= 0}

    def _levels(self) -> list[int]:
        """Each vertex's distance from the source over arcs with room, or -1."""
        arcs, heads, room = self._arcs, self._heads, self._room
        levels = [-1] * len(arcs)
        levels[self.source] = 0
        queue = [self.source]
        for vertex in queue:
            for arc in arcs[vertex]:
                if room[arc] and levels[head := heads[arc]] < 0:
                    levels[head] = levels[vertex] + 1
                    if head != self.sink:
                        queue.append(head)
        return levels

    def _saturate(self, levels: list[int]) -> int:
        """Sends flow along rising levels until no such path is left, and tells how much.

        Any arc into the sink counts as rising, so that one round serves paths of many lengths.
        """
        arcs, heads, room, sink = self._arcs, self._heads, self._room, self.sink
        tried = [0] * len(arcs)
        total, vertex = 0, self.source
        path: list[int] = []
        while True:
            if vertex == sink:
                left = [room[arc] for arc in path]
                total += (flow := min(left))
                for arc in path:
                    room[arc] -= flow
                    room[arc ^ 1] += flow
                del path[left.index(flow) :]
                vertex = heads[path[-1]] if path else self.source
            elif tried[vertex] < len(arcs[vertex]):
                head = heads[arc := arcs[vertex][tried[vertex]]]
                if room[arc] and (levels[head] == levels[vertex] + 1 or head == sink):
                    path.append(arc)
                    vertex = head
                else:
                    tried[vertex] += 1
            elif path:
                vertex = heads[path.pop() ^ 1]
                tried[vertex] += 1
            else:
                return total
