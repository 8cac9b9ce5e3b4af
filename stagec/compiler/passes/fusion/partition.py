"""Partitions a graph into fusion groups.

Nodes are visited from last to first, so the groups that read a node are known when it is placed. It
joins those groups if they all admit it. Otherwise its value is stored, and it starts a new group.
Fusion thus follows uses, and not the order of the source.
"""

from __future__ import annotations

import math
from collections import defaultdict

from stagec.compiler.passes.accesses import alias_offset, cost_of
from stagec.compiler.passes.fusion.groups import Group
from stagec.compiler.passes.fusion.tile_operands import cuts_around_tiles
from stagec.compiler.passes.in_place import state_updates
from stagec.compiler.passes.patterns import (
    CHEAP,
    epilogue_ends,
    is_contraction,
    is_parameter,
    load_deadlines,
    widens,
)
from stagec.compiler.passes.scatters import has_small_slabs
from stagec.compiler.passes.stacks import is_slab
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.runtime.program import OPERAND_ALIGNMENT
from stagec.runtime.target import CpuTarget, GpuTarget, Target

#: Ops that fuse with nothing: they take their operands from memory, and leave their results there.
_OPAQUE = (ops.Nested, ops.Extension)


def _is_in_memory(value: Value) -> bool:
    return value.op is None or is_parameter(value.op) or isinstance(value.op, _OPAQUE)


def _stored_operands(node: Node, is_for_cpu: bool) -> tuple[Value, ...]:
    if isinstance(node.op, (*_OPAQUE, ops.RunCheck, ops.Stored)):
        return node.inputs
    panels = node.inputs[1:] if isinstance(node.op, ops.Packed) else ()
    if not is_for_cpu:
        return panels
    return tuple(x for x in panels if not (is_slab(x) and _is_in_memory(x.operands[0])))


def _passes_on_deadline(reader: Node, value: Value) -> bool:
    return not (is_contraction(value.op) or isinstance(value.op, (ops.Reduce, *_OPAQUE)))


def _duplicable(graph: Graph) -> set[Value]:
    """The values that are better computed in each kernel that reads them than stored."""
    costs: dict[Value, float] = defaultdict(lambda: math.inf)
    found = set()
    for node in graph.nodes:
        op = node.op
        if isinstance(op, View | ops.Pointwise | ops.Cast | ops.Iota | ops.DimValue | ops.Constant):
            inputs = [value for value in node.inputs if value.type.size != 1 or value in found]
            cost = cost_of(node) + sum(costs[value] for value in inputs)
            costs[node.output] = math.inf if _is_in_memory(node.output) else cost
            if costs[node.output] <= CHEAP or widens(node) or isinstance(op, View):
                found.add(node.output)
        elif isinstance(op, ops.BufferLoad | ops.DynamicSlice):
            found.add(node.output)
    return found


class Partition:
    """Decides whether each node is the root of a group, a member of groups, or kept as it is."""

    def __init__(self, graph: Graph, target: Target | None, is_recipe: bool, in_loop: bool) -> None:
        self._is_recipe = is_recipe
        #: An alias starts at a multiple of so many bytes.
        self._alignment = OPERAND_ALIGNMENT if isinstance(target, GpuTarget) else 1
        self.groups: dict[Node, Group] = {}
        self.kept: set[Node] = set()
        self._results = set(graph.results)
        self._readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        #: For a value that must be in memory: the last position at which something needs it there.
        self._stored_until = dict.fromkeys(graph.results, len(graph.nodes))
        updates = set(state_updates(graph) if in_loop else ())
        self._deadlines = load_deadlines(graph, _passes_on_deadline, updates)
        self._duplicable = _duplicable(graph)
        # Some nodes are kept from their readers, to fuse with their producers instead. Otherwise a
        # matmul's bias would go into the norm that follows, and a matmul would copy permuted rows.
        contractions = [node.output for node in graph.nodes if is_contraction(node.op)]
        self._epilogue_ends = epilogue_ends(graph, contractions)
        self._rearranged = _best_stored_rearranged(graph)
        self._is_for_cpu = isinstance(target, CpuTarget)
        self._cuts = cuts_around_tiles(graph) if self._is_for_cpu else set()
        for position, node in reversed(list(enumerate(graph.nodes))):
            self._place(node, position)

    def _place(self, node: Node, position: int) -> None:
        used_at = position
        if isinstance(node.op, ops.Nested | ops.RunCheck) or any(map(_is_in_memory, node.outputs)):
            self.kept.add(node)
        elif isinstance(node.op, ops.BufferWrite):
            self._start_group(node, position)
        else:
            used_at = self._place_value(node, position)
        for value in _stored_operands(node, self._is_for_cpu):
            self._store(value, used_at)

    def _place_value(self, node: Node, position: int) -> int:
        """Gives the last position at which the node reads its operands."""
        value, readers = node.output, list(self._readers[node.output])
        stored = value in self._stored_until
        last_use = max([self._stored_until.get(value, 0), *(group.position for group in readers)])
        in_time = last_use < self._deadlines.get(value, math.inf)
        if isinstance(node.op, ops.Constant):
            if stored:
                self.kept.add(node)
            self._join(node, readers)
        elif stored and in_time and self._can_alias(node):
            self.kept.add(node)
            self._store(node.inputs[0], last_use)
        elif not stored and in_time and self._can_join(node, readers):
            self._join(node, readers)
        else:
            self._start_group(node, position)
            return position
        return last_use

    def _can_alias(self, node: Node) -> bool:
        start = None if node.output in self._results else alias_offset(node)
        if start is None:
            return False
        if dims.modulo(dims.multiply(start, node.output.dtype.itemsize), self._alignment) != 0:
            return False
        # A slice of something computed is cheaper to compute than the whole of that.
        (source,) = node.inputs
        is_there = _is_in_memory(source) or isinstance(source.op, ops.BufferLoad)
        return is_there or not isinstance(node.op, ops.Slice)

    def _can_join(self, node: Node, readers: list[Group]) -> bool:
        value = node.output
        if value in self._cuts or (len(readers) > 1 and value not in self._duplicable):
            return False
        if self._is_for_cpu and has_small_slabs(node) and all(x.only_casts for x in readers):
            return True  # Its wide totals then never leave the cache.
        ends_epilogue = value in self._epilogue_ends
        if ends_epilogue and (len(readers) != 1 or not readers[0].could_be_epilogue_of(value)):
            return False
        if value in self._rearranged and any(group.reads_in_place(value) for group in readers):
            return False
        return all(group.admits(node) for group in readers)

    def _store(self, value: Value, until: int) -> None:
        self._stored_until[value] = max(until, self._stored_until.get(value, 0))

    def _join(self, node: Node, groups: list[Group]) -> None:
        for group in groups:
            group.add(node)
            for value in node.inputs:
                self._readers[value][group] = None

    def _start_group(self, node: Node, position: int) -> None:
        group = self.groups[node] = Group(node, position, self._is_recipe)
        for value in node.inputs:
            self._readers[value][group] = None


def _best_stored_rearranged(graph: Graph) -> set[Value]:
    """The permuted values that their producer can store permuted for free, as rows stay whole."""
    readers = graph.readers()
    is_permuted: dict[Value, bool] = {}
    for node in graph.nodes:
        op = node.op
        if is_contraction(op) or isinstance(op, ops.Pointwise):
            is_permuted[node.output] = False
        elif isinstance(op, ops.Reshape | ops.Permute):
            (source,) = node.inputs
            keeps_rows = isinstance(op, ops.Reshape) or op.axes[-1] == len(op.axes) - 1
            is_own = len(readers[source]) == 1 and source not in graph.results
            if source in is_permuted and keeps_rows and is_own:
                is_permuted[node.output] = is_permuted[source] or isinstance(op, ops.Permute)
    return {value for value, permuted in is_permuted.items() if permuted}
