"""One graph in mutable form: the records of its nodes and values, and the store that holds them.

Only a store and the edits change records, and always through the journal. The store's methods keep
the records consistent, but check nothing: it is the edits that refuse what a user may not do.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from stagec.errors import Location
from stagec.graph.core.names import free_name
from stagec.graph.core.order import Order, Ranked, by_rank
from stagec.graph.opcodes import OpCode
from stagec.ir import dims
from stagec.ir import graph as ir
from stagec.ir.dims import Dim
from stagec.ir.op import Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Constant, RunCheck, Weight
from stagec.ir.types import BufferType, ShapedType
from stagec.runtime.calling.parameters import Parameters

if TYPE_CHECKING:
    from stagec.graph.core.program import Program

#: An edge as one of its ends sees it: the other end, the value, and the port that reads it.
HalfEdge: TypeAlias = "tuple[NodeRecord, ValueRecord, int]"


class NodeRecord(Ranked):
    """An operator, or an input if `op` is None. The graphs in `op` are keys of `Program.bodies`."""

    __slots__ = ("code", "input_types", "inputs", "location", "name", "op", "outputs", "store")

    def __init__(self, store: Store, name: str, op: Op | None, location: Location | None) -> None:
        super().__init__()
        self.store, self.name, self.op, self.location = store, name, op, location
        self.code = OpCode.Input if op is None else OpCode(op.name)
        #: What each port reads. None is an optional operand that was left out.
        self.inputs: tuple[ValueRecord | None, ...] = ()
        #: The type that each port expects. If its value has other dims, a run compares the sizes.
        self.input_types: tuple[ShapedType | None, ...] = ()
        self.outputs: tuple[ValueRecord, ...] = ()

    @property
    def is_live(self) -> bool:
        return self.store.nodes.get(self.name) is self and self.store.is_live

    @property
    def is_read(self) -> bool:
        return any(value.is_read for value in self.outputs)

    @property
    def bodies(self) -> Sequence[ir.Graph]:
        """The keys of the graphs that the node runs."""
        return () if self.op is None else self.op.graphs

    def reads(self) -> Iterator[tuple[int, ValueRecord]]:
        """Each port that reads a value, with that value."""
        return ((port, value) for port, value in enumerate(self.inputs) if value is not None)

    def edges_in(self) -> list[HalfEdge]:
        """The edges from other nodes, by input port."""
        return [
            (value.node, value, port)
            for port, value in enumerate(self.inputs)
            if value is not None and value.node is not None
        ]

    def edges_out(self) -> list[HalfEdge]:
        """The edges to other nodes: by output port, then by the reader's name and port."""
        edges = [(reader, value, port) for value in self.outputs for reader, port in value.uses]
        if len(edges) > 1:
            edges.sort(key=lambda edge: (edge[1].port, edge[0].name, edge[2]))
        return edges

    def size_makers(self) -> list[NodeRecord]:
        """The nodes that make the late sizes which this one needs. No edge shows that."""
        if self.op is None or not self.store.size_makers:
            return []
        types = [*filter(None, self.input_types), *(value.type for value in self.outputs)]
        named = dims.symbols(*self.op.symbolic_sizes, *(size for x in types for size in x.shape))
        makers = (self.store.size_makers.get(name) for name in named)
        return [maker for maker in makers if maker and maker is not self and maker.is_live]

    def new_output(self, port: int, type: ShapedType) -> ValueRecord:
        return ValueRecord(self.store, f"{self.name}:{port}", type, self, port)

    def writes(self, buffer: ValueRecord) -> bool:
        return self.op is not None and any(
            self.inputs[port] is buffer for port in self.op.written_operands
        )


class ValueRecord:
    """Output `port` of `node`; or, with no node, the constant or weight that `source` makes."""

    __slots__ = ("name", "node", "port", "returns", "source", "store", "type", "uses", "version")

    def __init__(
        self,
        store: Store,
        name: str,
        type: ShapedType,
        node: NodeRecord | None = None,
        port: int = 0,
        source: Constant | Weight | None = None,
    ) -> None:
        self.store, self.name, self.type = store, name, type
        self.node, self.port, self.source = node, port, source
        #: The ports that read this value, as a set.
        self.uses: dict[tuple[NodeRecord, int], None] = {}
        #: How many of the graph's outputs return it.
        self.returns = 0
        #: A view is stale once this differs from what it was when the view was made.
        self.version = 0

    @property
    def is_live(self) -> bool:
        if self.node is None:
            return self.store.constants.get(self.name) is self and self.store.is_live
        outputs = self.node.outputs  # A call loses a port when its body loses an output.
        return self.node.is_live and self.port < len(outputs) and outputs[self.port] is self

    @property
    def is_read(self) -> bool:
        return bool(self.uses or self.returns)

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.type, BufferType)

    @property
    def is_input(self) -> bool:
        return self.node is not None and self.node.op is None

    @property
    def is_named_weight(self) -> bool:
        source = self.source
        return isinstance(source, Weight) and not source.weight_name.startswith(SNAPSHOT_PREFIX)

    def ordered_uses(self) -> list[tuple[NodeRecord, int]]:
        """The ports that read this value, in execution order."""
        return sorted(self.uses, key=lambda use: (use[0].rank, use[1]))


class Output(NamedTuple):
    """One of a graph's outputs. Its `type` stays, whichever value it comes to return."""

    name: str
    value: ValueRecord
    type: ShapedType


class CacheLayer(NamedTuple):
    """The parts of a graph that a layer of a KV cache depends on, which edits must leave."""

    name: str
    attention: NodeRecord | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]


class Store:
    """The entry of a program, or one of its bodies, with def-use lists, an order and names."""

    def __init__(self, program: Program, key: ir.Graph) -> None:
        self.program, self.journal = program, program.journal
        #: The graph by which calls, branches and loops name this body. It may be outdated.
        self.key = key
        self.name = key.name
        self.nodes: dict[str, NodeRecord] = {}
        self.constants: dict[str, ValueRecord] = {}
        self.inputs: list[NodeRecord] = []
        self.outputs: list[Output] = []
        self.outputs_by_name: dict[str, Output] = {}
        self.order = Order(self.journal, NodeRecord(self, "", None, None))
        self.cache_layers: tuple[CacheLayer, ...] = ()
        #: The values that the optimizer has marked as arithmetic on shapes and indices.
        self.shape_lane: frozenset[ValueRecord] = frozenset()
        #: The latest node that was made to give each late size its value, by that size's name.
        self.size_makers: dict[str, NodeRecord] = {}
        #: The `ModelGraph` that users hold for this store, once there is one.
        self.view: Any = None
        self._weights: dict[str, ValueRecord] = {}
        self._node_count = self._constant_count = 0

    @property
    def is_entry(self) -> bool:
        return self.program.entry is self

    @property
    def is_live(self) -> bool:
        """False for a body that a pass has replaced."""
        return self.program.entry is self or self.program.bodies.get(self.key) is self

    @property
    def fed_inputs(self) -> list[NodeRecord]:
        """The inputs that the caller of a run gives. The others are seeds, or a KV cache's."""
        cache, seeds = (self.program.kv_cache, self.program.seeds) if self.is_entry else (None, {})
        others = (node for node in self.inputs if node.name not in seeds)
        return [n for n in others if cache is None or not cache.layout.feeds(n.name)]

    @property
    def names(self) -> tuple[list[str], list[str]]:
        """The names of all inputs, and those of the outputs."""
        return [node.name for node in self.inputs], [output.name for output in self.outputs]

    def all_nodes(self) -> list[NodeRecord]:
        """The inputs, then the operators in execution order."""
        return [*self.inputs, *self.order]

    def late_sizes(self) -> list[Dim]:
        """The late sizes that the graph takes or makes."""
        made = (node.op.made_sizes for node in self.order if node.op) if self.size_makers else ()
        return [*self.key.size_parameters, *(size for sizes in made for size in sizes)]

    def hidden_order(self) -> Iterator[tuple[NodeRecord, NodeRecord]]:
        """Pairs of nodes that keep their order, even with no edge: for a buffer or a late size."""
        if self.size_makers:
            yield from ((maker, node) for node in self.order for maker in node.size_makers())
        for buffer in (n.outputs[0] for n in self.inputs if n.outputs[0].is_buffer):
            last_write: list[NodeRecord] = []
            reads: list[NodeRecord] = []
            for node, _ in buffer.ordered_uses():
                if node.writes(buffer):
                    yield from ((earlier, node) for earlier in reads or last_write)
                    last_write, reads = [node], []
                else:
                    yield from ((earlier, node) for earlier in last_write)
                    reads.append(node)

    def add_input(self, name: str, type: ShapedType) -> NodeRecord:
        node = NodeRecord(self, name, None, None)
        node.outputs = (ValueRecord(self, name, type, node),)
        self.journal.put(self.nodes, name, node)
        self.journal.splice(self.inputs, len(self.inputs), len(self.inputs), node)
        return node

    def add_constant(self, source: Constant | Weight, name: str | None = None) -> ValueRecord:
        """A new constant; or, for a weight that the graph has already, that one."""
        if isinstance(source, Weight):
            if source.key in self._weights:
                return self._weights[source.key]
            if not source.weight_name.startswith(SNAPSHOT_PREFIX):
                name = free_name(source.weight_name, self.constants)
        while name is None or name in self.constants:
            name = f"Constant_{self._constant_count}"
            self.journal.set(self, "_constant_count", self._constant_count + 1)
        value = ValueRecord(self, name, source.type, source=source)
        self.journal.put(self.constants, name, value)
        if isinstance(source, Weight):
            self.journal.put(self._weights, source.key, value)
        return value

    def copy_annotations(self, original: Store) -> None:
        """Copies what the compiler's graphs cannot hold: unread constants, and the shape lane."""
        for name, value in original.constants.items():
            if value.source is not None and not value.is_read:
                self.add_constant(value.source, name)
        marked = {(v.node.name, v.port) for v in original.shape_lane if v.node and v.is_live}
        self.shape_lane = frozenset(
            value for n in self.order for value in n.outputs if (n.name, value.port) in marked
        )

    def new_operator(
        self,
        op: Op,
        output_types: Iterable[ShapedType],
        location: Location | None,
        name: str | None = None,
    ) -> NodeRecord:
        """A record for `attach`. Without a free `name`, it is called `<OpCode>_<N>`."""
        node = NodeRecord(self, name or "", op, location)
        while not node.name or node.name in self.nodes:
            node.name = f"{node.code.name}_{self._node_count}"
            self.journal.set(self, "_node_count", self._node_count + 1)
        node.outputs = tuple([node.new_output(*port) for port in enumerate(output_types)])
        self.journal.put(self.nodes, node.name, node)
        return node

    def attach(
        self,
        node: NodeRecord,
        inputs: Sequence[ValueRecord | None],
        input_types: Sequence[ShapedType | None],
        before: NodeRecord | None = None,
    ) -> None:
        """Gives an operator its reads, and a place in the order: last, unless `before` is given."""
        self.journal.set(node, "inputs", tuple(inputs))
        self.journal.set(node, "input_types", tuple(input_types))
        for port, value in enumerate(inputs):
            if value is not None:
                self.journal.put(value.uses, (node, port), None)
        self.order.insert(node, before)
        if node.op and (made := node.op.made_sizes):
            makers = self.size_makers | {str(size.name): node for size in made}
            self.journal.set(self, "size_makers", makers)

    def add_operator(
        self,
        op: Op,
        inputs: Sequence[ValueRecord | None],
        location: Location | None,
        before: NodeRecord | None = None,
    ) -> NodeRecord:
        """A new, attached operator. If its type rule raises, nothing has changed."""
        typed = ir.Node(op, [ir.Value(value.type) for value in inputs if value is not None])
        node = self.new_operator(op, [value.type for value in typed.outputs], location)
        self.attach(node, inputs, [None if v is None else v.type for v in inputs], before)
        return node

    def detach_all(self) -> None:
        """Takes away every operator's reads and place. Each must be attached again or forgotten."""
        for value in [*self.constants.values(), *(v for n in self.all_nodes() for v in n.outputs)]:
            self.journal.set(value, "uses", {})
        self.order.clear()

    def forget(self, node: NodeRecord) -> None:
        """Frees the name of a node, which makes its views stale."""
        self.journal.delete(self.nodes, node.name)

    def remove(self, node: NodeRecord) -> None:
        """Removes a node that nothing reads, and the constants that only it read."""
        if node.op is None:
            position = self.inputs.index(node)
            self.journal.splice(self.inputs, position, position + 1)
        else:
            self.order.remove(node)
        for port, value in node.reads():
            self._drop_use(value, node, port)
        self.forget(node)

    def remove_constant(self, value: ValueRecord) -> None:
        self.journal.delete(self.constants, value.name)
        if isinstance(value.source, Weight):
            self.journal.delete(self._weights, value.source.key)

    def remove_unread(
        self, candidates: Iterable[NodeRecord], spared: Container[NodeRecord] = ()
    ) -> None:
        """Removes the operators that have no reader and no effect, and what only they read."""
        pending = list(candidates)
        while pending:
            node = pending.pop()
            if node.op is None or node.op.written_operands or node.op.made_sizes:
                continue
            if isinstance(node.op, RunCheck):
                continue
            if node.is_live and not node.is_read and node not in spared:
                self.remove(node)
                pending += [producer for producer, _, _ in node.edges_in()]

    def remove_dead(self) -> None:
        """Removes every operator and constant that no output, write or check depends on."""
        self.remove_unread(self.order)
        for value in [value for value in self.constants.values() if not value.is_read]:
            self.remove_constant(value)

    def rename(self, node: NodeRecord, name: str) -> None:
        self.forget(node)
        self.journal.set(node, "name", name)
        self.journal.put(self.nodes, name, node)

    def end_views(self, value: ValueRecord) -> None:
        """Makes the views of `value` stale, though the value stays."""
        self.journal.set(value, "version", value.version + 1)

    def redirect(self, uses: Iterable[tuple[NodeRecord, int]], value: ValueRecord) -> None:
        """Makes these ports read `value`, which must not depend on their nodes."""
        uses = list(uses)
        if uses and value.node is not None:
            # Every node that the value needs must run before its first reader, so some move.
            first = min((node for node, _ in uses), key=by_rank)
            for late in sorted(upstream([value.node], first.rank), key=by_rank):
                self.order.remove(late)
                self.order.insert(late, first)
        for node, port in uses:
            old = node.inputs[port]
            if old is not None and old is not value:
                inputs = (*node.inputs[:port], value, *node.inputs[port + 1 :])
                self.journal.set(node, "inputs", inputs)
                self.journal.put(value.uses, (node, port), None)
                self._drop_use(old, node, port)

    def redirect_all(self, old: ValueRecord, new: ValueRecord) -> None:
        """Moves every read and every return of `old` to `new`."""
        self.redirect(old.uses, new)
        if old.returns:
            self.set_outputs(o._replace(value=new) if o.value is old else o for o in self.outputs)

    def set_outputs(self, outputs: Iterable[Output]) -> None:
        self.splice_outputs(0, len(self.outputs), *outputs)

    def splice_outputs(self, start: int, stop: int, *new: Output) -> None:
        """`self.outputs[start:stop] = new`."""
        for name, value, _ in self.outputs[start:stop]:
            self.journal.set(value, "returns", value.returns - 1)
            self.journal.delete(self.outputs_by_name, name)
        for output in new:
            self.journal.set(output.value, "returns", output.value.returns + 1)
            self.journal.put(self.outputs_by_name, output.name, output)
        self.journal.splice(self.outputs, start, stop, *new)

    def _drop_use(self, value: ValueRecord, node: NodeRecord, port: int) -> None:
        self.journal.delete(value.uses, (node, port))
        if value.node is None and not value.is_read:
            self.remove_constant(value)


def parameters_of(inputs: Sequence[NodeRecord]) -> Parameters:
    """These inputs as a run checks them. Raises if their shapes leave the size of a dim open."""
    return Parameters([node.outputs[0].type for node in inputs], [node.name for node in inputs])


def _prerequisites(node: NodeRecord) -> Iterator[NodeRecord]:
    """The makers of the values and sizes of `node`, and the accesses that it may not pass."""
    yield from node.size_makers()
    for _, value in node.reads():
        if value.is_buffer:
            writes = node.writes(value)
            for other, _ in value.uses:
                if other.rank < node.rank and (writes or other.writes(value)):
                    yield other
        elif value.node is not None:
            yield value.node


def upstream(
    nodes: Iterable[NodeRecord | None],
    rank: int,
    sources: Callable[[NodeRecord], Iterable[NodeRecord | None]] = _prerequisites,
) -> Iterator[NodeRecord]:
    """`nodes` and all that must run before them, once each, but none with a rank below `rank`."""
    seen, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node.rank >= rank and node not in seen:
            seen.add(node)
            yield node
            pending += sources(node)
