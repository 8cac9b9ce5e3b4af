"""Python values as MLIR attributes and back, guided by the annotations of the ops' fields."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

from mlir import ir

from stagec.errors import InternalError, InvalidValueError, ParseError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.mlir.elements import read_dtype, write_dtype
from stagec.ir.mlir.sizes import SizeWriter, parse_size

#: The annotations `Size` and `Shape`, evaluated.
SIZE = int | Dim
SHAPE = tuple[SIZE, ...]

_INT64 = range(-(2**63), 2**63)
_WANTED = {
    bool: "true or false",
    int: "an i64 integer",
    float: "a float",
    str: "a string",
    DType: "an element type",
    SIZE: "an i64 integer or a string",
}


def _is_optional(kind: Any) -> bool:
    return type(None) in get_args(kind)


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def write_attribute(value: Any, kind: Any, sizes: SizeWriter) -> Any:
    """The attribute for a `value` that is annotated as `kind`."""
    if kind is bool:
        return ir.BoolAttr.get(bool(value))
    if kind == SIZE and (isinstance(value, Dim) or int(value) not in _INT64):
        return ir.StringAttr.get(sizes.spell(value))
    if kind in (int, SIZE):
        if int(value) not in _INT64:
            raise InvalidValueError(f"{value} does not fit in 64 bits")
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
    if kind is float:
        return ir.FloatAttr.get_f64(value)
    if kind is str or get_origin(kind) is Literal:
        return ir.StringAttr.get(value.encode(errors="surrogatepass"))
    if kind is DType:
        return ir.TypeAttr.get(write_dtype(value))
    if _is_optional(kind):
        present = get_args(kind)[0]
        return ir.UnitAttr.get() if value is None else write_attribute(value, present, sizes)
    if get_origin(kind) is tuple or _is_record(kind):
        entries = zip(value, _entry_kinds(kind, len(value)), strict=True)
        return ir.ArrayAttr.get([write_attribute(*entry, sizes) for entry in entries])
    raise InternalError(f"no attribute stands for a field of type {kind}")


def _entry_kinds(kind: Any, length: int) -> list[Any]:
    if _is_record(kind):
        return _field_kinds(kind)
    return [get_args(kind)[0]] * length


@cache
def _field_kinds(record: type) -> list[Any]:
    return list(typing.get_type_hints(record).values())


def read_attribute(attribute: Any, kind: Any, bounded: Mapping[str, Dim]) -> Any:
    """The value of an attribute that should stand for a `kind`."""
    if kind is bool and isinstance(attribute, ir.BoolAttr):
        return attribute.value
    if kind in (int, SIZE) and isinstance(attribute, ir.IntegerAttr):
        if str(attribute.type) == "i64":
            return attribute.value
    elif kind == SIZE and isinstance(attribute, ir.StringAttr):
        return parse_size(_read_text(attribute), bounded)
    if kind is float and isinstance(attribute, ir.FloatAttr):
        return attribute.value
    if kind is str and isinstance(attribute, ir.StringAttr):
        return _read_text(attribute)
    if kind is DType and isinstance(attribute, ir.TypeAttr):
        return read_dtype(attribute.value)
    if get_origin(kind) is Literal:
        return _read_choice(attribute, get_args(kind))
    if _is_optional(kind):
        is_absent = isinstance(attribute, ir.UnitAttr)
        return None if is_absent else read_attribute(attribute, get_args(kind)[0], bounded)
    if kind not in _WANTED and isinstance(attribute, ir.ArrayAttr):
        return _read_entries(attribute, kind, bounded)
    raise ParseError(f"{_WANTED.get(kind, 'an array')} is needed, not {str(attribute)[:80]}")


def _read_text(attribute: Any) -> str:
    try:
        return str(attribute.value_bytes, errors="surrogatepass")
    except UnicodeDecodeError:
        raise ParseError(f"{attribute} is not UTF-8") from None


def _read_choice(attribute: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(attribute, ir.StringAttr) or _read_text(attribute) not in choices:
        raise ParseError(f"one of {', '.join(choices)} is needed, not {attribute}")
    return _read_text(attribute)


def _read_entries(array: Any, kind: Any, bounded: Mapping[str, Dim]) -> Any:
    kinds = _entry_kinds(kind, len(array))
    if len(kinds) != len(array):
        raise ParseError(f"[{', '.join(kind._fields)}] is needed, not {array}")
    entries = [read_attribute(array[i], kinds[i], bounded) for i in range(len(array))]
    return kind(*entries) if _is_record(kind) else tuple(entries)


def named_attributes(holder: Any) -> dict[str, Any]:
    """The entries of a dictionary attribute, or of an op's `attributes`."""
    entries = [holder[position] for position in range(len(holder))]
    return {entry.name: holder[entry.name] for entry in entries}
