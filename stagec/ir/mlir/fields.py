"""The fields of an op as the attributes of its MLIR op, and back.

Each field is the attribute of the same name, with three exceptions. An elementwise op's function
is in the op's name. A `TensorType` is the type of the result. `bytes` are that result's elements.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stagec.errors import ParseError
from stagec.ir.dims import Dim
from stagec.ir.mlir import dialect
from stagec.ir.mlir.attributes import read_attribute, write_attribute
from stagec.ir.mlir.elements import read_dense, write_dense
from stagec.ir.mlir.sizes import SizeWriter
from stagec.ir.op import Op, field_kinds
from stagec.ir.ops import Elementwise
from stagec.ir.types import ShapedType, TensorType


def attribute_kinds(cls: type) -> dict[str, Any]:
    """The annotation of each field that is an attribute in the dialect."""
    if cls is Elementwise:
        return {}
    return {name: kind for name, kind in field_kinds(cls).items() if kind is not TensorType}


def write_fields(op: Op, sizes: SizeWriter) -> dict[str, Any]:
    """The attributes of the MLIR op that stands for `op`."""
    return {
        name: write_dense(op.evaluate())
        if kind is bytes
        else write_attribute(getattr(op, name), kind, sizes)
        for name, kind in attribute_kinds(type(op)).items()
    }


def read_op(
    name: str,
    attributes: Mapping[str, Any],
    result_types: Sequence[ShapedType],
    bounded: Mapping[str, Dim],
) -> Op:
    """The op that a verified MLIR op stands for. Other dialects' attributes are ignored."""
    cls: type = dialect.OP_CLASSES[name]
    kinds = attribute_kinds(cls)
    for given in attributes:
        if given not in kinds and ("." not in given or given.startswith("stage.")):
            raise ParseError(f"{name} has no attribute {given!r}")
    if cls is Elementwise:
        return Elementwise(name.removeprefix("stage."))
    fields: dict[str, Any] = {}
    for field, kind in field_kinds(cls).items():
        try:
            if kind is TensorType:
                fields[field] = result_types[0]
            elif kind is bytes:
                fields[field] = _read_bytes(attributes[field], result_types[0])
            else:
                fields[field] = read_attribute(attributes[field], kind, bounded)
        except ParseError as error:
            raise ParseError(f"attribute {field!r} of {name}: {error.message}") from None
    return dialect.OP_CLASSES[name](**fields)


def _read_bytes(attribute: Any, result_type: ShapedType) -> bytes:
    array = read_dense(attribute)
    held = TensorType(array.dtype, array.shape)
    if held != result_type:
        raise ParseError(f"it holds {held}, but the result is {result_type}")
    return array.tobytes()
