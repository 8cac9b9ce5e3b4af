"""Runs an extension op's type rule and traces its expansion, and checks what they give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, overload

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import Capture, tracing
from stagec.frontend.tracing.emit import as_tensor, emit, emit_all
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.families import blaming
from stagec.ir.graph import Graph
from stagec.ir.rules import Rules
from stagec.ir.types import HOST, ShapedType, TensorType, as_shape, as_size
from stagec.ir.weights import declared_weights
from stagec.runtime.arrays.host import is_array

_inferring: ContextVar[tuple[str, Rules] | None] = ContextVar("stagec.inferring", default=None)


@overload
def require_equal(left: Size, right: Size, reason: str = ...) -> Size: ...


@overload
def require_equal(left: Sequence[Size], right: Sequence[Size], reason: str = ...) -> Shape: ...


@dims.by_form
def require_equal(left: Any, right: Any, reason: str = "sizes differ") -> Size | Shape:
    """In `infer_output_meta`: demands equal sizes or shapes, and gives the one that says more.

    What staging cannot decide, each call checks. If they differ, a `ShapeError` gives `reason`.
    """
    if (inferring := _inferring.get()) is None:
        raise CaptureError("require_equal can be called only from infer_output_meta")
    family, rules = inferring
    if isinstance(left, tuple | list):
        return rules.same_shape(as_shape(left), as_shape(right), f"{reason} in {family!r}")
    return rules.equal(as_size(left), as_size(right), f"{reason} in {family!r}")


def infer(op: Any, family: str, rules: Rules, operands: Sequence[ShapedType]) -> list[TensorType]:
    """The types of the outputs of `op`."""
    if len(operands) != op.input_count:
        raise WrongCount(f"{family!r} expects {op.input_count} inputs, but got {len(operands)}")
    token = _inferring.set((family, rules))
    try:
        with blaming(family, "infer_output_meta"):
            rule = dims.by_value(op.infer_output_meta)
            metas = rule([x.dtype for x in operands], [x.shape for x in operands])
            types = output_types(metas, operands)
            if len(types) != op.output_count:
                raise WrongCount(
                    f"it gave {len(types)} outputs, but the op declares {op.output_count}"
                )
            return types
    finally:
        _inferring.reset(token)


class WrongCount(InvalidValueError, InvalidTypeError):
    """There are too many or too few inputs or outputs."""


def output_types(metas: object, operands: Sequence[ShapedType]) -> list[TensorType]:
    """The types that pairs of a dtype and a shape stand for, over the dims of `operands`."""
    if not isinstance(metas, list | tuple) or not all(map(_is_meta, metas)):
        raise InvalidTypeError(f"a list of (dtype, shape) pairs is needed, not {metas!r:.200}")
    known = dims_of(operands)
    types = []
    for meta in metas:
        declared = meta if isinstance(meta, TensorType) else TensorType(*meta)
        if unknown := dims.symbols(*declared.shape).keys() - known.keys():
            raise ShapeError(f"no input's shape has the dim {min(unknown)!r}")
        shape = [dims.substitute(size, known) for size in declared.shape]
        types.append(TensorType(declared.dtype, shape))
    return types


def _is_meta(meta: object) -> bool:
    return isinstance(meta, TensorType) or (isinstance(meta, list | tuple) and len(meta) == 2)


def dims_of(types: Sequence[ShapedType]) -> dict[str, Size]:
    """The dims in the shapes of `types`, by name."""
    symbols = dims.symbols(*(size for type in types for size in type.shape))
    return {name: dims.from_atom(atom) for name, atom in symbols.items()}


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
