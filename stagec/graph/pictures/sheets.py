"""What a picture shows, whatever its format: a sheet of boxes and wires for each graph.

The calls of one body share a box, and so do the nodes that repeat along with them. All text is
printable, and none is escaped yet.
"""

from __future__ import annotations

import enum
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from stagec.graph.core.conversion import reachable_keys
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.opcodes import OpCode
from stagec.graph.settings import reported_settings
from stagec.ir.graph import Graph
from stagec.ir.locations import shareable
from stagec.ir.op import Category
from stagec.ir.ops import Constant, Weight
from stagec.ir.weights import WeightName

TIMES = "\N{MULTIPLICATION SIGN}"
_ROLES = {OpCode.Cond: ("if true", "if false"), OpCode.While: ("test", "step")}
#: A constant with more bytes is shown by its type.
_SMALL_CONSTANT = 16
#: The settings that say which function an op computes, or over what.
_SHOWN_SETTINGS = frozenset({"reducer", "axis", "axes", "approximate", "causal", "size"})


class Style(enum.Enum):
    """A family of boxes, with the colors of their fill and outline."""

    Input = "#e3f6e8", "#3f9960"
    Output = "#ffeede", "#d07a2b"
    Body = "#ece6ff", "#6f4fd1"
    Contraction = "#dfecff", "#3b76cf"
    Reduction = "#dcf5f4", "#2b938f"
    State = "#ffe7ee", "#c9527a"
    Layout = "#f4f5f7", "#9aa3b0"
    Other = "#fff8dc", "#bd9a2a"

    def __init__(self, fill: str, outline: str) -> None:
        self.fill, self.outline = fill, outline


_STYLES = {
    Category.CONTROL: Style.Body,
    Category.CONTRACTION: Style.Contraction,
    Category.REDUCTION: Style.Reduction,
    Category.BUFFER: Style.State,
    Category.LAYOUT: Style.Layout,
}


class Fact(NamedTuple):
    """A line of a node's details. `box` is the box on the same sheet that it speaks of."""

    topic: str
    text: str
    box: int | None = None


class Member(NamedTuple):
    """A node or an output that a box stands for."""

    name: str
    facts: list[Fact]


class Box(NamedTuple):
    style: Style
    title: str
    lines: list[str]
    members: list[Member]
    #: The sheets of the bodies that it runs.
    opens: tuple[int, ...] = ()


class Wire(NamedTuple):
    """An output of a box, with the boxes that read it."""

    source: int
    readers: list[int]
    #: The value's type. A wire without one only orders the accesses of a buffer.
    label: str


class Sheet(NamedTuple):
    """One graph. A picture is a list of sheets, in which callers come before their bodies."""

    title: str
    subtitle: str
    boxes: list[Box]
    wires: list[Wire]


def _printable(text: str) -> str:
    """`text`, with Python's escape for each character that has no glyph, or no UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, limit: int = 56) -> str:
    """Printable text of at most `limit` characters. Names differ at their ends, so those stay."""
    text = _printable(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def width_of(text: str, size: float) -> float:
    """An upper estimate of the width of `text` in a monospaced font."""
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return 0.61 * size * (len(text) + wide)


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
            for body in node.bodies:
                calls[body] += calls[key]
            roles.update(zip(node.bodies, _ROLES.get(node.code, ()), strict=False))
        title = clipped(store.name)
        subtitle = "1 operator" if len(operators) == 1 else f"{len(operators):,} operators"
        if key in roles:
            subtitle = f"{roles[key]} · {subtitle}"
        elif store is not root:
            title += f" {TIMES}{calls[key]}"
        sheets.append(Sheet(title, subtitle, *_contents(store, numbers)))
    return sheets


def _callers_first(root: Store) -> list[Graph]:
    """The keys of `root` and its bodies, level by level. A graph's bodies keep their order."""
    sorter: TopologicalSorter[Graph] = TopologicalSorter({root.key: ()})
    for key in reachable_keys(root):
        for node in root.program.open(key).order:
            for body in node.bodies:
                sorter.add(body, key)
    return list(sorter.static_order())


def _contents(store: Store, sheets: Mapping[Graph, int]) -> tuple[list[Box], list[Wire]]:
    nodes = store.all_nodes()
    groups = _fold(nodes)
    places = {node: place for place, group in enumerate(groups) for node in group}
    boxes = [_box(group, places, sheets) for group in groups]
    readers: dict[tuple[int, int], dict[int, None]] = {}
    for node in nodes:
        for value in node.outputs:
            found = readers.setdefault((places[node], value.port), {})
            found.update({places[reader]: None for reader, _ in value.ordered_uses()})
    returned: dict[tuple[int, int], list[Member]] = {}
    for name, value, type in store.outputs:
        assert value.node is not None
        source = places[value.node]
        member = _member(name, [Fact("Returns", f"{value.name}  {type}", source)])
        returned.setdefault((source, value.port), []).append(member)
    for (source, port), outputs in returned.items():
        for together in [outputs] if len(groups[source]) > 1 else [[o] for o in outputs]:
            readers[source, port][len(boxes)] = None
            boxes.append(_terminal(Style.Output, together))
    wires = [
        Wire(source, list(found), clipped(str(groups[source][0].outputs[port].type)))
        for (source, port), found in readers.items()
    ]
    return boxes, wires + _order_wires(store, places, wires)


def _order_wires(
    store: Store, places: Mapping[NodeRecord, int], wires: Sequence[Wire]
) -> list[Wire]:
    """The order that buffers and late sizes impose, where no wire shows it already."""
    shown = {(wire.source, reader) for wire in wires for reader in wire.readers}
    followers: dict[int, dict[int, None]] = {}
    for first, second in store.hidden_order():
        earlier, later = places[first], places[second]
        if earlier != later and (earlier, later) not in shown:
            followers.setdefault(earlier, {})[later] = None
    return [Wire(source, list(found), "") for source, found in followers.items()]


def _box(
    group: Sequence[NodeRecord], places: Mapping[NodeRecord, int], sheets: Mapping[Graph, int]
) -> Box:
    first = group[0]
    members = [_member(node.name, _facts(node, places)) for node in group]
    if first.op is None:
        return _terminal(Style.Input, members)
    bodies = [clipped(first.store.program.open(key).name) for key in first.bodies]
    title = bodies[0] if first.code is OpCode.Call else first.code.name
    if len(group) > 1 or first.code is OpCode.Call:
        title += f" {TIMES}{len(group)}"
    roles = zip(_ROLES.get(first.code, ()), bodies, strict=False)
    lines = [_names(members), *(f"{role}: {body}" for role, body in roles)]
    if all(_notes_of(node) == _notes_of(first) for node in group[1:]):
        lines += _notes_of(first)
    opens = tuple({sheets[key]: None for key in first.bodies})
    return Box(_STYLES.get(first.op.category, Style.Other), title, lines, members, opens)


def _member(name: str, facts: Iterable[Fact]) -> Member:
    printable = [Fact(topic, _printable(text), box) for topic, text, box in facts]
    return Member(_printable(name), printable)


def _terminal(style: Style, members: list[Member]) -> Box:
    """The box of inputs or of outputs."""
    if len(members) == 1:
        return Box(style, clipped(members[0].name), [], members)
    return Box(style, f"{style.name} {TIMES}{len(members)}", [_names(members)], members)


def _names(members: Sequence[Member]) -> str:
    if len(members) == 1:
        return clipped(members[0].name)
    between = ", " if len(members) == 2 else " … "
    return clipped(members[0].name, 28) + between + clipped(members[-1].name, 28)


def _fold(nodes: Sequence[NodeRecord]) -> list[list[NodeRecord]]:
    """The nodes of each box, given those of a graph in execution order."""
    groups = _fold_operators([node for node in nodes if node.op is not None])
    leaders = {node: group[0] for group in groups for node in group if len(group) > 1}
    inputs: dict[Hashable, list[NodeRecord]] = {}
    for node in nodes:
        if node.op is None:
            inputs.setdefault(_input_key(node, leaders), []).append(node)
    return [*inputs.values(), *groups]


def _fold_operators(nodes: Sequence[NodeRecord]) -> list[list[NodeRecord]]:
    """The calls of one body share a box. So do equal operators that follow the nodes of one box."""
    groups: dict[Hashable, list[NodeRecord]] = {}
    leaders: dict[NodeRecord, NodeRecord] = {}
    siblings: Counter[Hashable] = Counter()
    for node in nodes:
        assert node.op is not None
        producers = [v.node for _, v in node.reads() if v.node is not None and v.node in leaders]
        key: Hashable
        if node.op.graphs:
            key = node.code, node.op.graphs
        elif producers:
            anchor = max(producers, key=lambda producer: producer.rank)
            likeness = node.op, node.location, tuple([value.type for value in node.outputs])
            siblings[anchor, likeness] += 1
            key = leaders[anchor], likeness, siblings[anchor, likeness]
        else:
            groups[node] = [node]
            continue
        groups.setdefault(key, []).append(node)
        leaders[node] = groups[key][0]
    return list(groups.values())


def _input_key(node: NodeRecord, leaders: dict[NodeRecord, NodeRecord]) -> Hashable:
    """Inputs share a box if they feed one port of the nodes of one box, as layers' caches do."""
    (value,) = node.outputs
    if len(value.uses) != 1 or value.returns:
        return node
    ((reader, port),) = value.uses
    return (leaders[reader], port, value.type) if reader in leaders else node


def _notes_of(node: NodeRecord) -> list[str]:
    """The lines that a box has room for: the main settings, and the constants."""
    settings = {} if node.op is None else reported_settings(node.op)
    shown = " ".join(
        f"{name}={value}" for name, value in settings.items() if name in _SHOWN_SETTINGS
    )
    constants = [_constant(value) for _, value in node.reads() if value.node is None]
    if len(constants) > 3:
        constants[2:] = [f"and {len(constants) - 2} more constants"]
    return [clipped(line) for line in (shown, *constants) if line]


def _facts(node: NodeRecord, boxes: Mapping[NodeRecord, int]) -> Iterator[Fact]:
    """The details of `node`, on a sheet where each node has one of `boxes`."""
    yield Fact("Operator", node.code.name)
    if node.op is not None:
        for name, setting in reported_settings(node.op).items():
            yield Fact("Attributes", f"{name} = {setting}")
    for port, value in node.reads():
        if value.node is not None:
            yield Fact("Inputs", f"{port}: {value.name}  {value.type}", boxes[value.node])
    for port, value in node.reads():
        if value.node is None:
            yield Fact("Weights and constants", f"{port}: {_constant(value)}")
    for key in node.bodies:
        for value in node.store.program.open(key).constants.values():
            if node.op is not None and isinstance(value.source, Weight) and value.is_read:
                name = WeightName.of(value.source).seen_from(node.op).text
                yield Fact("Weights of the body", f"{name}  {value.type}")
    for value in node.outputs:
        yield Fact("State buffer" if value.is_buffer else "Outputs", f"{value.name}  {value.type}")
    for reader in {reader: None for v in node.outputs for reader, _ in v.ordered_uses()}:
        yield Fact("Read by", reader.name, boxes[reader])
    if node.location is not None:
        yield Fact("Source", str(shareable(node.location)))


def _constant(value: ValueRecord) -> str:
    if isinstance(value.source, Constant) and len(value.source.data) <= _SMALL_CONSTANT:
        array = value.source.evaluate()
        numbers = ", ".join(map(str, array.flat))
        return f"{value.type} = {f'[{numbers}]' if array.ndim else numbers}"
    return f"{value.name}  {value.type}"
