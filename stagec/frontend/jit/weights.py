"""The weights of a jitted function, which each of its signatures binds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from stagec.errors import InvalidTypeError, UnsupportedError
from stagec.frontend.tensor import Tensor, concrete, traced
from stagec.frontend.tracing.capture import Scope
from stagec.frontend.tracing.emit import as_tensor, read
from stagec.ir.graph import Module, Value
from stagec.ir.ops import Weight
from stagec.ir.types import BufferType
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature
from stagec.runtime.weights.checks import check_weights
from stagec.runtime.weights.fixed import fixed


def fixed_weights(weights: Mapping[str, object]) -> Mapping[str, object]:
    """One set of weights for all signatures. Those of a dict are copied at once."""
    steady = fixed(weights)
    for name in weights if isinstance(weights, dict) else ():
        with suppress(InvalidTypeError):  # It is an error only if the function declares it.
            steady[name]
    return steady


def _as_input(value: Any) -> Tensor:
    return as_tensor(value) if is_array(value) else concrete(value.copy())


def inline_with_weights(
    module: Module,
    signature: Signature,
    weights: Mapping[str, object],
    inputs: Sequence[Any],
    scope: Scope,
) -> Any:
    """Adds a program without calls to the graph of `scope`, with snapshots for its weights."""
    entry = module.entry
    declared = {n: t for n, t in declared_weights(entry).items() if n not in module.snapshots}
    data = {**check_weights(declared, weights, module.omitted_weights), **module.snapshots}
    if any(declared_weights(graph) for node in entry.nodes for graph in node.op.graphs):
        raise UnsupportedError(
            "a function that is jitted with weights= and called in a capture must declare them "
            "outside its branches and loops"
        )
    values: dict[Value, Value] = {}
    for parameter, tensor in zip(entry.parameters, map(_as_input, inputs), strict=True):
        is_buffer = isinstance(parameter.type, BufferType)
        values[parameter] = tensor._value_in(scope) if is_buffer else read(tensor, scope)
    interned = {graph: scope.capture.intern(graph) for graph in list(entry.reachable())[:-1]}
    for node in entry.nodes:
        if isinstance(node.op, Weight):
            values[node.output] = as_tensor(data[node.op.weight_name])._value_in(scope)
        else:
            operands = [values[value] for value in node.inputs]
            copy = scope.graph.add(node.op.with_graphs(interned), operands, node.location)
            values.update(zip(node.outputs, copy.outputs, strict=True))
    results = (traced(values[value], scope) for value in entry.results)
    return trees.unflatten(signature.result, results)
