"""Rules for the ops that hold graphs: calls, branches, loops and expansions of extension ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import FunctionProto, OperatorSetIdProto, helper

from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.types import ShapedType, TensorType
from stagec.onnx.exporter.scope import Context, Frame, NoFormError, Rule, Scope
from stagec.onnx.exporter.sizes import size_of

BODY_DOMAIN = "stagec"


def opset_imports(opset: int, *, with_bodies: bool) -> list[OperatorSetIdProto]:
    versions = {"": opset, BODY_DOMAIN: 1} if with_bodies else {"": opset}
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


#: How a late size passes into and out of a function, a branch or a loop.
_SIZE = TensorType(DType.int64, (1,))


def _run(
    scope: Scope,
    graph: Graph,
    operands: Sequence[Term],
    sizes: Sequence[Term] = (),
    sites: Sequence[Op] = (),
) -> list[Term]:
    """Adds a graph with late sizes of its own. Gives its results, and then its size results."""
    outer = scope.late_sizes
    scope.define_sizes(graph.size_parameters, sizes)
    results = [*scope.add_graph(graph, operands, sites), *_sizes(scope, graph.size_results)]
    scope.know_sizes(outer)
    return results


def _sizes(scope: Scope, sizes: Sequence[Size]) -> list[Term]:
    return [size_of(scope, size) for size in sizes]


def _output_types(op: ops.Nested, operands: Sequence[Term]) -> list[ShapedType]:
    """Those of the op's outputs, and then of its new sizes."""
    outputs = Node(op, [operand.value for operand in operands]).outputs
    return [*(value.type for value in outputs), *[_SIZE] * len(op.new_sizes)]


def _outputs(scope: Scope, op: ops.Nested, terms: list[Term]) -> list[Term]:
    """The op's outputs among `terms`. The others are the values of its new sizes."""
    count = len(terms) - len(op.new_sizes)
    scope.define_sizes(op.new_sizes, terms[count:])
    return terms[:count]


def _call(scope: Scope, op: ops.Call, *operands: Term) -> list[Term]:
    """A shared body becomes one local function, which is built at its first call."""
    if not op.body.results and not op.new_sizes:
        return _inline(scope, op, *operands)
    if op.body not in scope.context.functions:
        scope.context.functions[op.body] = _function(scope.context, op.body)
    function, frame = scope.context.functions[op.body]
    weights = [scope.weight(name.seen_from(op), type) for name, type in frame.weights]
    inputs = [*operands, *_sizes(scope, op.sizes), *weights]
    inputs += map(scope.model_input, frame.model_inputs)
    types = _output_types(op, operands)
    names = scope.add_node(function.name, inputs, len(types), BODY_DOMAIN)
    return _outputs(scope, op, list(map(scope.term, names, types)))


def _function(context: Context, body: Graph) -> tuple[FunctionProto, Frame]:
    """Its inputs are the body's, its weights, and any inputs of the model whose shapes it needs."""
    count = len(body.parameters)
    types = [*(value.type for value in body.parameters), *[_SIZE] * len(body.size_parameters)]
    frame = Frame({context.names.fresh("input"): type for type in types}, is_function=True)
    scope = Scope(context, frame)
    inputs = [scope.term(name, type) for name, type in frame.inputs.items()]
    results = _run(scope, body, inputs[:count], inputs[count:])
    outputs = [context.names.fresh("output") for _ in results]
    function = helper.make_function(
        BODY_DOMAIN,
        context.function_names.fresh(re.sub(r"\W+", "_", body.name, flags=re.ASCII) or "body"),
        [*frame.inputs, *frame.weights.values(), *frame.model_inputs.values()],
        outputs,
        scope.finish(results, outputs),
        opset_imports(scope.opset, with_bodies=True),
    )
    return function, frame


def _inline(scope: Scope, op: ops.Call, *operands: Term) -> list[Term]:
    return _outputs(scope, op, _run(scope, op.body, operands, _sizes(scope, op.sizes), [op]))


def _cond(scope: Scope, op: ops.Cond, predicate: Term, *operands: Term) -> list[Term]:
    types, sizes = _output_types(op, [predicate, *operands]), _sizes(scope, op.sizes)
    branches: dict[str, Any] = {}
    for attribute, graph in (("then_branch", op.if_true), ("else_branch", op.if_false)):
        inner = scope.inner()
        outputs = _to_boundary(inner, _run(inner, graph, operands, sizes), types)
        branches[attribute] = inner.as_subgraph(attribute, [], outputs)
    if not types:
        return []
    names = scope.add_node("If", [predicate], len(types), **branches)
    return _outputs(scope, op, _from_boundary(scope, names, types))


def _while(scope: Scope, op: ops.While, *operands: Term) -> list[Term]:
    """The sizes that grow are carried after the tensors."""
    count, growing, sizes = len(op.step.results), len(op.new_sizes), _sizes(scope, op.sizes)

    def run(graph: Graph, inner: Scope, *carried: Term) -> list[Term]:
        given = [*carried[:count], *operands[count:]]
        return _run(inner, graph, given, [*carried[count:], *sizes[growing:]])

    initial = [*operands[:count], *sizes[:growing]]
    if growing:
        initial = list(map(scope.adopt, initial, _output_types(op, operands)))
    final = loop(scope, lambda *given: run(op.test, *given)[0], partial(run, op.step), initial)
    return _outputs(scope, op, final)


def loop(
    scope: Scope,
    test: Callable[..., Term],
    step: Callable[..., Sequence[Term]],
    initial: Sequence[Term],
) -> list[Term]:
    """Replaces terms by `step(scope, *terms)` for as long as `test(scope, *terms)` holds.

    ONNX's `Loop` takes its first condition as an input, and each later one from its body.
    """
    types, fresh = [term.value.type for term in initial], scope.context.names.fresh
    entering = _to_boundary(scope, initial, types)

    inner = scope.inner()
    iteration = inner.term(fresh("iteration"), TensorType(DType.int64, ()))
    condition = inner.term(fresh("condition"), TensorType(DType.bool, ()))
    inputs = [inner.term(fresh("carried"), term.value.type) for term in entering]
    carried = [x.cast(type.dtype) for x, type in zip(inputs, types, strict=True)]
    stepped = [inner.adopt(x) for x in step(inner, *carried)]
    outputs = [test(inner, *stepped), *_to_boundary(inner, stepped, types)]
    body = inner.as_subgraph("body", [iteration, condition, *inputs], outputs)
    if not initial:
        return []

    no_trip_count = scope.term("", iteration.value.type)
    operands = [no_trip_count, test(scope, *initial), *entering]
    return _from_boundary(scope, scope.add_node("Loop", operands, len(types), body=body), types)


def _boundary_dtype(scope: Scope, dtype: DType) -> DType:
    """`If` and `Loop` take bfloat16 only from opset 16."""
    return DType.float32 if dtype is DType.bfloat16 and scope.opset < 16 else dtype


def _to_boundary(scope: Scope, terms: Sequence[Term], types: Sequence[ShapedType]) -> list[Term]:
    """Terms of these types, in the dtypes in which they enter or leave a branch or a loop."""
    return [
        scope.adopt(x, type).cast(_boundary_dtype(scope, x.dtype))
        for x, type in zip(terms, types, strict=True)
    ]


def _from_boundary(scope: Scope, names: Sequence[str], types: Sequence[ShapedType]) -> list[Term]:
    """The inverse of `_to_boundary`, for the ONNX values of these names."""
    terms = []
    for name, type in zip(names, types, strict=True):
        passed = TensorType(_boundary_dtype(scope, type.dtype), type.shape)
        terms.append(scope.term(name, passed).cast(type.dtype))
    return terms


def _expanded(scope: Scope, op: ops.Foreign, *operands: Term) -> list[Term]:
    """ONNX can hold an extension op only as its expansion."""
    if not isinstance(op, ops.Extension) or not op.definition.gives("expand"):
        raise NoFormError(f"the extension op {op.family!r} has no expansion into ordinary ops")
    return _run(scope, op.definition.expansion([x.value.type for x in operands]), operands)


RULES: dict[type[Op], Rule] = {
    ops.Call: _call,
    ops.Kernel: _inline,
    ops.Prepare: _inline,
    ops.Cond: _cond,
    ops.While: _while,
    ops.Extension: _expanded,
    ops.ExtensionMap: _expanded,
}
