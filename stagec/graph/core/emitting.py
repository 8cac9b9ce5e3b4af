"""From stores back to the compiler's graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stagec.errors import Location
from stagec.graph.core.records import NodeRecord, ValueRecord
from stagec.graph.core.store import Store
from stagec.ir import graph as ir
from stagec.ir.op import Op
from stagec.ir.ops import Broadcast, Reshape
from stagec.ir.types import BufferType, ShapedType

if TYPE_CHECKING:
    from stagec.graph.core.program import Program


def present_ops(program: Program, key: ir.Graph) -> Iterator[Op]:
    """The ops that a graph of the program has now, with those of its constants and weights."""
    store = program.opened(key)
    if store is None:
        yield from (node.op for node in key.nodes)
    else:
        yield from (v.source for v in store.constants.values() if v.source and v.is_read)
        yield from (node.op for node in store.order if node.op)


def reachable_keys(program: Program, root: ir.Graph) -> Iterator[ir.Graph]:
    """The key of each body that `root` runs now, directly or not: callees first, `root` last."""

    def callees(key: ir.Graph) -> Iterator[ir.Graph]:
        return (graph for op in present_ops(program, key) for graph in op.graphs)

    return ir.callees_first(root, callees)


class Emission:
    """The present contents of `root` and of all that it runs, as immutable graphs.

    Each node gets a `Location` object of its own. Passes hand locations on, so that object's
    identity tells which record a node was made from, however often it has been rebuilt since.
    """

    def __init__(self, program: Program, root: ir.Graph, *, is_deep: bool = True) -> None:
        """Unless `is_deep`, the bodies that `root` runs are left as their keys."""
        self.revision = program.journal.revision
        #: The present graph for each key. A body that was never opened is its own.
        self.graphs: dict[ir.Graph, ir.Graph] = {}
        self._origins: dict[int, tuple[NodeRecord | ValueRecord, Location]] = {}
        if not is_deep:
            self.graphs = {key: key for op in present_ops(program, root) for key in op.graphs}
        for key in reachable_keys(program, root) if is_deep else [root]:
            store = program.opened(key)
            self.graphs[key] = key.with_callees(self.graphs) if store is None else self._emit(store)
        self.graph = self.graphs[root]

    def origin_of(self, node: ir.Node) -> NodeRecord | ValueRecord | None:
        """The record that `node` was made from."""
        origin = self._origins.get(id(node.location))
        return None if origin is None else origin[0]

    def name_of(self, node: ir.Node) -> str | None:
        """The name of the record that `node` was made from."""
        origin = self.origin_of(node)
        return None if origin is None else origin.name

    def store_of(self, graph: ir.Graph) -> Store | None:
        """The body that `graph` was made from: one that has its name, and made a node of it."""
        origins = filter(None, map(self.origin_of, graph.nodes))
        stores = (origin.store for origin in origins if not origin.store.is_entry)
        return next((store for store in stores if store.name == graph.name), None)

    def _location(self, record: NodeRecord | ValueRecord, known: Location | None) -> Location:
        location = Location(*known) if known else Location(record.name, 0)
        self._origins[id(location)] = record, location
        return location

    def _emit(self, store: Store) -> ir.Graph:
        graph = ir.Graph(store.name)
        values = {n.outputs[0]: graph.add_parameter(n.outputs[0].type) for n in store.inputs}

        def read(record: ValueRecord, type: ShapedType | None, at: Location | None) -> ir.Value:
            if record not in values:
                assert record.source is not None
                values[record] = graph.add(record.source, (), self._location(record, at)).output
            value = values[record]
            if type is value.type or type is None or type == value.type:
                return value
            # The dims differ, and this makes a run check that their sizes do not.
            is_buffer = isinstance(type, BufferType)
            return value if is_buffer else graph.add(Broadcast(type.shape), [value], at).output

        for node in store.order:
            assert node.op is not None
            inputs = [read(v, node.input_types[port], node.location) for port, v in node.reads()]
            if not _only_returns_a_constant(node):
                op = node.op.with_graphs(self.graphs)
                made = graph.add(op, inputs, self._location(node, node.location))
                values.update(zip(node.outputs, made.outputs, strict=True))
            else:
                values[node.outputs[0]] = inputs[0]
        graph.results = tuple([read(output.value, output.type, None) for output in store.outputs])
        return graph


def _only_returns_a_constant(node: NodeRecord) -> bool:
    """Whether `node` is what `returnable` adds, which the compiler's graphs have no need of."""
    if type(node.op) is not Reshape or not node.outputs[0].returns:
        return False
    (value,) = node.inputs
    return value is not None and value.node is None and value.type == node.outputs[0].type
