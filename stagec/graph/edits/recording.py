"""Traces a Python function over values of a graph, and adds what it records."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from stagec.errors import CaptureError, InvalidTypeError, is_users_frame
from stagec.frontend.tensor import Tensor, not_writable, traced
from stagec.frontend.tracing.callables import check_accepts
from stagec.frontend.tracing.capture import Capture, Scope, tracing
from stagec.graph.core.data import as_handle, weight_types
from stagec.graph.core.loading import splice
from stagec.graph.core.records import ValueRecord
from stagec.graph.core.store import Store
from stagec.graph.edits.checks import check_not_buffer
from stagec.graph.errors import InvalidArgumentError, as_refusal
from stagec.ir import dims
from stagec.ir import graph as ir
from stagec.ir.ops import Constant, Weight
from stagec.ir.weights import declared_weights


class RecordingError(InvalidArgumentError, CaptureError):
    """The function of `insert` or `replace` did something that a graph cannot hold."""


def record_function(
    store: Store, fn: Callable[..., Any], inputs: Sequence[ValueRecord], *, literals: bool = True
) -> list[ValueRecord]:
    """The values that `fn` returns. With `literals`, it gets a constant scalar with its data."""
    if not callable(fn):
        raise InvalidTypeError(f"fn must be a function, not {fn!r:.80}")
    for value in inputs:
        check_not_buffer(value, "which new nodes cannot read")
    check_accepts(fn, inputs, {})
    program = store.program
    capture = Capture(store.name, program.sizes(), program.device, allow_subgraphs=True)
    scope, graph = capture.root, capture.root.graph
    scope.is_conditional = True  # As in a branch, no write may reach a tensor that holds data.
    parameters = [graph.add_parameter(value.type) for value in inputs]
    tensors = [
        as_handle(value.source.evaluate())
        if literals and isinstance(value.source, Constant) and not value.type.shape
        else traced(parameter, scope)
        for value, parameter in zip(inputs, parameters, strict=True)
    ]
    graph.results = _trace(fn, tensors, scope)

    snapshots = {
        node: store.add_constant(program.source_of(capture.unnamed_weights[node.op.weight_name]))
        for node in graph.nodes
        if isinstance(node.op, Weight) and node.op.weight_name in capture.unnamed_weights
    }
    results = splice(store, graph, inputs, kept=snapshots)
    with as_refusal("fn declares a weight in two ways"):
        if declared_weights(graph).keys() - capture.unnamed_weights.keys():
            weight_types(program)
    return results


def _trace(fn: Callable[..., Any], tensors: Sequence[Tensor], scope: Scope) -> tuple[ir.Value, ...]:
    unchanged = dict(zip(map(id, tensors), scope.graph.parameters, strict=True))
    try:
        with tracing(scope):
            returned = _as_tensors(dims.by_value(fn)(*tensors))
            for tensor in tensors:
                if write := scope.writes.get(tensor):
                    del unchanged[id(tensor)]
                    if write.by_subscript:
                        raise not_writable(tensor, write.location)
            return tuple([unchanged.get(id(x)) or _computed(x, scope) for x in returned])
    except CaptureError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if is_users_frame(frame):
            raise
        raise RecordingError(
            f"fn may only compute new tensors from its inputs: {error.message}", error.location
        ) from None


def _as_tensors(returned: object) -> Sequence[Tensor]:
    if isinstance(returned, Tensor):
        return [returned]
    if isinstance(returned, list | tuple) and all(isinstance(x, Tensor) for x in returned):
        return returned
    raise InvalidTypeError(f"fn must return a Tensor or a sequence of them, not {returned!r:.80}")


def _computed(tensor: Tensor, scope: Scope) -> ir.Value:
    if tensor._traced_value is None:
        raise InvalidArgumentError(
            f"fn returns a {tensor.type} that holds data instead of computing it; "
            "make that a value with add_constant()"
        )
    return tensor._value_in(scope)
