"""Graphs: nodes in program order over SSA values, and the module that holds a whole program."""

from __future__ import annotations

import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from stagec.errors import InvalidTypeError, Location, StagecError
from stagec.ir import dims
from stagec.ir.caching import computed_once
from stagec.ir.dims import Dim, Shape, Size, by_form
from stagec.ir.dtypes import Array, DType
from stagec.ir.quantization import Quantization
from stagec.ir.rules import Check, Rules
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType

if TYPE_CHECKING:
    from stagec.ir.op import Op


class Value:
    """A parameter of a graph, or one output of a node."""

    __slots__ = ("node", "type")

    def __init__(self, type: ShapedType, node: Node | None = None) -> None:
        self.type, self.node = type, node

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def op(self) -> Op | None:
        """The op that makes this value; None for a parameter."""
        return None if self.node is None else self.node.op

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs of the node that makes this value."""
        return () if self.node is None else self.node.inputs

    def __repr__(self) -> str:
        return f"<{self.node.op.name if self.node else 'parameter'}: {self.type}>"


class Node:
    """One use of an op. Making it runs the op's type rule, so every node is well typed.

    If a pass has made the node, `origin` names the op of the user's program that it is a part of.
    """

    __slots__ = ("checks", "inputs", "location", "op", "origin", "outputs")

    def __init__(self, op: Op, inputs: Iterable[Value], location: Location | None = None) -> None:
        self.op, self.inputs, self.location = op, tuple(inputs), location
        self.origin: str | None = None
        input_types = tuple([value.type for value in self.inputs])
        try:
            infer = _infer if op.holds_data else _infer_cached
            output_types, self.checks = infer(op, input_types)
        except StagecError as error:
            call = f"{op.name}({textwrap.shorten(', '.join(map(str, input_types)), 400)})"
            raise type(error)(f"{call}: {error.message}", location) from error.__cause__
        self.outputs = tuple([Value(output, self) for output in output_types])

    def repeated(self, op: Op, inputs: Iterable[Value], location: Location | None) -> Node:
        """A copy of this node on other inputs of the same types, made without the type rule.

        `op` must be this node's op, or differ only in graphs of the same signatures.
        """
        node = object.__new__(Node)
        node.op, node.inputs, node.location = op, tuple(inputs), location
        node.checks, node.origin = self.checks, self.origin
        if len(self.outputs) == 1:  # Nearly every traced node, for which a loop is slow.
            node.outputs = (Value(self.outputs[0].type, node),)
        else:
            node.outputs = tuple([Value(value.type, node) for value in self.outputs])
        return node

    @property
    def output(self) -> Value:
        """The only output."""
        (output,) = self.outputs
        return output

    def __repr__(self) -> str:
        return f"<Node {self.op.name} at {self.location}>"


@by_form
def _infer(
    op: Op, inputs: tuple[ShapedType, ...]
) -> tuple[tuple[TensorType, ...], tuple[Check, ...]]:
    for position, operand in enumerate(inputs):
        if isinstance(operand, BufferType) and not op.accepts_buffer(position):
            raise InvalidTypeError(f"operand {position} is a buffer, not a tensor")
    rules = Rules()
    try:
        inferred = op.infer(rules, *inputs)
    except TypeError as error:
        if not isinstance(error, StagecError) and not _accepts(op, len(inputs)):
            raise InvalidTypeError(f"{len(inputs)} is the wrong number of operands") from None
        raise
    outputs = (inferred,) if isinstance(inferred, TensorType) else tuple(inferred)
    made = dims.symbols(*op.made_sizes).keys()  # The graph that made a size has checked it.
    for output in outputs:
        for size in output.shape:
            may_be_negative = not isinstance(size, int) and dims.bounds(size)[0] < 0
            if may_be_negative and made.isdisjoint(dims.symbols(size)):
                rules.at_least(size, 0, "a size is negative")
    return outputs, tuple(rules.checks)


_infer_cached = by_form(lru_cache(maxsize=4096)(_infer))


def _accepts(op: Op, operand_count: int) -> bool:
    try:
        inspect.signature(op.infer).bind(*[None] * (1 + operand_count))
    except TypeError:
        return False
    return True


class Graph:
    """A function: parameters, nodes in program order, and results.

    The order of the nodes is the order of their reads and writes of buffers. A graph is built by
    `add`, and does not change once its results are set: a pass makes a new one.

    Sizes that depend on data pass in and out beside the values: see `stagec.ir.scopes`.
    """

    #: The late symbols that the caller gives values to.
    size_parameters: tuple[Dim, ...] = ()
    #: The sizes whose values the caller gets back.
    size_results: tuple[Size, ...] = ()

    def __init__(self, name: str, parameter_types: Iterable[ShapedType] = ()) -> None:
        self.name = name
        self.parameters = [Value(type) for type in parameter_types]
        self.nodes: list[Node] = []
        self.results: tuple[Value, ...] = ()

    def add_parameter(self, type: ShapedType) -> Value:
        self.parameters.append(Value(type))
        return self.parameters[-1]

    def add(self, op: Op, inputs: Iterable[Value] = (), location: Location | None = None) -> Node:
        self.nodes.append(Node(op, inputs, location))
        return self.nodes[-1]

    def inline(
        self, body: Graph, operands: Sequence[Value], callees: Mapping[Graph, Graph] | None = None
    ) -> tuple[Value, ...]:
        """Adds a copy of `body`, whose `callees` may be replaced. Gives the copy's results."""
        values = dict(zip(body.parameters, operands, strict=True))
        for node in body.nodes:
            op = node.op if callees is None else node.op.with_graphs(callees)
            copy = self.add(op, [values[value] for value in node.inputs], node.location)
            copy.origin = node.origin
            values.update(zip(node.outputs, copy.outputs, strict=True))
        return tuple(values[value] for value in body.results)

    def empty_copy(self) -> Graph:
        """A graph with this name and with parameters of these types, and no nodes yet."""
        return self.with_parameters([value.type for value in self.parameters])

    def with_parameters(self, types: Iterable[ShapedType] = ()) -> Graph:
        """An empty graph that has this name, takes and gives these sizes, and takes `types`."""
        copy = Graph(self.name, types)
        copy.size_parameters, copy.size_results = self.size_parameters, self.size_results
        return copy

    def with_callees(self, successors: Mapping[Graph, Graph]) -> Graph:
        """This graph with its callees replaced by their `successors`. It is copied if need be."""
        if all(successors[callee] is callee for callee in self._callees()):
            return self
        copy = self.empty_copy()
        copy.results = copy.inline(self, copy.parameters, successors)
        return copy

    @computed_once
    def digest(self) -> str:
        """A cryptographic digest of what the graph computes. Names and locations are left out."""
        numbers = {value: str(number) for number, value in enumerate(self.parameters)}
        lines = [value.type._key for value in self.parameters]
        for node in self.nodes:
            lines.append(f"{node.op.key} {' '.join(map(numbers.__getitem__, node.inputs))}")
            for value in node.outputs:
                numbers[value] = str(len(numbers))
        lines.append("return " + " ".join([numbers[value] for value in self.results]))
        if self.size_parameters or self.size_results:
            for sizes in (self.size_parameters, self.size_results):
                lines.append("sizes " + " ".join(map(dims.key_of, sizes)))
        return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()

    @computed_once
    def written_parameters(self) -> frozenset[int]:
        """The positions of the buffer parameters that this graph may write."""
        written = {node.inputs[i] for node in self.nodes for i in node.op.written_operands}
        return frozenset(i for i, value in enumerate(self.parameters) if value in written)

    @computed_once
    def depth(self) -> int:
        """How deeply the graphs that this one runs are nested: 0 if it runs none."""
        return max([1 + callee.depth for callee in self._callees()], default=0)

    def readers(self) -> Mapping[Value, Sequence[Node]]:
        """The nodes that read each value, in order, once for each operand."""
        found: dict[Value, list[Node]] = {value: [] for value in self.parameters}
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
            for value in node.outputs:
                found[value] = []
        return found

    def reachable(self) -> Iterator[Graph]:
        """Each graph that this one runs, directly or not, once: callees first, itself last."""
        return callees_first(self, Graph._callees)

    def all_nodes(self) -> Iterator[Node]:
        """The nodes of each graph that is `reachable`."""
        return (node for graph in self.reachable() for node in graph.nodes)

    def _callees(self) -> Iterator[Graph]:
        return (graph for node in self.nodes for graph in node.op.graphs)

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self.nodes)} nodes>"


def callees_first(root: Graph, callees: Callable[[Graph], Iterator[Graph]]) -> Iterator[Graph]:
    """The graphs that `callees` leads to from `root`, each once, in postorder. `root` is last."""
    seen, stack = {root}, [(root, callees(root))]
    while stack:
        graph, rest = stack[-1]
        callee = next(rest, None)
        if callee is None:
            stack.pop()
            yield graph
        elif callee not in seen:
            seen.add(callee)
            stack.append((callee, callees(callee)))


@dataclass(frozen=True)
class Module:
    """A whole program.

    `signature` is JSON text that says how Python arguments and results map to the entry's, or
    None where they are a flat sequence. `snapshots` holds the data of the unnamed weights.
    """

    entry: Graph
    signature: str | None = None
    device: DeviceRef = HOST
    snapshots: Mapping[str, Array] = field(default_factory=dict)
    #: The full names of the weights that layers were made without, such as by `bias=False`.
    omitted_weights: frozenset[str] = frozenset()
    #: Options of one compile, which the MLIR module does not hold.
    quantization: Quantization | None = None
    tf32: bool = False
    #: The name of each weight that is given in a block format of GGUF, with that format's name.
    block_weights: tuple[tuple[str, str], ...] = ()
    #: Whether compiling may turn repeated blocks into shared bodies. A parsed module allows it.
    allow_subgraphs: bool = True
