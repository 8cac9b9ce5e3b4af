"""Converts between Python values and MLIR attributes, in both directions.

From the simplest up, these are source locations, element types, arrays, the value of one field as
its annotation (its *kind*) describes it, and all the attributes of an op.
"""

from __future__ import annotations

import math
import re
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

import numpy as np
from mlir import ir

from stagec.errors import InternalError, InvalidValueError, Location, ParseError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.mlir.sizes import SizeWriter, parse_size
from stagec.ir.op import SIZE

#: The file that MLIR names in the locations of the text that it parses.
PARSED_TEXT = "-"

#: The location of an error that concerns no particular line.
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


def _write_dense(array: Array) -> Any:
    dtype = as_dtype(array.dtype)
    flat = np.ascontiguousarray(array, dtype.dtype).reshape(-1)
    raw = np.packbits(flat, bitorder="little") if dtype.is_bool else flat.view(_bits_of(dtype))
    tensor = ir.RankedTensorType.get(array.shape, write_dtype(dtype))
    if dtype.is_bool and flat.size == 1:
        return ir.DenseElementsAttr.get_splat(tensor, ir.BoolAttr.get(bool(flat[0])))
    return ir.DenseElementsAttr.get(raw, type=tensor)


def _read_dense(attribute: Any) -> Array:
    """The elements of a dense attribute.

    They are read from its text, which is exact: the bindings give no buffer for every dtype.
    """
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
    np.ndarray: "a dense array",
    dict: "a dictionary",
}


def _is_optional(kind: Any) -> bool:
    return type(None) in get_args(kind)


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _entry_kinds(kind: Any, length: int) -> list[Any]:
    """The kind of each entry of a tuple or a named tuple."""
    return _record_kinds(kind) if _is_record(kind) else [get_args(kind)[0]] * length


@cache
def _record_kinds(record: type) -> list[Any]:
    return list(typing.get_type_hints(record).values())


def write_attribute(value: Any, kind: Any, sizes: SizeWriter) -> Any:
    """The attribute for a `value` of this `kind`. A `dict` must hold attributes already."""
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
    if kind is np.ndarray:
        return _write_dense(value)
    if kind is dict:
        return ir.DictAttr.get(value)
    if _is_optional(kind):
        present = get_args(kind)[0]
        return ir.UnitAttr.get() if value is None else write_attribute(value, present, sizes)
    if get_origin(kind) is tuple or _is_record(kind):
        entries = zip(value, _entry_kinds(kind, len(value)), strict=True)
        return ir.ArrayAttr.get([write_attribute(*entry, sizes) for entry in entries])
    raise InternalError(f"no attribute stands for a field of type {kind}")


def read_attribute(attribute: Any, kind: Any, bounded: Mapping[str, Dim]) -> Any:
    """The inverse of `write_attribute`. `bounded` holds the dims that have bounds."""
    if _is_optional(kind):
        is_absent = isinstance(attribute, ir.UnitAttr)
        return None if is_absent else read_attribute(attribute, get_args(kind)[0], bounded)
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    match attribute:
        case ir.BoolAttr() if kind is bool:
            return attribute.value
        case ir.IntegerAttr() if kind in (int, SIZE) and str(attribute.type) == "i64":
            return attribute.value
        case ir.FloatAttr() if kind is float:
            return attribute.value
        case ir.StringAttr() if kind == SIZE:
            return parse_size(_read_text(attribute), bounded)
        case ir.StringAttr() if kind is str or _read_text(attribute) in choices:
            return _read_text(attribute)
        case ir.TypeAttr() if kind is DType:
            return read_dtype(attribute.value)
        case ir.DenseElementsAttr() if kind is np.ndarray:
            return _read_dense(attribute)
        case ir.DictAttr() if kind is dict:
            return named_attributes(attribute)
        case ir.ArrayAttr() if get_origin(kind) is tuple or _is_record(kind):
            return _read_entries(attribute, kind, bounded)
    wanted = f"one of {', '.join(choices)}" if choices else _WANTED.get(kind, "an array")
    raise ParseError(f"{wanted} is needed, not {str(attribute)[:80]}")


def _read_text(attribute: Any) -> str:
    try:
        return str(attribute.value_bytes, errors="surrogatepass")
    except UnicodeDecodeError:
        raise ParseError(f"{attribute} is not UTF-8") from None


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


def write_attributes(
    values: Mapping[str, Any], kinds: Mapping[str, Any], sizes: SizeWriter
) -> dict[str, Any]:
    """The attributes for those of `values` that have an entry in `kinds`."""
    return {
        name: write_attribute(values[name], kinds[name], sizes) for name in values if name in kinds
    }


def read_attributes(
    operation: Any, kinds: Mapping[str, Any], bounded: Mapping[str, Dim]
) -> dict[str, Any]:
    """The values of those attributes of `operation` that have an entry in `kinds`.

    Other dialects' attributes are ignored. An unknown one of ours, as a misspelled one, is refused.
    """
    values = {}
    for name, attribute in named_attributes(operation.attributes).items():
        if name in kinds:
            try:
                values[name] = read_attribute(attribute, kinds[name], bounded)
            except ParseError as error:
                subject = f"attribute {name!r} of {operation.name}"
                raise ParseError(f"{subject}: {error.message}") from None
        # An attribute without a prefix belongs to the dialect of its op.
        elif (name if "." in name else operation.name).startswith("stage."):
            raise ParseError(f"{operation.name} has no attribute {name!r}")
    return values
