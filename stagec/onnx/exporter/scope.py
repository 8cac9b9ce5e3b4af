"""`Scope` collects the ONNX nodes of one graph, function, branch or loop body.

Rules compute with `Term`s. A stagec op that a rule applies to a term is translated in turn, so each
rule may rely on stagec's meaning of every other op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, helper

from stagec.compiler.passes.folding import fold
from stagec.errors import UnsupportedError
from stagec.ir import dims, ops
from stagec.ir.dims import Atom, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import ShapedType, TensorType
from stagec.ir.weights import WeightName
from stagec.onnx.exporter.dtypes import supported_dtypes, working_dtype
from stagec.onnx.protos import elem_type_of, tensor_proto, value_info
from stagec.runtime.calling.parameters import Parameters

#: `rule(scope, op, *operands)` gives the op's output, or a list of its outputs.
Rule: TypeAlias = Callable[..., Term | list[Term]]


class NoFormError(Exception):
    """A rule cannot express its op in ONNX. `Scope.add_graph` adds which node that is."""


class Names:
    """Hands out each name once, and stays fast when many values have the same hint."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._suffixes: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        """`hint` if it is free, and otherwise one of `hint_1`, `hint_2` and so on."""
        name = hint
        while name in self._taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._taken.add(name)
        return name


@dataclass
class Frame:
    """What the main graph, or a function, shares with its branches and loop bodies.

    A function sees nothing outside itself. So the weights and the inputs of the model that it turns
    out to need become further inputs, which each call passes.
    """

    inputs: Mapping[str, ShapedType]
    is_function: bool
    #: A function's own names for those weights, and for those inputs by their positions.
    weights: dict[tuple[WeightName, TensorType], str] = field(default_factory=dict)
    model_inputs: dict[int, str] = field(default_factory=dict)


@dataclass
class Context:
    """What all the scopes of one model share."""

    opset: int
    drops_unread_nodes: bool
    #: The inputs of the model, whose shapes give every dim its value.
    parameters: Parameters
    names: Names
    weight_names: Mapping[str, str]
    name_of: Callable[[Node], str | None]
    translate: Callable[[Scope, Node], list[Term]]
    #: The ONNX name of each value, or another value that stands for it.
    values: dict[Value, str | Value] = field(default_factory=dict)
    #: The constants that become initializers.
    constant_names: dict[ops.Constant, str] = field(default_factory=dict)
    functions: dict[Graph, tuple[FunctionProto, Frame]] = field(default_factory=dict)
    function_names: Names = field(default_factory=Names)


class Scope:
    """A growing list of ONNX nodes, of which no two are equal."""

    def __init__(self, context: Context, frame: Frame) -> None:
        self.context, self.frame, self.opset = context, frame, context.opset
        self._nodes: list[NodeProto] = []
        self._outputs_by_node: dict[bytes, list[str]] = {}
        self._assertions: dict[tuple[str, str], str] = {}
        #: The parts of symbolic sizes that have been computed here.
        self.atoms: dict[Atom, Term] = {}
        #: The value of each late size of the graph that is being added, as a vector of one element.
        self.late_sizes: dict[str, Term] = {}
        #: The name of the node of the user's graph that is being translated.
        self._origin: str | None = None
        #: The calls whose bodies are being inlined here, innermost first.
        self._sites: tuple[Op, ...] = ()

    def inner(self) -> Scope:
        """The scope of a branch or a loop body, which may read this one's terms."""
        inner = Scope(self.context, self.frame)
        inner._origin, inner._sites = self._origin, self._sites
        inner.define_sizes(list(map(dims.symbol, self.late_sizes)), list(self.late_sizes.values()))
        return inner

    # What rules build with

    def native(
        self,
        op_type: str,
        *inputs: Term,
        dtype: DType | None = None,
        shape: Shape | None = None,
        **attributes: Any,
    ) -> Term:
        """Adds an ONNX op. By default it has the first input's dtype, and inputs broadcast."""
        shape = Rules().broadcast(*(x.shape for x in inputs)) if shape is None else shape
        (name,) = self.add_node(op_type, inputs, 1, **attributes)
        return self.term(name, TensorType(dtype or inputs[0].dtype, shape))

    def compute(self, op_type: str, *operands: Term, **attributes: Any) -> Term:
        """Like `native`, with casts around the op if it does not take the operands' dtype."""
        inputs = [self.cast_for(op_type, operand) for operand in operands]
        return self.native(op_type, *inputs, **attributes).cast(operands[0].dtype)

    def make(self, op: Op, *operands: Term) -> Term:
        """Adds the translation of a stagec op."""
        return Term(self.emit, self.emit(op, [operand.value for operand in operands]))

    def supports(self, op_type: str, dtype: DType) -> bool:
        """Whether this opset has the ONNX op, and runtimes take `dtype` for it."""
        return dtype in supported_dtypes(op_type, self.opset)

    def check_dtype(self, dtype: DType) -> None:
        if not self.supports("Identity", dtype):
            raise NoFormError(f"{dtype} needs opset 13")

    def cast_for(self, op_type: str, x: Term) -> Term:
        """`x` in a dtype that the ONNX op takes."""
        dtype = working_dtype(op_type, self.opset, x.dtype)
        if dtype is None:
            raise NoFormError(f"that opset has no {op_type} for {x.dtype}")
        return x.cast(dtype)

    def native_cast(self, x: Term, dtype: DType) -> Term:
        """ONNX's plain `Cast`, which is right only for values that `dtype` has room for."""
        return self.native("Cast", x, dtype=dtype, to=elem_type_of(dtype))

    def add_node(
        self, op_type: str, inputs: Iterable[Term], count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        """Adds an ONNX node of `count` outputs, unless an equal one is there. Gives their names."""
        node = helper.make_node(op_type, map(self.name, inputs), [], domain=domain, **attributes)
        key = node.SerializeToString()
        if key not in self._outputs_by_node:
            hint = f"{self._origin}/{op_type}" if self._origin else op_type
            node.output.extend(self.context.names.fresh(hint) for _ in range(count))
            node.name = node.output[0]
            self._nodes.append(node)
            self._outputs_by_node[key] = list(node.output)
        return self._outputs_by_node[key]

    def add_assertion(self, table: Term, index: Term, reason: str) -> None:
        """Adds a `Gather` that is named `reason`, and that stays although nothing reads it."""
        if (inputs := (self.name(table), self.name(index))) not in self._assertions:
            name = self._assertions[inputs] = self.context.names.fresh(reason)
            self._nodes.append(helper.make_node("Gather", inputs, [name], name))

    # Terms and their ONNX names

    def term(self, name: str | Value, type: ShapedType) -> Term:
        """The term for an ONNX name, or for a value whose sizes `type` writes in another way."""
        value = Value(type)
        self.context.values[value] = name
        return Term(self.emit, value)

    def adopt(self, term: Term, type: ShapedType | None = None) -> Term:
        """A term of any scope for use in this one, with its sizes written as in `type`."""
        if type is None or type == term.value.type:
            return Term(self.emit, term.value)
        return self.term(term.value, type)

    def name(self, term: Term) -> str:
        """The ONNX name of a term. A `Constant` node is added only now, when something reads it."""
        value = term.value
        while not isinstance(value.op, ops.Constant):
            source = self.context.values[value]
            if isinstance(source, str):
                return source
            value = source
        self.check_dtype(value.dtype)
        data = tensor_proto(value.type, raw_data=value.op.data)
        return self.add_node("Constant", [], 1, value=data)[0]

    def define_sizes(self, sizes: Sequence[Size], values: Sequence[Term]) -> None:
        """Gives late sizes their values."""
        if sizes:
            pairs = zip(dims.symbols(*sizes), values, strict=True)
            self.know_sizes(self.late_sizes | {name: self.adopt(value) for name, value in pairs})

    def know_sizes(self, values: dict[str, Term]) -> None:
        """Replaces the values of all the late sizes, and forgets what was computed from them."""
        if values is not self.late_sizes:
            self.late_sizes = values
            self.atoms = {
                a: x for a, x in self.atoms.items() if not dims.is_late(dims.from_atom(a))
            }

    def weight(self, name: WeightName, type: TensorType) -> Term:
        """The weight that the graph which is being added calls `name`."""
        frame = self.frame
        for site in self._sites:
            name = name.seen_from(site)
        if not frame.is_function:
            return self.term(self.context.weight_names[name.text], type)
        if (name, type) not in frame.weights:
            frame.weights[name, type] = self.context.names.fresh(name.text)
        return self.term(frame.weights[name, type], type)

    def model_input(self, position: int) -> Term:
        """An input of the whole model, from which to read a size."""
        frame, parameters = self.frame, self.context.parameters
        name = parameters.paths[position]
        if frame.is_function and position not in frame.model_inputs:
            frame.model_inputs[position] = self.context.names.fresh(name)
        return self.term(frame.model_inputs.get(position, name), parameters.types[position])

    # Translating graphs

    def add_graph(
        self, graph: Graph, operands: Sequence[Term], sites: Sequence[Op] = ()
    ) -> list[Term]:
        """Translates `graph` into this scope, and gives its results. `sites` are inlined calls."""
        outer_origin, outer_sites = self._origin, self._sites
        self._sites = (*sites, *outer_sites)
        values = {
            parameter: self.adopt(operand, parameter.type).value
            for parameter, operand in zip(graph.parameters, operands, strict=True)
        }
        for node in graph.nodes:
            self._origin = origin = self.context.name_of(node) or node.op.name
            copy = node.repeated(node.op, [values[value] for value in node.inputs], node.location)
            try:
                values.update(zip(node.outputs, self._add_user_node(copy, origin), strict=True))
            except NoFormError as error:
                raise UnsupportedError(
                    f"the node {origin!r} ({node.op.name}) of {graph.name!r} has no ONNX form at "
                    f"opset {self.opset}: {error}",
                    node.location,
                ) from None
        self._origin, self._sites = outer_origin, outer_sites
        return [Term(self.emit, values[value]) for value in graph.results]

    def _add_user_node(self, node: Node, origin: str) -> Sequence[Value]:
        """In the main graph, a constant of several elements is stored like a weight."""
        for value in (*node.inputs, *node.outputs):
            self.check_dtype(value.dtype)
        op, stored = node.op, self.context.constant_names
        if isinstance(op, ops.Constant) and int(op.type.size) > 1 and not self.frame.is_function:
            if op not in stored:
                stored[op] = self.context.names.fresh(origin)
            return [self.term(stored[op], op.type).value]
        self._translate(node)
        return node.outputs

    def emit(self, op: Op, inputs: Sequence[Value]) -> Value:
        """What a term calls to apply an op. The op is folded if possible, and else translated."""
        node = Node(op, inputs)
        simpler = fold(node, self.emit)
        if simpler is not None:
            return self.adopt(simpler, node.output.type).value
        self._translate(node)
        return node.output

    def _translate(self, node: Node) -> None:
        if not isinstance(node.op, ops.Constant):
            results = self.context.translate(self, node)
            for output, result in zip(node.outputs, results, strict=True):
                self.context.values[output] = result.value

    def finish(self, results: Sequence[Term], names: Sequence[str]) -> list[NodeProto]:
        """All the nodes, such that they give `results` under these names.

        An output that no node reads is renamed. Any other result goes through an `Identity`.
        """
        sources = [self.name(result) for result in results]
        nodes = self._nodes
        if self.context.drops_unread_nodes:
            nodes = _live_nodes(nodes, [*sources, *self._assertions.values()])
        read = {name for node in nodes for name in _reads(node)}
        producers = {name: node for node in nodes for name in node.output if name not in read}
        renamed: dict[str, str] = {}
        for source, name in zip(sources, names, strict=True):
            if producer := producers.pop(source, None):
                producer.output[list(producer.output).index(source)] = name
                renamed[source] = name
            elif source != name:
                label = self.context.names.fresh("Identity")
                copy = helper.make_node("Identity", [renamed.get(source, source)], [name], label)
                nodes = [*nodes, copy]
        return nodes

    def as_subgraph(self, hint: str, inputs: Sequence[Term], results: Sequence[Term]) -> GraphProto:
        """This scope as a branch or a loop body."""
        fresh = self.context.names.fresh
        names = [fresh(f"{hint}/output") for _ in results]
        return helper.make_graph(
            self.finish(results, names),
            fresh(hint),
            [value_info(self.name(x), x.value.type) for x in inputs],
            [value_info(name, x.value.type) for name, x in zip(names, results, strict=True)],
        )


def _reads(node: NodeProto) -> Iterator[str]:
    """The names that a node reads, itself or in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(_reads(node))
    return kept[::-1]
