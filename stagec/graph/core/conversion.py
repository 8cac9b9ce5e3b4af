"""Converts the compiler's immutable graphs to stores, and stores back to such graphs.

`load` and `splice` go one way, and `Emission` the other. A compiler pass runs on an emission, and
`reload` then brings the stores up to date with its result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from stagec.errors import Location
from stagec.graph.core.store import NodeRecord, Output, Store, ValueRecord
from stagec.ir import graph as ir
from stagec.ir.op import Op
from stagec.ir.ops import Broadcast, Constant, Reshape, Weight
from stagec.ir.types import BufferType, ShapedType

T = TypeVar("T")

#: Gives the name that a node or a constant should have, or None for a fresh one.
Namer: TypeAlias = Callable[[ir.Node], str | None]


def _as_ports(op: Op, operands: Sequence[T]) -> Sequence[T | None]:
    """An op's operands by port. An optional one keeps its port when others are left out."""
    ports: list[T | None] = list(operands)
    for flag, port in op.operand_flags.items():
        if port < len(ports) and not getattr(op, flag):
            ports.insert(port, None)
    return ports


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
    if name_of is not None:  # Named nodes come first, so that no fresh name takes theirs.
        records |= {n: _record(store, n, name) for n in graph.nodes if (name := name_of(n))}
    for node in graph.nodes:
        op, record = node.op, records.get(node) or _record(store, node, None)
        if isinstance(record, ValueRecord):
            values[node.output] = record
        else:
            store.journal.set(record, "op", op)
            inputs = _as_ports(op, [values[value] for value in node.inputs])
            store.attach(record, inputs, _as_ports(op, [v.type for v in node.inputs]), before)
            values.update(zip(node.outputs, record.outputs, strict=True))
    return [values[value] for value in graph.results]


def _record(store: Store, node: ir.Node, name: str | None) -> NodeRecord | ValueRecord:
    if isinstance(node.op, Constant | Weight):
        return store.add_constant(node.op, name)
    return store.new_operator(node.op, [value.type for value in node.outputs], node.location, name)


def returnable(value: ValueRecord, before: NodeRecord | None = None) -> ValueRecord:
    """`value` for an output to return. A constant has no node, so it gets an identity reshape."""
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
    """Pairs each record with the last node that comes from it and has its op and output types."""
    successors: dict[NodeRecord, ir.Node] = {}
    for node in graph.nodes:
        record = origin_of(node)
        if (
            isinstance(record, NodeRecord)
            and record.store is store
            and record.code.value == node.op.name
            and [v.type for v in record.outputs] == [v.type for v in node.outputs]
        ):
            successors[record] = node
    return {node: record for record, node in successors.items()}


def _surviving_constants(store: Store, graph: ir.Graph) -> dict[ir.Node, NodeRecord | ValueRecord]:
    """Pairs the constants and weights of `graph` with equal ones of `store`, in name order."""
    alike: dict[Op | None, list[ValueRecord]] = {}
    for _, value in sorted(store.constants.items(), reverse=True):
        if value.is_read:
            alike.setdefault(value.source, []).append(value)
    sources = (node for node in graph.nodes if isinstance(node.op, Constant | Weight))
    return {node: alike[node.op].pop() for node in sources if alike.get(node.op)}


def current_ops(root: Store, key: ir.Graph) -> Iterator[Op]:
    """The ops that a graph of the program of `root` has now, with its constants and weights."""
    store = root.program.opened(key)
    if store is None:
        yield from (node.op for node in key.nodes)
    else:
        yield from (v.source for v in store.constants.values() if v.source and v.is_read)
        yield from (node.op for node in store.order if node.op)


def reachable_keys(root: Store) -> Iterator[ir.Graph]:
    """The key of each body that `root` runs now, directly or not: callees first, `root` last."""

    def callees(key: ir.Graph) -> Iterator[ir.Graph]:
        return (graph for op in current_ops(root, key) for graph in op.graphs)

    return ir.callees_first(root.key, callees)


class Emission:
    """The present contents of `root` and of all that it runs, as immutable graphs.

    Each node gets a `Location` object of its own. Passes hand locations on, so that object's
    identity tells which record a node was made from, however often it has been rebuilt since.
    """

    def __init__(self, root: Store, *, is_deep: bool = True) -> None:
        """Unless `is_deep`, the bodies that `root` runs are left as their keys."""
        self.revision = root.journal.revision
        #: The present graph for each key. A body that was never opened is its own.
        self.graphs: dict[ir.Graph, ir.Graph] = {}
        self._origins: dict[int, tuple[NodeRecord | ValueRecord, Location]] = {}
        if not is_deep:
            self.graphs = {key: key for op in current_ops(root, root.key) for key in op.graphs}
        for key in reachable_keys(root) if is_deep else [root.key]:
            store = root.program.opened(key)
            self.graphs[key] = key.with_callees(self.graphs) if store is None else self._emit(store)
        self.graph = self.graphs[root.key]

    def origin_of(self, node: ir.Node) -> NodeRecord | ValueRecord | None:
        """The record that `node` was made from."""
        origin = self._origins.get(id(node.location))
        return None if origin is None else origin[0]

    def name_of(self, node: ir.Node) -> str | None:
        """The name of the record that `node` was made from."""
        origin = self.origin_of(node)
        return None if origin is None else origin.name

    def store_of(self, graph: ir.Graph) -> Store | None:
        """The body that `graph` was made from: it has the same name, and one of the same nodes."""
        origins = filter(None, map(self.origin_of, graph.nodes))
        stores = (origin.store for origin in origins if not origin.store.is_entry)
        return next((store for store in stores if store.name == graph.name), None)

    def _location(self, record: NodeRecord | ValueRecord, known: Location | None) -> Location:
        location = Location(*known) if known else Location(record.name, 0)
        self._origins[id(location)] = record, location
        return location

    def _emit(self, store: Store) -> ir.Graph:
        graph = store.key.with_parameters()
        graph.name = store.name
        values = {n.outputs[0]: graph.add_parameter(n.outputs[0].type) for n in store.inputs}

        def read(record: ValueRecord, type: ShapedType | None, at: Location | None) -> ir.Value:
            if record not in values:
                assert record.source is not None
                values[record] = graph.add(record.source, (), self._location(record, at)).output
            value = values[record]
            if type is value.type or type is None or type == value.type:
                return value
            # The port expects other dims. A broadcast makes a run check that the sizes are equal.
            is_buffer = isinstance(type, BufferType)
            return value if is_buffer else graph.add(Broadcast(type.shape), [value], at).output

        for node in store.order:
            assert node.op is not None
            inputs = [read(v, node.input_types[port], node.location) for port, v in node.reads()]
            if _only_returns_a_constant(node):
                values[node.outputs[0]] = inputs[0]
                continue
            op = node.op.with_graphs(self.graphs)
            made = graph.add(op, inputs, self._location(node, node.location))
            values.update(zip(node.outputs, made.outputs, strict=True))
        graph.results = tuple([read(output.value, output.type, None) for output in store.outputs])
        return graph


def _only_returns_a_constant(node: NodeRecord) -> bool:
    """Whether `node` is what `returnable` adds, which the compiler's graphs have no need of."""
    if type(node.op) is not Reshape or not node.outputs[0].returns:
        return False
    (value,) = node.inputs
    return value is not None and value.node is None and value.type == node.outputs[0].type
