"""From a program to an ONNX model whose initializers are still unread."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import onnx
from onnx import helper

from stagec.compiler.passes.checks import place_size_checks
from stagec.compiler.passes.rewrite import simplify
from stagec.errors import UnsupportedError, WeightError
from stagec.graph.core.program import Program
from stagec.graph.errors import InvalidArgumentError
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph
from stagec.ir.limits import MAX_ONNX_CONTROL_DEPTH
from stagec.ir.ops import Call
from stagec.ir.types import TensorType
from stagec.ir.weights import declared_weights
from stagec.onnx.exporter import assertions, protos
from stagec.onnx.exporter.rules import translate
from stagec.onnx.exporter.rules.control import opset_imports
from stagec.onnx.exporter.scope import Context, MainFrame, Names, NoFormError, Scope
from stagec.onnx.exporter.signed_zeros import keep_signed_zeros
from stagec.onnx.importer.inputs import NAMES_BIND
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.weights.checks import check_weights

#: The first IR version with local functions.
_OLDEST_IR_VERSION = 8


class Initializer(NamedTuple):
    name: str
    type: TensorType
    read: Callable[[], Array]


class Draft(NamedTuple):
    """A model without its initializers, and those."""

    model: onnx.ModelProto
    initializers: list[Initializer]


def draft_of(program: Program, opset: int, optimize: bool, producer_name: str) -> Draft:
    program.stores()  # The nodes of a body have names once it is opened.
    emission = program.emission()
    checked, checks = place_size_checks(emission.graph)
    entry = keep_signed_zeros(simplify(checked) if optimize else checked)
    inputs = [node.name for node in program.entry.inputs]
    outputs = [output.name for output in program.entry.outputs]
    _check_interface(entry, inputs, outputs)
    _check_nesting(entry)

    names, declared = Names([*inputs, *outputs]), declared_weights(entry)
    weight_names = _name_weights(list(declared), program.snapshots, names, {*inputs, *outputs})
    frame = MainFrame(Parameters([x.type for x in entry.parameters], inputs), names, weight_names)
    context = Context(opset, optimize, names, translate, emission.name_of)
    scope = Scope(context, frame)
    assertions.check_inputs(scope)
    for check in checks:
        assertions.check_sizes(scope, check)
    results = scope.run(entry, list(map(scope.term, inputs, frame.types)))
    for name, value in zip(inputs, entry.parameters, strict=True):
        try:
            scope.check_dtype(value.dtype)
        except NoFormError as error:
            raise UnsupportedError(f"the input {name!r} has no ONNX form: {error}") from None
    graph = helper.make_graph(
        scope.finish(results, outputs),
        entry.name or "graph",
        list(map(protos.value_info, inputs, frame.types)),
        list(map(protos.value_info, outputs, [value.type for value in entry.results])),
    )
    imports = opset_imports(opset, with_bodies=bool(context.functions))
    model = helper.make_model(
        graph,
        opset_imports=imports,
        functions=[function for function, _ in context.functions.values()],
        ir_version=max(_OLDEST_IR_VERSION, helper.find_min_ir_version_for(imports, True)),
        producer_name=producer_name,
    )
    model.metadata_props.add(key=NAMES_BIND, value="true")
    read = _reader(program, declared)
    initializers = [Initializer(weight_names[n], t, partial(read, n)) for n, t in declared.items()]
    initializers += [Initializer(name, c.type, c.evaluate) for c, name in frame.constants.items()]
    return Draft(model, initializers)


def _check_interface(entry: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    parameters = dict(zip(inputs, entry.parameters, strict=True))
    for name, result in zip(outputs, entry.results, strict=True):
        if parameters.get(name, result) is not result:
            raise InvalidArgumentError(
                f"an input and an output are both named {name!r}, but in ONNX a name stands for "
                "one value; rename one with rename_input() or rename_output()"
            )


def _check_nesting(entry: Graph) -> None:
    """A body becomes a function beside the graph, but a branch or a loop lies inside its node."""
    depths: dict[Graph, int] = {}
    for graph in entry.reachable():
        inner = (g for node in graph.nodes if not isinstance(node.op, Call) for g in node.op.graphs)
        depths[graph] = max([1 + depths[callee] for callee in inner], default=0)
    if max(depths.values()) > MAX_ONNX_CONTROL_DEPTH:
        raise UnsupportedError(
            f"branches and loops nest more than {MAX_ONNX_CONTROL_DEPTH} deep, which no reader of "
            "ONNX files accepts"
        )


def _name_weights(
    weights: Sequence[str], snapshots: Mapping[str, Array], names: Names, interface: set[str]
) -> dict[str, str]:
    """A weight keeps its name unless an input or an output has it, so those are given first."""
    in_turn = sorted(weights, key=lambda name: name in snapshots or name in interface)
    return {name: names.fresh("constant" if name in snapshots else name) for name in in_turn}


def _reader(program: Program, declared: Mapping[str, TensorType]) -> Callable[[str], Array]:
    named = {name: type for name, type in declared.items() if name not in program.snapshots}
    if named and program.weights is None:
        raise WeightError(
            f"an ONNX model holds its weights, but {len(named)} are not bound, such as "
            f"{next(iter(named))!r}; call bind_weights() first"
        )
    bound = check_weights(named, {} if program.weights is None else program.weights)
    return lambda name: bound[name] if name in named else program.snapshots[name]
