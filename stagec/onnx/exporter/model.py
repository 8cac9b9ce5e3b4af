"""Builds the ONNX model of a graph, without reading its weights yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import onnx
from onnx import helper

from stagec.compiler.passes.checks import place_size_checks
from stagec.compiler.passes.rewrite import simplify
from stagec.errors import InvalidArgumentError, UnsupportedError, WeightError
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph, Node
from stagec.ir.limits import MAX_ONNX_CONTROL_DEPTH
from stagec.ir.ops import Call
from stagec.ir.rules import Check
from stagec.ir.types import TensorType
from stagec.ir.weights import declared_weights
from stagec.onnx.exporter import assertions
from stagec.onnx.exporter.rules import translate
from stagec.onnx.exporter.rules.control import opset_imports
from stagec.onnx.exporter.scope import Context, Frame, Names, NoFormError, Scope
from stagec.onnx.exporter.signed_zeros import keep_signed_zeros
from stagec.onnx.exporter.writing import ExportedModel, Initializer
from stagec.onnx.protos import EQUAL_DIMS_KEY, value_info
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.weights.checks import check_weights

OLDEST_OPSET = 11
#: The first opset with `Attention` and `RMSNormalization`.
DEFAULT_OPSET = 23
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()
#: The first IR version with local functions.
_OLDEST_IR_VERSION = 8


def build_model(
    graph: Graph,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name_of: Callable[[Node], str | None],
    weights: Mapping[str, object] | None,
    snapshots: Mapping[str, Array],
    opset: int,
    optimize: bool,
    producer_name: str,
) -> ExportedModel:
    """The model of an entry graph, whose parameters, results and nodes have the given names.

    `weights` holds the data of the named weights, or is None if they are not bound. `snapshots`
    holds that of the captured arrays.
    """
    graph, checks = place_size_checks(graph)
    graph = keep_signed_zeros(simplify(graph) if optimize else graph)
    _check_interface(graph, inputs, outputs)
    _check_nesting(graph)

    declared = declared_weights(graph)
    names = Names([*inputs, *outputs])
    # The weights that can keep their own names choose first.
    in_order = sorted(declared, key=lambda x: x in snapshots or x in inputs or x in outputs)
    weight_names = {x: names.fresh("constant" if x in snapshots else x) for x in in_order}
    parameters = Parameters([value.type for value in graph.parameters], inputs)
    context = Context(opset, optimize, parameters, names, weight_names, name_of, translate)
    main = _main_graph(context, graph, checks, outputs)

    imports = opset_imports(opset, with_bodies=bool(context.functions))
    ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = helper.make_model(
        main,
        opset_imports=imports,
        functions=[function for function, _ in context.functions.values()],
        ir_version=max(_OLDEST_IR_VERSION, ir_version),
        producer_name=producer_name,
    )
    helper.set_model_props(model, {EQUAL_DIMS_KEY: "true"})

    read = _weight_reader(declared, weights, snapshots)
    initializers = [
        Initializer(weight_names[name], type, partial(read, name))
        for name, type in declared.items()
    ]
    for constant, name in context.constant_names.items():
        initializers.append(Initializer(name, constant.type, constant.evaluate))
    return ExportedModel(model, initializers)


def _main_graph(
    context: Context, graph: Graph, checks: Iterable[Check], outputs: Sequence[str]
) -> onnx.GraphProto:
    inputs = dict(zip(context.parameters.paths, context.parameters.types, strict=True))
    scope = Scope(context, Frame(inputs, is_function=False))
    assertions.check_inputs(scope)
    for check in checks:
        assertions.check_sizes(scope, check)
    results = scope.add_graph(graph, [scope.term(name, type) for name, type in inputs.items()])
    for name, type in inputs.items():
        try:
            scope.check_dtype(type.dtype)
        except NoFormError as error:
            raise UnsupportedError(f"the input {name!r} has no ONNX form: {error}") from None
    return helper.make_graph(
        scope.finish(results, outputs),
        graph.name or "graph",
        [value_info(name, type) for name, type in inputs.items()],
        [value_info(name, x.type) for name, x in zip(outputs, graph.results, strict=True)],
    )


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


def _weight_reader(
    declared: Mapping[str, TensorType],
    weights: Mapping[str, object] | None,
    snapshots: Mapping[str, Array],
) -> Callable[[str], Array]:
    named = {name: type for name, type in declared.items() if name not in snapshots}
    if named and weights is None:
        raise WeightError(
            f"an ONNX model holds its weights, but {len(named)} are not bound, such as "
            f"{next(iter(named))!r}; call bind_weights() first"
        )
    bound = check_weights(named, {} if weights is None else weights)
    return lambda name: bound[name] if name in named else snapshots[name]
