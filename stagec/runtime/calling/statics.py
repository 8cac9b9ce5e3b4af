"""Static values: arguments and results that are fixed at staging, and how they compare."""

from __future__ import annotations

import enum
import hashlib
import math
import reprlib
import struct
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from stagec.ir.dims import Dim, key_of
from stagec.ir.dtypes import DType, as_dtype
from stagec.ir.types import DeviceRef, ShapedType

_NUMPY_DTYPE_NAMES = {dtype.dtype.type: dtype.name for dtype in DType}


def _float_text(number: float) -> str:
    return "nan" if math.isnan(number) else struct.pack(">d", number).hex()


def plain_text(value: Any) -> str | None:
    """Text that spells an immutable value's type and bits. None for any other object."""
    kind = type(value)
    if value is None or value is ... or kind in (bool, str, bytes, range):
        return repr(value)
    if kind is int:
        return hex(value)
    if kind is float:
        return f"float({_float_text(value)})"
    if kind is complex:
        return f"complex({_float_text(value.real)},{_float_text(value.imag)})"
    if kind in _NUMPY_DTYPE_NAMES:
        return f"{_NUMPY_DTYPE_NAMES[kind]}({plain_text(value.item())})"
    if kind is type and (value in _NUMPY_DTYPE_NAMES or value in (bool, int, float)):
        return repr(value)
    if isinstance(value, DType | DeviceRef | np.dtype):
        return repr(value)
    if isinstance(value, Dim):
        return f"Dim({key_of(value)})"
    if isinstance(value, ShapedType):
        return f"{value._key}@{value.device}"
    if kind in (tuple, frozenset, slice):
        return _collection_text(value)
    return None


def _collection_text(value: Any) -> str | None:
    entries = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    texts = [text for text in map(plain_text, entries) if text is not None]
    if len(texts) != len(entries):
        return None
    ordered = sorted(texts) if isinstance(value, set | frozenset) else texts
    return f"{type(value).__name__}({','.join(ordered)})"


def _object_text(value: Any) -> str:
    """What can be said of any other object: its class, and the plain values that it holds."""
    if isinstance(value, Absent):
        return value.text
    if isinstance(value, ModuleType):
        state = value.__name__
    elif callable(value) and hasattr(value, "__qualname__"):
        state = value.__qualname__
    elif isinstance(value, set):
        state = _collection_text(value) or ""
    elif isinstance(value, enum.Enum | bytearray | str | int | float | np.generic):
        state = repr(value)
    else:
        attributes = getattr(value, "__dict__", {}).items()
        texts = ((name, _attribute_text(attribute)) for name, attribute in attributes)
        state = ",".join(f"{name}={text}" for name, text in texts if text is not None)
    return f"<{type(value).__qualname__} {state}>"


def _hashed(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()}"


def _attribute_text(value: object) -> str | None:
    if isinstance(value, dict):
        return _collection_text(list(value.items()))
    return _collection_text(value) if isinstance(value, list | set) else plain_text(value)


@dataclass(frozen=True)
class Absent:
    """Stands for a Python object that a module's text could describe, but not hold."""

    text: str
    label: str
    #: What `Static.deep_digest` gave for the object.
    deep_digest: str = ""

    def __repr__(self) -> str:
        return self.label


class Static:
    """A static value, as it was when this was made.

    Plain values are equal if their types and bits are. Other objects must also be the same
    object, or equal by `==`.
    """

    __slots__ = ("is_plain", "text", "value")

    def __init__(self, value: object) -> None:
        text = plain_text(value)
        self.value = value
        self.is_plain = text is not None
        self.text = text or _object_text(value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        first, second = self.value, other.value
        if Absent in (type(first), type(second)):
            return self._digest == other._digest
        if self.text != other.text:
            return False
        if self.is_plain or first is second:
            return True
        try:
            return type(first) is type(second) and bool(first == second)
        except (TypeError, ValueError):  # Its `==` compares arrays that it holds.
            return False

    def __hash__(self) -> int:
        return hash(self._digest if self.text.startswith("<") else self.text)

    @property
    def _digest(self) -> str:
        """The text in the form that a file has it, which tells nothing of an object's contents."""
        return self.text if self.text.startswith("sha256:") else _hashed(self.text)

    def deep_digest(self) -> str:
        """A digest of the code and the data that the object refers to, or "" if unknown."""
        return self.value.deep_digest if isinstance(self.value, Absent) else ""

    def deep_changes(self, value: object, path: str) -> list[str]:
        """How that code and data differ for an equal `value`. Only subclasses can tell."""
        return []

    def __repr__(self) -> str:
        return repr(self.value) if isinstance(self.value, Absent) else _LABELS.repr(self.value)


_LABELS = reprlib.Repr()
_LABELS.maxstring = _LABELS.maxother = 80


def to_json(static: Static) -> list[Any]:
    """A static value as JSON data: a tag, and what `from_json` needs to make it again."""
    value: Any = static.value
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return ["literal", value]
    if kind is float:
        return ["float", value.hex()]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is tuple:
        return ["tuple", *map(to_json, map(Static, value))]
    if kind is DType:
        return ["dtype", value.name]
    if kind in _NUMPY_DTYPE_NAMES:
        return ["scalar", _NUMPY_DTYPE_NAMES[kind], to_json(Static(value.item()))]
    if static.is_plain:
        return ["object", static.text, repr(static)]
    return ["object", static._digest, _label_of(value), static.deep_digest()]


def _label_of(value: object) -> str:
    """What a file calls an object. Its attributes may be private, and the program needs none."""
    if isinstance(value, Absent):
        return value.label
    is_function = callable(value) and hasattr(value, "__qualname__")
    is_named = is_function or isinstance(value, ModuleType | enum.Enum)
    return _object_text(value) if is_named else f"<{type(value).__qualname__}>"


def from_json(data: object) -> object:
    """The inverse of `to_json`. It makes no object of a user's class."""
    match data:
        case ["literal", None | int() | str() as value]:
            return value
        case ["float", str(text)]:
            return float.fromhex(text)
        case ["bytes", str(text)]:
            return bytes.fromhex(text)
        case ["tuple", *entries]:
            return tuple(map(from_json, entries))
        case ["dtype", str(name)]:
            return as_dtype(name)
        case ["scalar", str(name), number]:
            return as_dtype(name).dtype.type(from_json(number))
        case ["object", str(text), str(label)]:
            return Absent(text, label)
        case ["object", str(text), str(label), str(deep_digest)]:
            return Absent(text, label, deep_digest)
    raise ValueError(f"{data!r} is not a static value")
