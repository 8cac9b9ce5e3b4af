"""Traces the Python functions that express an op in other ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.extension.inference import WrongCount, dims_of
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import Capture, tracing
from stagec.frontend.tracing.trace import as_tensor, emit, emit_all, read
from stagec.ir import dims, ops
from stagec.ir.graph import Graph
from stagec.ir.rules import Rules
from stagec.ir.types import HOST, ShapedType, TensorType
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays import is_array


def as_declared(returned: object, types: Sequence[TensorType]) -> list[Tensor]:
    """The tensors that an expansion has returned, which must have `types`."""
    if not isinstance(returned, list | tuple) or not all(map(is_array, returned)):
        raise InvalidTypeError(f"it must return a list of tensors, not {returned!r:.80}")
    if len(returned) != len(types):
        raise WrongCount(f"it returned {len(returned)} outputs, but declares {len(types)}")
    outputs = []
    for position, (given, declared) in enumerate(zip(returned, types, strict=True)):
        tensor, rules = as_tensor(given), Rules()
        actual = TensorType(tensor.dtype, tensor.type.shape)
        reason = f"output {position} is {actual}, but {declared} is declared"
        if actual.dtype is not declared.dtype:
            raise InvalidTypeError(reason)
        try:
            rules.same_shape(actual.shape, declared.shape, reason)
        except ShapeError:
            raise ShapeError(reason) from None
        for check in rules.checks:
            emit_all(ops.CheckSizes.of(check))
        outputs.append(tensor if actual == declared else emit(ops.Reshape(declared.shape), tensor))
    return outputs


def trace(
    build: Callable[..., object], operands: Sequence[ShapedType], results: Sequence[TensorType]
) -> Graph:
    """The graph of `build(*tensors)`. It stands alone: the arrays that it uses are constants."""
    capture = Capture("expansion", dims_of([*operands, *results]), HOST, allow_subgraphs=False)
    scope, graph = capture.root, capture.root.graph
    tensors = [traced(graph.add_parameter(type), scope) for type in operands]
    with tracing(scope):
        outputs = as_declared(dims.by_value(build)(*tensors), results)
        graph.results = tuple(read(x, scope) for x in outputs)
    if named := declared_weights(graph).keys() - capture.unnamed_weights.keys():
        raise InvalidValueError(f"it declares the weight {min(named)!r}; pass that as an input")
    for node in graph.nodes:
        if isinstance(node.op, ops.Weight):
            node.op = ops.Constant.of(capture.unnamed_weights[node.op.weight_name])
    return graph
