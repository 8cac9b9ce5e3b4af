"""The nodes, values and edges that users hold. They are views of records, and can go stale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from stagec.errors import InvalidTypeError, Location
from stagec.frontend.tensor import Tensor
from stagec.graph.core.program import constant_data, read_only_tensor
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.errors import InvalidArgumentError, strict_int
from stagec.graph.opcodes import NodeKind, OpCode
from stagec.graph.settings import reported_settings
from stagec.ir.dims import Dim, Shape
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.types import DeviceRef, ShapedType, SizeLike

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph

Record = TypeVar("Record", NodeRecord, ValueRecord)

#: How a list of dims shows a size that only a run decides.
DYNAMIC = -1


def dims_of(type: ShapedType) -> tuple[int, ...]:
    """The sizes of `type`, with -1 for each that is symbolic."""
    return tuple([size if isinstance(size, int) else DYNAMIC for size in type.shape])


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A name and a type, as `ModelGraph.add_input` takes them and `Value.spec` gives them."""

    #: The name of the input or the value.
    name: str
    #: The type of its elements.
    dtype: DType
    #: Its sizes. A dynamic one is -1, a name or a `Dim`.
    dims: tuple[SizeLike, ...]
    #: For each axis, the name of the dim that a size of -1 stands for.
    dim_names: tuple[str | None, ...]

    def __init__(
        self,
        name: str,
        dtype: DTypeLike,
        dims: Sequence[SizeLike],
        dim_names: Sequence[str | None] | None = None,
    ) -> None:
        names = () if dim_names is None else dim_names
        for role, entries in (("dims", dims), ("dim_names", names)):
            if isinstance(entries, str) or not isinstance(entries, Sequence):
                raise InvalidTypeError(f"{role} must be a sequence, not {entries!r}")
        vars(self).update(
            name=name, dtype=as_dtype(dtype), dims=tuple(dims), dim_names=tuple(names)
        )


class _View(Generic[Record]):
    """A record, with the name or version that it had. The view is stale once that has changed."""

    __slots__ = ("_shown", "_stamp")
    _shown: Record
    _stamp: str | int

    def is_valid(self) -> bool:
        """Whether the graph still holds what the view shows."""
        raise NotImplementedError

    def _why_stale(self) -> str:
        raise NotImplementedError

    def check(self) -> None:
        """Raises `InvalidArgumentError` unless the view is valid."""
        _ = self._record

    @property
    def _record(self) -> Record:
        if not self.is_valid():
            raise InvalidArgumentError(self._why_stale())
        return self._shown

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _View):
            return NotImplemented
        return self._shown is other._shown and self._stamp == other._stamp

    def __hash__(self) -> int:
        return id(self._shown) >> 4


class Node(_View[NodeRecord]):
    """An input or an operator of a graph.

    It is a view, which goes stale when its node is removed or renamed. `is_valid` tells, and any
    other use then raises `InvalidArgumentError`.
    """

    __slots__ = ()

    def __init__(self, record: NodeRecord) -> None:
        self._shown, self._stamp = record, record.name

    def is_valid(self) -> bool:
        """Whether the graph still holds the node, under the name that it had."""
        return self._shown.name == self._stamp and self._shown.is_live

    def _why_stale(self) -> str:
        return f"the node {self._stamp!r} is no longer in its graph: it was removed or renamed"

    @property
    def name(self) -> str:
        """The node's name, which no other node of its graph has."""
        return self._record.name

    @property
    def op_code(self) -> OpCode:
        """The operator, or `OpCode.Input`."""
        return self._record.code

    @property
    def kind(self) -> NodeKind:
        """Whether the node is an input or an operator."""
        return NodeKind.Input if self._record.op is None else NodeKind.Operator

    @property
    def attributes(self) -> dict[str, Any]:
        """The operator's settings, in the form that `add_node` takes."""
        op = self._record.op
        return {} if op is None else reported_settings(op)

    @property
    def location(self) -> Location | None:
        """The line of the user's program that made the node."""
        return self._record.location

    @property
    def graph(self) -> ModelGraph:
        """The model or the body that holds the node."""
        return graph_of(self._record.store)

    @property
    def bodies(self) -> list[ModelGraph]:
        """The graphs that the node runs: a call's body, two branches, or a loop's test and step."""
        return [graph_of(self._record.store.program.open(key)) for key in self._record.bodies]

    @property
    def body(self) -> ModelGraph:
        """The body of a call, or the step of a loop. Editing it changes every site that runs it."""
        if self.op_code is OpCode.Cond:
            raise InvalidArgumentError(f"{self.name!r} has two branches; find them in its bodies")
        if not (bodies := self.bodies):
            raise InvalidArgumentError(f"{self.name!r} is no call and no loop, so it has no body")
        return bodies[-1]

    @property
    def inputs(self) -> list[Value | None]:
        """What each input port reads. None is an optional operand that was left out."""
        return [None if value is None else Value(value) for value in self._record.inputs]

    @property
    def outputs(self) -> list[Value]:
        """The value that each output port gives."""
        return [Value(value) for value in self._record.outputs]

    def input(self, port: int = 0) -> Value:
        """The value that an input port reads."""
        return Value(value_at(self._record, port, "input"))

    def output(self, port: int = 0) -> Value:
        """The value that an output port gives."""
        return Value(value_at(self._record, port, "output"))

    def in_edges(self) -> list[Edge]:
        """The edges from other nodes, by input port. A constant is read without an edge."""
        edges = self._record.edges_in()
        return [Edge(Node(source), value.port, self, port) for source, value, port in edges]

    def out_edges(self) -> list[Edge]:
        """The edges to other nodes: by output port, then by the reader's name and port."""
        edges = self._record.edges_out()
        return [Edge(self, value.port, Node(reader), port) for reader, value, port in edges]

    def in_degree(self) -> int:
        """The number of `in_edges()`."""
        return len(self._record.edges_in())

    def out_degree(self) -> int:
        """The number of `out_edges()`."""
        return sum(len(value.uses) for value in self._record.outputs)

    def predecessors(self) -> list[Node]:
        """The nodes that this one reads, once each, in `in_edges()` order."""
        return list({edge.src: None for edge in self.in_edges()})

    def successors(self) -> list[Node]:
        """The nodes that read this one, once each, in `out_edges()` order."""
        return list({edge.dst: None for edge in self.out_edges()})

    def __repr__(self) -> str:
        state = "" if self.is_valid() else ", stale"
        return f"<Node {self._stamp!r}: {self._shown.code.name}{state}>"


class Value(_View[ValueRecord]):
    """An output of a node, or a constant.

    It is a view, which goes stale when its value is removed, replaced or renamed. `is_valid` tells,
    and any other use then raises `InvalidArgumentError`.
    """

    __slots__ = ()

    def __init__(self, record: ValueRecord) -> None:
        self._shown, self._stamp = record, record.version

    def is_valid(self) -> bool:
        """Whether the graph still holds the value."""
        return self._shown.version == self._stamp and self._shown.is_live

    def _why_stale(self) -> str:
        return (
            f"the value {self._shown.name!r} is no longer held by its graph: "
            "it was removed, replaced or renamed"
        )

    @property
    def name(self) -> str:
        """The name of the input or the constant, or one like `Relu_3:0` for an operator's port."""
        return self._record.name

    @property
    def type(self) -> ShapedType:
        """A `TensorType`, or a `BufferType` for a state buffer."""
        known = self._record.type
        return type(known)(known.dtype, known.shape, self.device)

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._record.type.dtype

    @property
    def shape(self) -> Shape:
        """The sizes, with a `Dim` for each that is dynamic."""
        return self._record.type.shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The sizes, with -1 for each that is dynamic."""
        return dims_of(self._record.type)

    @property
    def spec(self) -> TensorSpec:
        """The name and type, as a `TensorSpec`. The name of a fixed dim is empty."""
        names = [size.name or str(size) if isinstance(size, Dim) else "" for size in self.shape]
        return TensorSpec(self.name, self.dtype, self.dims, names)

    @property
    def device(self) -> DeviceRef:
        """The device of its graph."""
        return self._record.store.program.device

    @property
    def producer(self) -> Node | None:
        """The node that gives the value; None for a constant."""
        node = self._record.node
        return None if node is None else Node(node)

    @property
    def port(self) -> int:
        """Which output of its producer the value is."""
        return self._record.port

    @property
    def consumers(self) -> list[Node]:
        """The nodes that read the value, once each, in execution order."""
        return [Node(node) for node in dict(self._record.ordered_uses())]

    @property
    def is_constant(self) -> bool:
        """Whether the value is a weight or a baked constant."""
        return self._record.node is None

    @property
    def is_state_buffer(self) -> bool:
        """Whether the value is a buffer, which the graph may write in place."""
        return self._record.is_buffer

    @property
    def is_graph_input(self) -> bool:
        """Whether the value is an input of its graph."""
        return self._record.is_input

    @property
    def is_graph_output(self) -> bool:
        """Whether an output of its graph returns the value."""
        return self._record.returns > 0

    @property
    def tensor(self) -> Tensor | None:
        """A copy of the data of a constant or a bound weight; None for any other value.

        To change the graph, give it to `ModelGraph.set_constant_input`.
        """
        data = constant_data(self._record)
        return None if data is None else read_only_tensor(data)

    def __repr__(self) -> str:
        state = "" if self.is_valid() else ", stale"
        return f"<Value {self._shown.name!r}: {self._shown.type}{state}>"


class Edge(NamedTuple):
    """One read: the input `dst_port` of the node `dst` takes the output `src_port` of `src`."""

    src: Node
    src_port: int
    dst: Node
    dst_port: int

    @property
    def value(self) -> Value:
        """The value that the edge carries."""
        self.check()
        return self.src.output(self.src_port)

    def is_valid(self) -> bool:
        """Whether the graph still has this read."""
        return self.src.is_valid() and self.dst.is_valid() and self in self.dst.in_edges()

    def check(self) -> None:
        """Raises `InvalidArgumentError` unless the view is valid."""
        if not self.is_valid():
            raise InvalidArgumentError(f"{self!r} is no longer in its graph")

    def __repr__(self) -> str:
        return f"<Edge {self.src._stamp!r}:{self.src_port} -> {self.dst._stamp!r}:{self.dst_port}>"


def value_at(node: NodeRecord, port: int, side: str) -> ValueRecord:
    """The value at a port on the "input" or the "output" side of `node`."""
    port = strict_int(port, "a port")
    values = node.inputs if side == "input" else node.outputs
    value = values[port] if 0 <= port < len(values) else None
    if value is None:
        fault = "nothing feeds" if side == "input" else "there is no"
        raise InvalidArgumentError(f"{fault} {side} port {port} of the node {node.name!r}")
    return value


def graph_of(store: Store) -> ModelGraph:
    """The one `ModelGraph` of a store. The graph of a body is made when it is first asked for."""
    graph: ModelGraph = store.view or store.program.entry.view._over(store)
    return graph
