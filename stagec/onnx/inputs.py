"""The types of a model's inputs, and what the model itself says of their dims."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stagec.errors import ShapeError, StagecError, UnsupportedError
from stagec.graph.core.names import free_name
from stagec.graph.edits.rebuilding import with_sizes
from stagec.graph.errors import InvalidArgumentError
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.rules import Check
from stagec.ir.types import ShapedType, SizeLike, TensorType, as_shape, as_size
from stagec.onnx.errors import InvalidModelError
from stagec.onnx.reading import text_of
from stagec.onnx.tensors import dtype_of
from stagec.runtime.calling.parameters import Parameters


def declared_inputs(graph: Any) -> dict[str, Any]:
    """The `TypeProto` of each input that no initializer gives a value."""
    stored = {tensor.name for tensor in graph.initializer}
    entries = [entry for entry in graph.input if entry.name not in stored]
    inputs = {text_of(entry.name): entry.type for entry in entries}
    if len(inputs) < len(entries) or "" in inputs:
        raise InvalidModelError("the inputs of a graph need names, and distinct ones")
    return inputs


def input_types(
    declared: Mapping[str, Any],
    shapes: Mapping[str, Sequence[SizeLike]],
    sizes: Mapping[str, SizeLike],
) -> dict[str, ShapedType]:
    """A dim without a name is called after its input. `shapes` and `sizes` are the user's."""
    named = {text_of(d.dim_param) for t in declared.values() for d in t.tensor_type.shape.dim}
    types: dict[str, ShapedType] = {}
    for name, proto in declared.items():
        try:
            types[name] = _type(name, proto, shapes.get(name), named)
        except StagecError as error:
            raise type(error)(f"the input {name!r}: {error.message}") from None
    symbols = dims.symbols(*(size for type in types.values() for size in type.shape))
    for role, given, known in (("input", shapes, declared), ("dim", sizes, symbols)):
        for name in given.keys() - known.keys():
            raise InvalidArgumentError(f"the model has no {role} {name!r}, only {list(known)}")
    values = {name: as_size(size) for name, size in sizes.items()}
    return {name: with_sizes(type, values) for name, type in types.items()}


def _type(name: str, proto: Any, wanted: Sequence[SizeLike] | None, taken: set[str]) -> TensorType:
    if not proto.HasField("tensor_type"):
        raise UnsupportedError(f"it is a {proto.WhichOneof('value')}, and only tensors can be")
    dtype, shape = dtype_of(proto.tensor_type.elem_type), []
    for axis, dim in enumerate(proto.tensor_type.shape.dim):
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        own = "" if dim.dim_param == "?" else text_of(dim.dim_param)
        shape.append(dim.dim_value if is_fixed else own or free_name(f"{name}_dim{axis}", taken))
    has_rank = proto.tensor_type.HasField("shape")
    if wanted is None:
        if not has_rank:
            raise UnsupportedError("the model does not give its rank; pass shapes=")
        return TensorType(dtype, shape)
    given = as_shape(wanted)
    clashes = any(isinstance(a, int) and a != b for a, b in zip(shape, given, strict=False))
    if has_rank and (clashes or len(given) != len(shape)):
        raise ShapeError(f"the model gives it the shape {shape}, which {list(given)} does not fit")
    return TensorType(dtype, given)


def unified(
    types: Mapping[str, ShapedType], checks: Iterable[Check]
) -> dict[str, ShapedType] | None:
    """`types` without the dims that the checks demand to equal others; None if there are none.

    Exporters name one size in several ways, or not at all. Spelled alike, it fuses better.
    """
    names = list(dims.symbols(*(size for type in types.values() for size in type.shape)))
    result, replaced = dict(types), dict[str, Size]()
    for check in (check for check in checks if check.relation == "=="):
        left, right = (dims.substitute(size, replaced) for size in (check.left, check.right))
        choices = {
            a.name: b
            for a, b in ((left, right), (right, left))
            if isinstance(a, Dim) and a.name and _can_replace(a, b)
        }
        if choices:
            name = max(choices, key=lambda name: _expendability(name, names))
            step = {name: choices[name]}
            fewer = {key: with_sizes(type, step) for key, type in result.items()}
            with suppress(ShapeError):  # Raised if the shapes no longer tell every dim.
                Parameters(list(fewer.values()), list(fewer))
                replaced = {old: dims.substitute(new, step) for old, new in replaced.items()} | step
                result = fewer
    return result if replaced else None


def _can_replace(dim: Dim, size: Size) -> bool:
    """A dim that has bounds stays, and so does one that equals more than a sum of others."""
    if isinstance(size, int) or (dim.min, dim.max) != (0, None):
        return False
    terms = dims.terms_of(size).items()
    is_sum = all(n > 0 and all(atom.kind == "symbol" for atom in term) for term, n in terms)
    return is_sum and dim.name not in dims.symbols(size)


def _expendability(name: str, names: Sequence[str]) -> tuple[bool, int]:
    """A name that we made up goes first, and then that of the later input."""
    return name.rstrip("0123456789").endswith("_dim"), names.index(name)
