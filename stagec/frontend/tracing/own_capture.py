"""Runs a function that needs a capture on concrete tensors: traced first, then applied op by op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagec.errors import CaptureError
from stagec.frontend.lazy.cells import common_device
from stagec.frontend.tensor import Tensor, placeless, traced
from stagec.frontend.tracing.capture import Capture, tracing
from stagec.frontend.tracing.trace import as_tensor, emit_all, read
from stagec.frontend.tracing.writes import change_of, check_unaliased
from stagec.ir.graph import Value
from stagec.ir.ops import Weight
from stagec.ir.types import HOST, TensorType
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees
from stagec.runtime.placement import is_writable, memory_in


def call_in_own_capture(
    fn: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`, traced in a capture of its own, and applied outside any."""
    structure, leaves = trees.flatten((args, kwargs), is_array, wrappers=2)
    tensors = [as_tensor(leaf) for leaf in leaves]
    device = common_device([tensor._as_cell() for tensor in tensors])
    capture = Capture(name, {}, device or HOST, allow_subgraphs=True)
    scope, graph = capture.root, capture.root.graph
    values: dict[Value, Tensor] = {
        graph.add_parameter(TensorType(tensor.dtype, tensor.shape)): tensor for tensor in tensors
    }
    given = [tensor._like(traced(value, scope)) for value, tensor in values.items()]
    args, kwargs = trees.unflatten(structure, iter(given))
    with tracing(scope):
        structure, returned = trees.flatten(fn(*args, **kwargs), is_array)
        graph.results = tuple(read(leaf, scope) for leaf in returned)
    writes = {}
    for position, example in enumerate(given):
        if change := change_of(example, scope):
            if isinstance(change.value, str):
                raise CaptureError(change.value)
            others = [*tensors[:position], *tensors[position + 1 :]]
            check_unaliased(tensors[position], others, [], f"an argument of {name!r}", change)
            if change.by_subscript or _is_mutable(leaves[position]):
                writes[position] = change.value

    for weight in declared_weights(graph):
        if weight not in capture.unnamed_weights:
            raise CaptureError(
                f"weight {weight!r} has no data outside a capture; give the function that uses it "
                "to compilation.compile(fn, weights=...)"
            )
    for node in graph.nodes:
        if isinstance(node.op, Weight):
            values[node.output] = placeless(capture.unnamed_weights[node.op.weight_name])
        else:
            outputs = emit_all(node.op, *(values[value] for value in node.inputs))
            values.update(zip(node.outputs, outputs, strict=True))
    results = [values[value]._present_value()._placed(device) for value in graph.results]
    updates = [values[value]._present_value() for value in writes.values()]
    for position, update in zip(writes, updates, strict=True):
        leaf = leaves[position]
        target = leaf if isinstance(leaf, Tensor) else Tensor.from_dlpack(leaf)
        target[...] = update._placed(target.device)
    return trees.unflatten(structure, iter(results))


def _is_mutable(array: object) -> bool:
    """If not, as for JAX's arrays, `+=` only gives the function's own name another value."""
    return isinstance(array, Tensor) or is_writable(memory_in(array))
