"""`Scope`: the ONNX nodes of one graph, function, branch or loop body, as they are added.

Rules compute with `Term`s. A stagec op that a rule applies is translated in turn, so each rule
may rely on stagec's meaning of every other op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, helper

from stagec.compiler.passes.folding import fold
from stagec.errors import UnsupportedError
from stagec.ir import ops
from stagec.ir.dims import Atom, Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op
from stagec.ir.ops import Constant
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Rules
from stagec.ir.types import ShapedType, TensorType
from stagec.ir.weights import WeightName
from stagec.onnx.exporter import dtypes, protos
from stagec.onnx.importer.files import code_of
from stagec.runtime.calling.parameters import Parameters


class Names:
    """Hands out each name once. Unlike `free_name`, it stays fast when one hint is common."""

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


class Frame:
    """What a graph or a function shares with its branches and loop bodies."""

    def __init__(self, inputs: Sequence[str], types: Sequence[ShapedType], model: Parameters):
        self.inputs, self.types = inputs, types
        #: The inputs of the whole model, whose shapes give every dim its value.
        self.model = model
        #: The ops whose graphs are being added to this frame, innermost first.
        self.sites: tuple[Op, ...] = ()

    def weight(self, name: WeightName, type: TensorType) -> str:
        """The ONNX name of a weight, as the graph that is being added sees it."""
        for site in self.sites:
            name = name.seen_from(site)
        return self._own_weight(name, type)

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        raise NotImplementedError

    def model_input(self, position: int) -> str:
        """The ONNX name of an input of the model."""
        raise NotImplementedError

    def initializer(self, constant: Constant, hint: str) -> str | None:
        """The ONNX name of a constant, if it is to be stored like a weight."""
        return None


class MainFrame(Frame):
    """Weights and constants of several elements are initializers."""

    def __init__(self, model: Parameters, names: Names, weight_names: Mapping[str, str]) -> None:
        super().__init__(model.paths, model.types, model)
        self._names, self._weight_names = names, weight_names
        self.constants: dict[Constant, str] = {}

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        return self._weight_names[name.text]

    def model_input(self, position: int) -> str:
        return self.inputs[position]

    def initializer(self, constant: Constant, hint: str) -> str | None:
        if int(constant.type.size) > 1 and constant not in self.constants:
            self.constants[constant] = self._names.fresh(hint)
        return self.constants.get(constant)


class FunctionFrame(Frame):
    """A function sees nothing outside itself, so each site passes it what it turns out to need."""

    def __init__(self, parameters: Sequence[Value], model: Parameters, names: Names) -> None:
        inputs = [names.fresh("input") for _ in parameters]
        super().__init__(inputs, [value.type for value in parameters], model)
        self._names = names
        self.weights: dict[tuple[WeightName, TensorType], str] = {}
        self.model_inputs: dict[int, str] = {}

    def _own_weight(self, name: WeightName, type: TensorType) -> str:
        if (name, type) not in self.weights:
            self.weights[name, type] = self._names.fresh(name.text)
        return self.weights[name, type]

    def model_input(self, position: int) -> str:
        if position not in self.model_inputs:
            self.model_inputs[position] = self._names.fresh(self.model.paths[position])
        return self.model_inputs[position]


if TYPE_CHECKING:
    pass

#: `rule(scope, op, *operands)` gives the op's output, or a list of its outputs.
Rule: TypeAlias = Callable[..., Term | list[Term]]


class NoFormError(Exception):
    """A rule cannot express its op. The driver adds which node of the user's graph that is."""


@dataclass
class Context:
    """What all the scopes of one model share."""

    opset: int
    prunes: bool
    names: Names
    translate: Callable[[Scope, Node], list[Term]]
    name_of: Callable[[Node], str | None]
    #: The ONNX name of a value, or another value that stands for it.
    meanings: dict[Value, str | Value] = field(default_factory=dict)
    functions: dict[Graph, tuple[FunctionProto, FunctionFrame]] = field(default_factory=dict)
    function_names: Names = field(default_factory=Names)
    #: The name of the node of the user's graph that is being translated.
    origin: str | None = None


class Scope:
    """A list of ONNX nodes that grows, with no two equal ones."""

    def __init__(self, context: Context, frame: Frame) -> None:
        self.context, self.frame, self.opset = context, frame, context.opset
        self._nodes: list[NodeProto] = []
        self._existing: dict[Hashable, list[str]] = {}
        self._assertions: dict[tuple[str, str], str] = {}
        #: The sizes that have been computed here.
        self.atoms: dict[Atom, Term] = {}

    def inner(self) -> Scope:
        """The scope of a branch or a loop body, which may read this one's terms."""
        return Scope(self.context, self.frame)

    def term(self, name: str, type: ShapedType) -> Term:
        """The ONNX value of this name."""
        value = Value(type)
        self.context.meanings[value] = name
        return Term(self.emit, value)

    def adopt(self, term: Term, type: ShapedType | None = None) -> Term:
        """`term` for use in this scope, with its sizes spelled as in `type`."""
        if type is None or type == term.value.type:
            return Term(self.emit, term.value)
        value = Value(type)
        self.context.meanings[value] = term.value
        return Term(self.emit, value)

    def make(self, op: Op, *operands: Term) -> Term:
        """A stagec op, translated."""
        return Term(self.emit, self.emit(op, [operand.value for operand in operands]))

    def emit(self, op: Op, inputs: Sequence[Value]) -> Value:
        node = Node(op, inputs)
        simpler = fold(node, self.emit)
        if simpler is not None:
            return self.adopt(simpler, node.output.type).value
        self.translate(node)
        return node.output

    def translate(self, node: Node) -> None:
        """Gives the outputs of `node` a meaning. A constant is written where it is first read."""
        if not isinstance(node.op, ops.Constant):
            results = self.context.translate(self, node)
            for output, result in zip(node.outputs, results, strict=True):
                self.context.meanings[output] = result.value

    def name(self, term: Term) -> str:
        value = term.value
        while not isinstance(value.op, ops.Constant):
            meaning = self.context.meanings[value]
            if isinstance(meaning, str):
                return meaning
            value = meaning
        self.check_dtype(value.dtype)
        data = protos.tensor(value.type, raw_data=value.op.data)
        return self.add("Constant", [], 1, value=data)[0]

    def check_dtype(self, dtype: DType) -> None:
        if dtype not in dtypes.dtypes_of("Identity", self.opset):
            raise NoFormError(f"{dtype} needs opset 13")

    def has(self, op_type: str, dtype: DType) -> bool:
        """Whether the ONNX op takes `dtype` as it is."""
        return dtype in dtypes.dtypes_of(op_type, self.opset)

    def add(
        self, op_type: str, inputs: Iterable[Term], count: int, domain: str = "", **attributes: Any
    ) -> list[str]:
        """Adds an ONNX node, unless an equal one is there. Gives the names of its outputs."""
        node = helper.make_node(op_type, map(self.name, inputs), [], domain=domain, **attributes)
        key = node.SerializeToString()
        if key not in self._existing:
            origin = self.context.origin
            hint = f"{origin}/{op_type}" if origin else op_type
            node.output.extend(self.context.names.fresh(hint) for _ in range(count))
            node.name = node.output[0]
            self._nodes.append(node)
            self._existing[key] = list(node.output)
        return self._existing[key]

    def add_assertion(self, table: Term, index: Term, reason: str) -> None:
        """Adds a `Gather` that stays although nothing reads it."""
        if (inputs := (self.name(table), self.name(index))) not in self._assertions:
            name = self._assertions[inputs] = self.context.names.fresh(reason)
            self._nodes.append(helper.make_node("Gather", inputs, [name], name))

    def native(
        self,
        op_type: str,
        *inputs: Term,
        dtype: DType | None = None,
        shape: Shape | None = None,
        **attributes: Any,
    ) -> Term:
        """An ONNX op. By default its output has the first input's dtype, and inputs broadcast."""
        shape = Rules().broadcast(*(x.shape for x in inputs)) if shape is None else shape
        (name,) = self.add(op_type, inputs, 1, **attributes)
        return self.term(name, TensorType(dtype or inputs[0].dtype, shape))

    def plain_cast(self, x: Term, dtype: DType) -> Term:
        """ONNX's `Cast`, for values that `dtype` has room for."""
        return self.native("Cast", x, dtype=dtype, to=code_of(dtype))

    def carried(self, op_type: str, x: Term) -> Term:
        """`x` in a dtype that the ONNX op takes."""
        dtype = dtypes.carrier(op_type, self.opset, x.dtype)
        if dtype is None:
            raise NoFormError(f"that opset has no {op_type} for {x.dtype}")
        return x.cast(dtype)

    def compute(self, op_type: str, *operands: Term, **attributes: Any) -> Term:
        """An ONNX op whose operands and output have one dtype, which it need not take."""
        carried = [self.carried(op_type, operand) for operand in operands]
        return self.native(op_type, *carried, **attributes).cast(operands[0].dtype)

    def finish(self, results: Sequence[Term], names: Sequence[str]) -> list[NodeProto]:
        """All the nodes, such that they make `results` under these names."""
        self.context.origin = None
        sources = [self.name(result) for result in results]
        needed = [*sources, *self._assertions.values()]
        nodes = protos.live(self._nodes, needed) if self.context.prunes else self._nodes
        read = {name for node in nodes for name in protos.reads(node)}
        makers = {name: node for node in nodes for name in node.output if name not in read}
        renamed: dict[str, str] = {}
        for source, name in zip(sources, names, strict=True):
            if maker := makers.pop(source, None):
                maker.output[list(maker.output).index(source)] = renamed[source] = name
            elif source != name:
                label = self.context.names.fresh("Identity")
                copy = helper.make_node("Identity", [renamed.get(source, source)], [name], label)
                nodes = [*nodes, copy]
        return nodes

    def as_graph(self, hint: str, inputs: Sequence[Term], results: Sequence[Term]) -> GraphProto:
        """This scope as a branch or a loop body."""
        origin, fresh = self.context.origin, self.context.names.fresh
        names = [fresh(f"{hint}/output") for _ in results]
        graph = helper.make_graph(
            self.finish(results, names),
            fresh(hint),
            [protos.value_info(self.name(x), x.value.type) for x in inputs],
            [protos.value_info(n, x.value.type) for n, x in zip(names, results, strict=True)],
        )
        self.context.origin = origin
        return graph

    def run(self, graph: Graph, operands: Sequence[Term], sites: Sequence[Op] = ()) -> list[Term]:
        """Adds the nodes of `graph`, which `sites` have led to, innermost first."""
        context, outer = self.context, (self.context.origin, self.frame.sites)
        pairs = zip(graph.parameters, operands, strict=True)
        values = {own: self.adopt(given, own.type).value for own, given in pairs}
        self.frame.sites = (*sites, *self.frame.sites)
        for node in graph.nodes:
            context.origin = origin = context.name_of(node) or node.op.name
            copy = node.repeated(node.op, [values[value] for value in node.inputs], node.location)
            try:
                values.update(zip(node.outputs, self._outputs_of(copy, origin), strict=True))
            except NoFormError as error:
                raise UnsupportedError(
                    f"the node {origin!r} ({node.op.name}) of {graph.name!r} has no ONNX form at "
                    f"opset {self.opset}: {error}",
                    node.location,
                ) from None
        context.origin, self.frame.sites = outer
        return [Term(self.emit, values[value]) for value in graph.results]

    def _outputs_of(self, node: Node, origin: str) -> Sequence[Value]:
        for value in (*node.inputs, *node.outputs):
            self.check_dtype(value.dtype)
        if isinstance(node.op, ops.Constant) and (name := self.frame.initializer(node.op, origin)):
            return [self.term(name, node.op.type).value]
        self.translate(node)
        return node.outputs
