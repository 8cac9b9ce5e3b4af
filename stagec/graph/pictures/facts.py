"""What is said about a node: in its box, and in its details."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from stagec.graph.core.records import NodeRecord, ValueRecord
from stagec.graph.pictures.scene import Fact, Member
from stagec.graph.pictures.text import clipped, printable
from stagec.graph.settings import reported_settings
from stagec.ir.locations import shareable
from stagec.ir.ops import Constant, Weight
from stagec.ir.weights import WeightName

#: A constant with more bytes is shown by its type.
_SMALL_CONSTANT = 16
#: The settings that say which function an op computes, or over what.
_TELLING = frozenset({"kind", "axis", "axes", "approximate", "causal", "size"})


def notes_of(node: NodeRecord) -> list[str]:
    """The lines that a box has room for: the telling settings, and the constants."""
    settings = {} if node.op is None else reported_settings(node.op)
    telling = " ".join(f"{name}={value}" for name, value in settings.items() if name in _TELLING)
    constants = [_constant(value) for _, value in node.reads() if value.node is None]
    if len(constants) > 3:
        constants[2:] = [f"and {len(constants) - 2} more constants"]
    return [clipped(line) for line in (telling, *constants) if line]


def member_of(node: NodeRecord, boxes: Mapping[NodeRecord, int]) -> Member:
    """The details of `node`, on a sheet where each node has one of `boxes`."""
    facts = [Fact(topic, printable(text), box) for topic, text, box in _facts(node, boxes)]
    return Member(printable(node.name), facts)


def _facts(node: NodeRecord, boxes: Mapping[NodeRecord, int]) -> Iterator[Fact]:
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
    for name in _body_weights(node):
        yield Fact("Weights of the body", name)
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


def _body_weights(site: NodeRecord) -> Iterator[str]:
    """The weights that the bodies of `site` read themselves, under the names that it gives them."""
    if site.op is None:
        return
    for key in site.op.graphs:
        for value in site.store.program.open(key).constants.values():
            if isinstance(value.source, Weight) and value.is_read:
                yield f"{WeightName.of(value.source).seen_from(site.op).text}  {value.type}"
