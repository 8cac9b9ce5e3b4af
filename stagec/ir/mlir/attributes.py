"""Converts between Python values and MLIR attributes, in both directions.

From the simplest up, these are source locations, element types, arrays, the value of one field as
its annotation describes it, and all the fields of an op.
"""

from __future__ import annotations

import math
import re
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, get_args, get_origin

import numpy as np
from mlir import ir

from stagec.errors import InternalError, InvalidValueError, Location, ParseError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.mlir import dialect
from stagec.ir.mlir.dialect import attribute_kinds
from stagec.ir.mlir.sizes import SizeWriter, parse_size
from stagec.ir.op import SIZE, Op
from stagec.ir.ops import Elementwise
from stagec.ir.types import ShapedType, TensorType

#: The file that MLIR names in the locations of the text that it parses.
PARSED_TEXT = "-"

#: Where an error lies that concerns no line.
NOWHERE = Location(PARSED_TEXT, 0)


def printable(text: str) -> str:
    """`text` with lone surrogates and NULs, which MLIR's names cannot hold, spelled as escapes."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def write_location(location: Location | None) -> Any:
    """The MLIR location of a line."""
    if location is None:
        return ir.Location.unknown()
    return ir.Location.file(printable(location.file), max(location.line or 0, 0), 0)


def read_location(location: Any) -> Location | None:
    """The first line that an MLIR location names, however passes have wrapped it."""
    if location.is_a_file():
        return Location(location.filename, location.start_line)
    if location.is_a_name():
        return read_location(location.child_loc)
    if location.is_a_callsite():
        return read_location(location.callee)
    if location.is_a_fused():
        return next(filter(None, map(read_location, location.locations)), None)
    return None


_SPELLINGS = {
    DType.bool: "i1",
    DType.bfloat16: "bf16",
    **{dtype: f"i{dtype.bits}" for dtype in DType if dtype.kind == "signed"},
    **{dtype: f"ui{dtype.bits}" for dtype in DType if dtype.kind == "unsigned"},
    **{dtype: f"f{dtype.bits}" for dtype in (DType.float16, DType.float32, DType.float64)},
}
_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}


def write_dtype(dtype: DType) -> Any:
    """The MLIR type of one element."""
    return ir.Type.parse(_SPELLINGS[dtype])


def read_dtype(element_type: Any) -> DType:
    """The inverse of `write_dtype`."""
    if str(element_type) not in _DTYPES:
        raise ParseError(f"{element_type} is no element type; use one of {', '.join(_DTYPES)}")
    return _DTYPES[str(element_type)]


def _bits_of(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def write_dense(array: Array) -> Any:
    """A dense attribute with the elements of `array`."""
    dtype = as_dtype(array.dtype)
    flat = np.ascontiguousarray(array, dtype.dtype).reshape(-1)
    raw = np.packbits(flat, bitorder="little") if dtype.is_bool else flat.view(_bits_of(dtype))
    tensor = ir.RankedTensorType.get(array.shape, write_dtype(dtype))
    if dtype.is_bool and flat.size == 1:
        return ir.DenseElementsAttr.get_splat(tensor, ir.BoolAttr.get(bool(flat[0])))
    return ir.DenseElementsAttr.get(raw, type=tensor)


def read_dense(attribute: Any) -> Array:
    """The elements of a dense attribute.

    They are read from its text, which is exact: the bindings give no buffer for every dtype.
    """
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise ParseError("dense elements are needed")
    dtype, shape = read_dtype(attribute.type.element_type), attribute.type.shape
    literal = str(attribute).removeprefix("dense<").partition(">")[0]
    if literal.startswith('"0x'):
        raw = np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)
        if dtype.is_bool:
            raw = np.unpackbits(raw, count=math.prod(shape), bitorder="little")
        return raw.view(dtype.dtype).reshape(shape)
    bits = [_element_bits(word, dtype) for word in re.findall(r"[^\[\], ]+", literal)]
    flat = np.array(bits, _bits_of(dtype)).view(dtype.dtype)
    return np.broadcast_to(flat.reshape(()), shape) if len(flat) == 1 else flat.reshape(shape)


def _element_bits(word: str, dtype: DType) -> int:
    if dtype.is_bool:
        return int(word == "true")
    if word.startswith("0x"):
        return int(word, 16)
    number = float(word) if dtype.is_float else int(word)
    return int(np.array(number, dtype.dtype).view(_bits_of(dtype)))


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
        return _record_kinds(kind)
    return [get_args(kind)[0]] * length


@cache
def _record_kinds(record: type) -> list[Any]:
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


def write_fields(op: Op, sizes: SizeWriter) -> dict[str, Any]:
    """The attributes of the MLIR op that stands for `op`."""
    kinds, attributes = attribute_kinds(type(op)), {}
    for name, value in op.stated_attributes.items():
        if kinds.get(name) is bytes:  # They are the elements of the result.
            attributes[name] = write_dense(op.evaluate())
        elif name in kinds:
            attributes[name] = write_attribute(value, kinds[name], sizes)
    return attributes


def read_op(
    name: str,
    attributes: Mapping[str, Any],
    result_types: Sequence[ShapedType],
    bounded: Mapping[str, Dim],
) -> Op:
    """The op that a verified MLIR op stands for. Other dialects' attributes are ignored."""
    cls = dialect.OP_CLASSES[name]
    kinds = attribute_kinds(cls)
    for given in attributes:
        is_ours = "." not in given or given.startswith("stage.")
        if is_ours and given not in kinds:
            raise ParseError(f"{name} has no attribute {given!r}")
    if cls is Elementwise:
        return Elementwise(name.removeprefix("stage."))
    fields: dict[str, Any] = {}
    for field, kind in cls.field_kinds().items():
        try:
            if kind is TensorType:
                fields[field] = result_types[0]
            elif kind is bytes:
                fields[field] = _read_bytes(attributes[field], result_types[0])
            elif field in attributes:  # MLIR has verified that only an optional one is absent.
                fields[field] = read_attribute(attributes[field], kind, bounded)
        except ParseError as error:
            raise ParseError(f"attribute {field!r} of {name}: {error.message}") from None
    return cls(**fields)


def _read_bytes(attribute: Any, result_type: ShapedType) -> bytes:
    array = read_dense(attribute)
    held = TensorType(array.dtype, array.shape)
    if held != result_type:
        raise ParseError(f"it holds {held}, but the result is {result_type}")
    return array.tobytes()
