"""From a graph and its bodies to the sheets of a picture."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from stagec.graph.core.emitting import reachable_keys
from stagec.graph.core.index import index_of
from stagec.graph.core.records import NodeRecord, Output
from stagec.graph.core.store import Store
from stagec.graph.opcodes import OpCode
from stagec.graph.pictures.facts import member_of, notes_of
from stagec.graph.pictures.folding import fold
from stagec.graph.pictures.scene import TIMES, Box, Fact, Member, Sheet, Style, Wire
from stagec.graph.pictures.text import clipped, counted, printable
from stagec.ir.graph import Graph

_FAMILIES = {
    Style.Input: "Input",
    Style.Body: "Call Cond While",
    Style.Contraction: "Attention Conv2d Int4MatMul MatMul PackedMatMul StreamedAttention "
    "WinogradConv",
    Style.Reduction: "ArgExtremum ArgSort Extremum LayerNorm LogSoftmax Mean PartialReduce Pool2d "
    "Reduce RmsNorm Scan Softmax",
    Style.State: "BufferLoad BufferScatter BufferStore",
    Style.Layout: "Broadcast Cast Concat DimValue DynamicSlice Gather Iota Pad Permute Reshape "
    "Scatter Slice Windows",
}
_STYLES = {OpCode[name]: style for style, names in _FAMILIES.items() for name in names.split()}
_ROLES = {OpCode.Cond: ("if true", "if false"), OpCode.While: ("test", "step")}


def sheets_of(root: Store) -> list[Sheet]:
    """The sheet of `root`, then one for each body that it runs, however often and deep."""
    keys = _callers_first(root)
    numbers = {key: number for number, key in enumerate(keys)}
    calls = Counter({root.key: 1})
    roles: dict[Graph, str] = {}
    sheets = []
    for key in keys:
        store = root.program.open(key)
        operators = list(store.order)
        for node in operators:
            for body in _bodies(node):
                calls[body] += calls[key]
            roles.update(zip(_bodies(node), _ROLES.get(node.code, ()), strict=False))
        title, subtitle = clipped(store.name), counted(len(operators), "operator")
        if key in roles:
            subtitle = f"{roles[key]} · {subtitle}"
        elif store is not root:
            title += f" {TIMES}{calls[key]}"
        sheets.append(Sheet(title, subtitle, *_contents(store, numbers)))
    return sheets


def _callers_first(root: Store) -> list[Graph]:
    """The keys of `root` and its bodies, level by level. A graph's bodies keep their order."""
    sorter: TopologicalSorter[Graph] = TopologicalSorter({root.key: ()})
    for key in reachable_keys(root.program, root.key):
        for node in root.program.open(key).order:
            for body in _bodies(node):
                sorter.add(body, key)
    return list(sorter.static_order())


def _bodies(node: NodeRecord) -> Sequence[Graph]:
    return () if node.op is None else node.op.graphs


def _contents(store: Store, sheets: Mapping[Graph, int]) -> tuple[list[Box], list[Wire]]:
    index = index_of(store)
    groups = fold(index.nodes)
    places = {node: place for place, group in enumerate(groups) for node in group}
    boxes = [_box(group, places, sheets) for group in groups]
    readers: dict[tuple[int, int], dict[int, None]] = {}
    for node in index.nodes:
        for value in node.outputs:
            found = readers.setdefault((places[node], value.port), {})
            found.update({places[reader]: None for reader, _ in value.ordered_uses()})
    returned: dict[tuple[int, int], list[Output]] = {}
    for output in store.outputs:
        assert output.value.node is not None
        returned.setdefault((places[output.value.node], output.value.port), []).append(output)
    for (source, port), outputs in returned.items():
        for together in [outputs] if len(groups[source]) > 1 else [[o] for o in outputs]:
            readers[source, port][len(boxes)] = None
            boxes.append(_output_box(together, source))
    wires = [
        Wire(source, list(found), clipped(str(groups[source][0].outputs[port].type)))
        for (source, port), found in readers.items()
    ]
    return boxes, wires + _buffer_wires(store, places, wires)


def _buffer_wires(
    store: Store, places: Mapping[NodeRecord, int], wires: Sequence[Wire]
) -> list[Wire]:
    """The order among the accesses of each buffer, where no wire shows it already."""
    index = index_of(store)
    shown = {(wire.source, reader) for wire in wires for reader in wire.readers}
    followers: dict[int, dict[int, None]] = {}
    for pair in index.buffer_order:
        earlier, later = (places[index.nodes[number]] for number in pair)
        if earlier != later and (earlier, later) not in shown:
            followers.setdefault(earlier, {})[later] = None
    return [Wire(source, list(found), "") for source, found in followers.items()]


def _box(
    group: Sequence[NodeRecord], places: Mapping[NodeRecord, int], sheets: Mapping[Graph, int]
) -> Box:
    first = group[0]
    members = [member_of(node, places) for node in group]
    if first.op is None:
        return _terminal(Style.Input, members)
    bodies = [clipped(first.store.program.open(key).name) for key in _bodies(first)]
    title = bodies[0] if first.code is OpCode.Call else first.code.name
    if len(group) > 1 or first.code is OpCode.Call:
        title += f" {TIMES}{len(group)}"
    roles = zip(_ROLES.get(first.code, ()), bodies, strict=False)
    lines = [_names(members), *(f"{role}: {body}" for role, body in roles)]
    if all(notes_of(node) == notes_of(first) for node in group[1:]):
        lines += notes_of(first)
    opens = tuple({sheets[key]: None for key in _bodies(first)})
    return Box(_STYLES.get(first.code, Style.Other), title, lines, members, opens)


def _output_box(outputs: Sequence[Output], source: int) -> Box:
    members = [
        Member(printable(name), [Fact("Returns", printable(f"{value.name}  {type}"), source)])
        for name, value, type in outputs
    ]
    return _terminal(Style.Output, members)


def _terminal(style: Style, members: list[Member]) -> Box:
    if len(members) == 1:
        return Box(style, clipped(members[0].name), [], members)
    return Box(style, f"{style.name} {TIMES}{len(members)}", [_names(members)], members)


def _names(members: Sequence[Member]) -> str:
    if len(members) == 1:
        return clipped(members[0].name)
    between = ", " if len(members) == 2 else " … "
    return clipped(members[0].name, 28) + between + clipped(members[-1].name, 28)
