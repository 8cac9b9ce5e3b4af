"""Gives every value of a fused graph its place, reusing memory by liveness.

A value whose size is known when the run starts lies in a slot of its function's frame. One whose
size is late lies in a block, which steps allocate and free.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from stagec.compiler.passes.accesses import alias_offset
from stagec.compiler.schedule.in_place import earlier_forms, updated_in_place
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.program import Frame, Place, Slot

#: Slots are matched to values as if each symbolic dim had this value, or the nearest allowed.
_TYPICAL_DIM = 128


@dataclass
class Layout:
    """Where one function keeps things."""

    places: dict[Value, Place] = field(default_factory=dict)
    #: The weights, constants and prepared values that the function reads, in table order.
    stored: list[Value] = field(default_factory=list)
    #: For a node that runs functions: the slot for their frames.
    callee_frames: dict[Node, Place] = field(default_factory=dict)
    #: For a loop: the place of its condition, then of the next value of each that it carries. For a
    #: value that is updated in place, that is the place of the value itself.
    loop_spares: dict[Node, list[Place]] = field(default_factory=dict)
    #: The blocks whose values are dead after a node.
    freed: dict[Node, list[int]] = field(default_factory=dict)


def is_stored(node: Node) -> bool:
    """Whether binding provides the node's output."""
    return isinstance(node.op, ops.Weight | ops.Constant | ops.Prepare)


def runs_functions(node: Node) -> bool:
    return isinstance(node.op, ops.Nested) and not isinstance(node.op, ops.Kernel | ops.Prepare)


def plan_memory(
    graph: Graph, numbers: dict[Graph, int], frames: list[Frame], new_blocks: Iterator[int]
) -> tuple[Layout, Frame]:
    """Plans one function. `frames[numbers[callee]]` is the plan of each function that it runs."""
    layout, memory = Layout(), _Memory(frames, new_blocks)
    places = layout.places
    places.update((value, Place("parameter", i)) for i, value in enumerate(graph.parameters))
    for position, value in enumerate(graph.results):
        is_own = is_own_result(graph, value)
        places[value] = Place("block", next(new_blocks)) if is_own else Place("result", position)
    places.update((value, places[result]) for value, result in earlier_forms(graph).items())
    last_uses = _last_uses(graph)
    expiring: dict[Node, list[Place]] = defaultdict(list)
    for node in graph.nodes:
        if is_stored(node):
            if node.output in last_uses:
                places[node.output] = Place("weight", len(layout.stored))
                layout.stored.append(node.output)
        elif _is_alias(node):
            source, start = places[node.inputs[0]], alias_offset(node)
            assert start is not None
            offset = source.offset + start * node.output.dtype.itemsize
            places[node.output] = structs.replace(source, offset=offset)
        else:
            for value in node.outputs:
                if value not in places:
                    places[value] = memory.place_for(value)
                    expiring[last_uses.get(value, node)].append(places[value])
        if runs_functions(node):
            layout.callee_frames[node] = memory.take([], [numbers[g] for g in node.op.graphs])
            expiring[node].append(layout.callee_frames[node])
        if isinstance(node.op, ops.While):
            step = node.op.step
            in_place, spares = updated_in_place(step), [memory.take([1])]
            expiring[node] += spares
            for position, (value, result) in enumerate(
                zip(node.outputs, step.results, strict=True)
            ):
                if position in in_place:
                    spares.append(places[value])
                else:
                    spares.append(memory.place_for(result))
                    expiring[node].append(spares[-1])
            layout.loop_spares[node] = spares
        dead = expiring.pop(node, [])
        memory.release(dead)
        if blocks := [place.number for place in dead if place.kind == "block"]:
            layout.freed[node] = blocks
    return layout, Frame(tuple(memory.slots))


def is_own_result(graph: Graph, result: Value) -> bool:
    """Whether a function allocates this result itself, since its caller cannot know the size."""
    named = dims.late_symbols(*result.shape).keys()
    return not named <= dims.symbols(*graph.size_parameters).keys()


def _is_alias(node: Node) -> bool:
    return bool(node.inputs) and not isinstance(node.op, ops.Nested | ops.RunCheck)


def _last_uses(graph: Graph) -> dict[Value, Node]:
    """The last node that reads each value during a run, itself or through an alias."""
    owners: dict[Value, Value] = {}
    last_uses: dict[Value, Node] = {}
    for node in graph.nodes:
        if not is_stored(node):
            last_uses.update((owners.get(value, value), node) for value in node.inputs)
        if _is_alias(node):
            owners[node.output] = owners.get(node.inputs[0], node.inputs[0])
    return last_uses


class _Memory:
    """The slots and the blocks of one function. A slot is as large as the most that it holds."""

    def __init__(self, frames: list[Frame], new_blocks: Iterator[int]) -> None:
        self.frames, self._new_blocks = frames, new_blocks
        self._free_blocks: list[int] = []
        self.slots: list[Slot] = []
        self._typical: list[int] = []
        #: The typical size, the time of release and the number of each free slot, in that order.
        self._free: list[tuple[int, int, int]] = []
        self._clock = itertools.count()

    def place_for(self, value: Value) -> Place:
        if not dims.is_late(*value.shape):
            return self.take([value.type.nbytes])
        free = self._free_blocks
        return Place("block", free.pop() if free else next(self._new_blocks))

    def take(self, sizes: Sequence[Size], callees: Sequence[int] = ()) -> Place:
        """A slot that holds each of `sizes` bytes, and the frame of each of `callees`."""
        needed = max([*map(_typical, sizes), *map(self._typical_frame, callees)])
        if not self._free:
            self._free.append((0, 0, len(self.slots)))
            self.slots.append(Slot(frozenset(), frozenset()))
            self._typical.append(0)
        # The tightest slot that fits, or else the one that has to grow least.
        best = min(needed, self._free[-1][0])
        *_, number = self._free.pop(bisect.bisect_left(self._free, (best,)))
        slot = self.slots[number]
        self.slots[number] = Slot(slot.sizes.union(sizes), slot.frames.union(callees))
        self._typical[number] = max(self._typical[number], needed)
        return Place("slot", number)

    def release(self, places: list[Place]) -> None:
        for place in places:
            if place.kind == "block":
                self._free_blocks.append(place.number)
            else:
                size = self._typical[place.number]
                bisect.insort(self._free, (size, next(self._clock), place.number))

    def _typical_frame(self, number: int) -> int:
        slots = self.frames[number].slots
        return sum(max(map(_typical, slot.sizes), default=0) for slot in slots)


def _typical(size: Size) -> int:
    if isinstance(size, int):
        return size
    ranges = {name: atom.bounds for name, atom in dims.symbols(size).items()}
    values = {name: int(min(max(_TYPICAL_DIM, low), high)) for name, (low, high) in ranges.items()}
    try:
        return dims.evaluate(size, values)
    except ValueError:  # These values happen to make a divisor zero.
        return 0
