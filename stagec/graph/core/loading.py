"""From the compiler's graphs to stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from stagec.graph.core.records import NodeRecord, Output, ValueRecord
from stagec.graph.core.store import Store
from stagec.ir import graph as ir
from stagec.ir.op import Op
from stagec.ir.ops import Attention, Constant, Reshape, Weight

T = TypeVar("T")

#: Gives the name that a node or a constant should have, or None for a fresh one.
Namer: TypeAlias = Callable[[ir.Node], str | None]

MASK_PORT = 3


def as_ports(op: Op, operands: Sequence[T]) -> Sequence[T | None]:
    """An op's operands by port. An optional one keeps its port when others are left out."""
    if isinstance(op, Attention) and op.has_length and not op.has_mask:
        return [*operands[:MASK_PORT], None, *operands[MASK_PORT:]]
    return operands


def load(
    store: Store,
    input_names: Sequence[str],
    output_names: Sequence[str],
    name_of: Namer | None = None,
) -> None:
    """Fills an empty store with the contents of its key."""
    graph = store.key
    pairs = zip(input_names, graph.parameters, strict=True)
    operands = [store.add_input(name, value.type).outputs[0] for name, value in pairs]
    _return(store, output_names, splice(store, graph, operands, name_of=name_of))


def splice(
    store: Store,
    graph: ir.Graph,
    operands: Sequence[ValueRecord],
    *,
    before: NodeRecord | None = None,
    name_of: Namer | None = None,
    kept: Mapping[ir.Node, NodeRecord | ValueRecord] | None = None,
) -> list[ValueRecord]:
    """Adds the nodes of `graph`, and gives its results. `kept` has detached records to reuse."""
    values = dict(zip(graph.parameters, operands, strict=True))
    records = dict(kept or {})
    if name_of is not None:  # These come first, so that no fresh name takes one of theirs.
        records |= {n: _record(store, n, name) for n in graph.nodes if (name := name_of(n))}
    for node in graph.nodes:
        op, record = node.op, records.get(node) or _record(store, node, None)
        if isinstance(record, ValueRecord):
            values[node.output] = record
        else:
            store.journal.set(record, "op", op)
            inputs = as_ports(op, [values[value] for value in node.inputs])
            store.attach(record, inputs, as_ports(op, [v.type for v in node.inputs]), before)
            values.update(zip(node.outputs, record.outputs, strict=True))
    return [values[value] for value in graph.results]


def _record(store: Store, node: ir.Node, name: str | None) -> NodeRecord | ValueRecord:
    if isinstance(node.op, Constant | Weight):
        return store.add_constant(node.op, name)
    return store.new_operator(node.op, [value.type for value in node.outputs], node.location, name)


def returnable(value: ValueRecord, before: NodeRecord | None = None) -> ValueRecord:
    """`value`; or, as no output returns a constant directly, a reshape that leaves it as it is."""
    if value.node is not None:
        return value
    node = value.store.new_operator(Reshape(value.type.shape), [value.type], None)
    value.store.attach(node, [value], [value.type], before)
    return node.outputs[0]


def _return(store: Store, names: Sequence[str], results: Sequence[ValueRecord]) -> None:
    pairs = zip(names, results, strict=True)
    store.set_outputs([Output(name, returnable(value), value.type) for name, value in pairs])


def reload(store: Store, graph: ir.Graph, origin_of: Callable[[ir.Node], object]) -> None:
    """Replaces a store's operators by those of `graph`. Records that it still has stay."""
    kept = _surviving_operators(store, graph, origin_of) | _surviving_constants(store, graph)
    survivors = set(kept.values())
    for node in list(store.order):
        if node not in survivors:
            store.forget(node)
    for value in list(store.constants.values()):
        if value.is_read and value not in survivors:
            store.remove_constant(value)
    store.detach_all()
    results = splice(store, graph, [node.outputs[0] for node in store.inputs], kept=kept)
    _return(store, [output.name for output in store.outputs], results)


def _surviving_operators(
    store: Store, graph: ir.Graph, origin_of: Callable[[ir.Node], object]
) -> dict[ir.Node, NodeRecord | ValueRecord]:
    """A record lives on in the last node made from it that has its operator and output types."""
    heirs: dict[NodeRecord, ir.Node] = {}
    for node in graph.nodes:
        record = origin_of(node)
        if (
            isinstance(record, NodeRecord)
            and record.store is store
            and record.code.value == node.op.name
            and [v.type for v in record.outputs] == [v.type for v in node.outputs]
        ):
            heirs[record] = node
    return {node: record for record, node in heirs.items()}


def _surviving_constants(store: Store, graph: ir.Graph) -> dict[ir.Node, NodeRecord | ValueRecord]:
    alike: dict[Op | None, list[ValueRecord]] = {}
    for _, value in sorted(store.constants.items(), reverse=True):
        if value.is_read:
            alike.setdefault(value.source, []).append(value)
    sources = (node for node in graph.nodes if isinstance(node.op, Constant | Weight))
    return {node: alike[node.op].pop() for node in sources if alike.get(node.op)}
