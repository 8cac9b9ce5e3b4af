"""The cheapest place to split a graph in two, as the minimum cut of a flow network."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagec.errors import UnsupportedError
from stagec.graph.core.store import ValueRecord
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.queries.index import Index, closure, index_of, query
from stagec.graph.views import Node, Value
from stagec.ir.op import View

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


#: More than any tensors' bytes add up to. As an int, it keeps the arithmetic exact.
_UNBOUNDED = 1 << 256


@dataclass(frozen=True)
class ValueCut:
    """A split of the nodes, and the values that cross it. Each list is in `nodes()` order."""

    #: The nodes of the first stage.
    before: list[Node]
    #: The nodes of the second stage.
    after: list[Node]
    #: What the first stage makes, and the second reads or the graph returns.
    values: list[Value]
    #: The size of the tensors behind `values`. One that several of them view counts once.
    bytes: int


@query
def min_value_cut(
    graph: ModelGraph, before: Iterable[Node] = (), after: Iterable[Node] = ()
) -> ValueCut:
    """Splits the nodes into two stages, so that the first hands on the fewest bytes.

    The inputs and `before` are in the first stage, and `after` is in the second. Of equally cheap
    cuts, it gives the one nearest the inputs. The reads and writes of a buffer keep their order.

    A graph output that the first stage makes crosses the cut. Constants and state buffers never do.
    A view, such as a reshape or a slice, weighs as much as the tensor behind it, which counts once.

    A dynamic dim raises `UnsupportedError`. If no cut exists, `InvalidArgumentError` names the
    node.
    """
    index = index_of(graph)
    early, late = index.numbers_of(before, "before"), index.numbers_of(after, "after")
    needs = list(index.predecessors)
    for earlier, later in index.hidden_order:
        needs[later] = [*needs[later], earlier]
    forced = closure(needs, [*range(len(graph._store.inputs)), *early])
    for number in late:
        if number in forced:
            raise _no_cut(index, number, early)

    # The source's side runs before the cut. An arc without a bound cannot be cut.
    network = FlowNetwork(len(needs))
    for number, needed in enumerate(needs):
        if number in forced:
            network.add_arc(network.source, number)
        else:
            for other in needed:
                network.add_arc(number, other)
    for number in late:
        network.add_arc(number, network.sink)
    _add_tensors(network, index)
    size, side = network.minimum_cut()

    numbers = range(len(needs))
    first = [number for number in numbers if number in side]
    values = [
        Value(value)
        for number in first
        for value in index.nodes[number].outputs
        if not value.is_buffer
        and (value.returns or any(index.numbers[node] not in side for node, _ in value.uses))
    ]
    rest = index.views(number for number in numbers if number not in side)
    return ValueCut(index.views(first), rest, values, size)


def _add_tensors(network: FlowNetwork, index: Index) -> None:
    """Makes a cut pay once for each tensor that is made before it, and needed after it."""
    tensors = []
    readers: dict[ValueRecord | None, list[int]] = {}  # A view shares its tensor's list.
    for number, node in enumerate(index.nodes):
        for value in node.outputs:
            if value.is_buffer:
                continue
            if not isinstance(size := value.type.nbytes, int):
                raise UnsupportedError(
                    f"a cut weighs every value, but {value.name!r} is {value.type}, whose dynamic "
                    "dim leaves it no fixed size in bytes; trace the graph with fixed sizes"
                )
            if not isinstance(node.op, View):
                tensors.append((number, size, readers.setdefault(value, [])))
            elif node.inputs[0] in readers:
                readers[value] = readers[node.inputs[0]]
            else:
                continue  # A view of a constant costs nothing.
            readers[value] += [index.numbers[reader] for reader, _ in value.uses]
            if value.returns:
                readers[value].append(network.sink)
    for producer, size, ends in tensors:
        if len(ends) == 1:
            network.add_arc(producer, ends[0], size)
        elif ends:
            network.add_arc(producer, fork := network.add_vertex(), size)
            for end in ends:
                network.add_arc(fork, end)


def _no_cut(index: Index, late: int, early: Collection[int]) -> InvalidArgumentError:
    node = index.nodes[late]
    if node.op is None:
        reason = "is a graph input"
    elif late in early:
        reason = "is in before too"
    elif fed := closure(index.successors, [late]).intersection(early):
        reason = f"feeds {index.nodes[min(fed)].name!r}, a node of before"
    else:
        reason = "must run ahead of a node of before, to keep the order of a state buffer's uses"
    return InvalidArgumentError(f"no cut exists: {node.name!r}, a node of after, {reason}")


class FlowNetwork:
    """Finds a minimum cut by Dinic's maximum flow. networkx's is too slow for large graphs.

    The vertices are those below `size`, a source and a sink. Arc `a ^ 1` is the reverse of arc `a`.
    """

    def __init__(self, size: int) -> None:
        self.source, self.sink = size, size + 1
        self._arcs: list[list[int]] = [[] for _ in range(size + 2)]
        self._heads: list[int] = []
        self._residuals: list[int] = []

    def add_vertex(self) -> int:
        self._arcs.append([])
        return len(self._arcs) - 1

    def add_arc(self, tail: int, head: int, capacity: int = _UNBOUNDED) -> None:
        arc = len(self._heads)
        self._arcs[tail].append(arc)
        self._arcs[head].append(arc + 1)
        self._heads += (head, tail)
        self._residuals += (capacity, 0)

    def minimum_cut(self) -> tuple[int, set[int]]:
        """The least capacity of a cut, and the smallest source side that has it."""
        total = 0
        while (levels := self._levels())[self.sink] >= 0:
            total += self._blocking_flow(levels)
        return total, {vertex for vertex, level in enumerate(levels) if level >= 0}

    def _levels(self) -> list[int]:
        """Each vertex's distance from the source over arcs that are not saturated, or -1."""
        arcs, heads, residuals = self._arcs, self._heads, self._residuals
        levels = [-1] * len(arcs)
        levels[self.source] = 0
        queue = [self.source]
        for vertex in queue:
            for arc in arcs[vertex]:
                if residuals[arc] and levels[head := heads[arc]] < 0:
                    levels[head] = levels[vertex] + 1
                    if head != self.sink:
                        queue.append(head)
        return levels

    def _blocking_flow(self, levels: list[int]) -> int:
        """Sends flow along rising levels until no such path is left, and tells how much.

        Any arc into the sink counts as rising, so that one round serves paths of many lengths.
        """
        arcs, heads, residuals, sink = self._arcs, self._heads, self._residuals, self.sink
        tried = [0] * len(arcs)
        total, vertex = 0, self.source
        path: list[int] = []
        while True:
            if vertex == sink:
                left = [residuals[arc] for arc in path]
                total += (flow := min(left))
                for arc in path:
                    residuals[arc] -= flow
                    residuals[arc ^ 1] += flow
                del path[left.index(flow) :]
                vertex = heads[path[-1]] if path else self.source
            elif tried[vertex] < len(arcs[vertex]):
                head = heads[arc := arcs[vertex][tried[vertex]]]
                if residuals[arc] and (levels[head] == levels[vertex] + 1 or head == sink):
                    path.append(arc)
                    vertex = head
                else:
                    tried[vertex] += 1
            elif path:
                vertex = heads[path.pop() ^ 1]
                tried[vertex] += 1
            else:
                return total
