"""Shared bodies as local functions, branches as `If` and loops as `Loop`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from onnx import FunctionProto, OperatorSetIdProto, helper

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType
from stagec.onnx.exporter.scope import Context, Frame, NoFormError, Rule, Scope

BODY_DOMAIN = "stagec"


def opset_imports(opset: int, *, with_bodies: bool) -> list[OperatorSetIdProto]:
    versions = {"": opset, BODY_DOMAIN: 1} if with_bodies else {"": opset}
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def _call(scope: Scope, op: ops.Call, *operands: Term) -> list[Term]:
    if not op.body.results:
        return _inline(scope, op, *operands)
    if op.body not in scope.context.functions:
        scope.context.functions[op.body] = _function(scope.context, op.body)
    function, frame = scope.context.functions[op.body]
    weights = [scope.weight(name.seen_from(op), type) for name, type in frame.weights]
    inputs = [*operands, *weights, *map(scope.model_input, frame.model_inputs)]
    names = scope.add_node(function.name, inputs, len(op.body.results), BODY_DOMAIN)
    return [scope.term(name, x.type) for name, x in zip(names, op.body.results, strict=True)]


def _function(context: Context, body: Graph) -> tuple[FunctionProto, Frame]:
    """Its inputs are the body's, its weights, and any inputs of the model whose shapes it needs."""
    origin = context.origin
    inputs = {context.names.fresh("input"): value.type for value in body.parameters}
    frame = Frame(inputs, is_function=True)
    scope = Scope(context, frame)
    results = scope.add_graph(body, [scope.term(name, type) for name, type in inputs.items()])
    outputs = [context.names.fresh("output") for _ in results]
    function = helper.make_function(
        BODY_DOMAIN,
        context.function_names.fresh(re.sub(r"\W+", "_", body.name, flags=re.ASCII) or "body"),
        [*frame.inputs, *frame.weights.values(), *frame.model_inputs.values()],
        outputs,
        scope.finish(results, outputs),
        opset_imports(scope.opset, with_bodies=True),
    )
    context.origin = origin
    return function, frame


def _inline(scope: Scope, op: ops.Call, *operands: Term) -> list[Term]:
    return scope.add_graph(op.body, operands, [op])


def _cond(scope: Scope, op: ops.Cond, predicate: Term, *operands: Term) -> list[Term]:
    results, branches = op.if_true.results, {}
    for role, graph in (("then_branch", op.if_true), ("else_branch", op.if_false)):
        inner = scope.inner()
        pairs = zip(inner.add_graph(graph, operands), results, strict=True)
        outputs = [_passed(inner, x, like) for x, like in pairs]
        branches[role] = inner.as_subgraph(role, [], outputs)
    if not results:
        return []
    return _received(scope, scope.add_node("If", [predicate], len(results), **branches), results)


def _passing_dtype(scope: Scope, dtype: DType) -> DType:
    """`If` and `Loop` take bfloat16 only from opset 16."""
    return DType.float32 if dtype is DType.bfloat16 and scope.opset < 16 else dtype


def _passed(scope: Scope, x: Term, model: Value) -> Term:
    """`x`, which has the type of `model`, as it enters or leaves a branch or a loop."""
    return scope.adopt(x, model.type).cast(_passing_dtype(scope, x.dtype))


def _received(scope: Scope, names: Sequence[str], models: Sequence[Value]) -> list[Term]:
    """The inverse of `_passed`, for the ONNX values of these names."""
    return [
        scope.term(name, TensorType(_passing_dtype(scope, x.dtype), x.shape)).cast(x.dtype)
        for name, x in zip(names, models, strict=True)
    ]


def _while(scope: Scope, op: ops.While, *operands: Term) -> list[Term]:
    count = len(op.step.results)
    fixed = operands[count:]
    return loop(
        scope,
        lambda inner, *carried: inner.add_graph(op.test, [*carried, *fixed])[0],
        lambda inner, *carried: inner.add_graph(op.step, [*carried, *fixed]),
        operands[:count],
    )


def loop(
    scope: Scope,
    test: Callable[..., Term],
    step: Callable[..., Sequence[Term]],
    initial: Sequence[Term],
) -> list[Term]:
    """Replaces terms by `step(scope, *terms)` for as long as `test(scope, *terms)` holds."""
    inner, fresh = scope.inner(), scope.context.names.fresh
    turn = inner.term(fresh("turn"), TensorType(DType.int64, ()))
    goes_on = inner.term(fresh("goes_on"), TensorType(DType.bool, ()))
    models = [term.value for term in initial]
    entering = [_passed(scope, term, term.value) for term in initial]
    inputs = [inner.term(fresh("carried"), term.value.type) for term in entering]
    carried = [x.cast(model.dtype) for x, model in zip(inputs, models, strict=True)]
    stepped = [inner.adopt(x) for x in step(inner, *carried)]
    outputs = [_passed(inner, x, model) for x, model in zip(stepped, models, strict=True)]
    body = inner.as_subgraph("body", [turn, goes_on, *inputs], [test(inner, *stepped), *outputs])
    if not initial:
        return []
    no_limit = scope.term("", turn.value.type)
    names = scope.add_node(
        "Loop", [no_limit, test(scope, *initial), *entering], len(initial), body=body
    )
    return _received(scope, names, models)


def _expanded(scope: Scope, op: ops.Foreign, *operands: Term) -> list[Term]:
    if not isinstance(op, ops.Extension) or not op.definition.gives("expand"):
        raise NoFormError(f"the extension op {op.family!r} has no expansion into ordinary ops")
    return scope.add_graph(op.definition.expansion([x.value.type for x in operands]), operands)


RULES: dict[type[Op], Rule] = {
    ops.Call: _call,
    ops.Kernel: _inline,
    ops.Prepare: _inline,
    ops.Cond: _cond,
    ops.While: _while,
    ops.Extension: _expanded,
    ops.ExtensionMap: _expanded,
}
