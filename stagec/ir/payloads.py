"""Writes the fields of an extension op as its payload, and rebuilds the op from that.

A payload is JSON text that is equal only for equal types and bits. Reading it imports nothing and
evaluates nothing. It builds only records and enum members, of classes that the process has already.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import enum
import inspect
import json
import math
import struct
import sys
import weakref
from contextlib import suppress
from functools import cached_property, reduce
from types import NoneType
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType

_SPELLED_BY_JSON = (NoneType, bool, int, str)
_NUMPY_DTYPES = {
    dtype.name: dtype
    for dtype in (*(each.dtype for each in DType), np.dtype("complex64"), np.dtype("complex128"))
}
_SCALAR_TYPES = {dtype.type: name for name, dtype in _NUMPY_DTYPES.items()}
#: The prefix, in a payload, of an attribute of a record that is not one of its fields.
_UNDERIVED = "+"

#: The classes that payloads have named. A class inside a function can be found only here.
_named: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def fields_of(record: Any) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple, or the attributes of any other object."""
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if isinstance(record, tuple):
        return dict(zip(type(record)._fields, record, strict=True))  # type: ignore[attr-defined]
    return _attributes(record)


def _attributes(record: object) -> dict[str, Any]:
    """What `record` holds in its `__dict__` and its slots, by sorted names."""
    state: Any = object.__getstate__(record)
    parts = state if isinstance(state, tuple) else (state,)
    entries = {name: x for part in parts if part for name, x in part.items()}
    cls = type(record)
    names = [n for n in sorted(entries) if not isinstance(getattr(cls, n, None), cached_property)]
    return {name: entries[name] for name in names}


def encode(op: object, family: str) -> str:
    """The payload of `op`."""
    try:
        return _text(_write_fields(op, ""))
    except InvalidTypeError as error:
        raise InvalidTypeError(f"the payload of {family!r}: {error.message}") from None
    except RecursionError:
        raise InvalidValueError(f"the payload of {family!r} holds itself") from None


def _text(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def _write_fields(record: object, path: str) -> dict[str, Any]:
    fields = {name: _write(value, path + name) for name, value in fields_of(record).items()}
    others = {name: x for name, x in _attributes(record).items() if name not in fields}
    if others:
        fields |= _write_underived(type(record), fields, others, path)
    return fields


def _write_underived(
    cls: type, fields: dict[str, Any], attributes: dict[str, Any], path: str
) -> dict[str, Any]:
    """Writes those `attributes` that rebuilding the record from its `fields` would not restore."""
    derived = _attributes(_Reader(cls).record(cls, fields))
    written = {}
    for name, value in attributes.items():
        try:
            data = _write(value, path + name)
        except InvalidTypeError:
            if name in derived and inspect.signature(cls).parameters.keys() <= fields.keys():
                continue  # It cannot be written, but the fields alone have produced it.
            raise
        if name not in derived or _text(_write(derived[name], path + name)) != _text(data):
            written[_UNDERIVED + name] = data
    return written


def _write(value: Any, path: str) -> Any:
    if hasattr(type(value), "specialize"):  # `jit` must now trace again for each such number.
        value = value.specialize()
    kind = type(value)
    if kind in _SPELLED_BY_JSON or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": struct.pack(">d", value).hex()}
    if kind is complex:
        return {"complex": _write((value.real, value.imag), path)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in (tuple, list):
        entries = [_write(entry, f"{path}[{i}]") for i, entry in enumerate(value)]
        return entries if kind is tuple else {"list": entries}
    if kind is frozenset:
        return {"frozenset": sorted((_write(entry, path) for entry in value), key=_text)}
    if kind is dict:
        return {"dict": [[_write(k, path), _write(x, f"{path}[{k!r}]")] for k, x in value.items()]}
    if kind is DType:
        return {"dtype": value.name}
    if isinstance(value, enum.Enum):
        return {"enum": _name_of(kind), "value": _write(value.value, path)}
    if _is_record(kind):
        return {"record": _name_of(kind), "fields": _write_fields(value, f"{path}.")}
    return _write_numpy(value, path)


def _write_numpy(value: Any, path: str) -> Any:
    if isinstance(value, type) and value in _SCALAR_TYPES:
        return {"numpy_type": _SCALAR_TYPES[value]}
    if isinstance(value, np.dtype) and value.isnative and value.name in _NUMPY_DTYPES:
        return {"numpy_dtype": value.name}
    is_array = type(value) is np.ndarray
    if (is_array or isinstance(value, np.generic)) and value.dtype.name in _NUMPY_DTYPES:
        data = np.asarray(value, _NUMPY_DTYPES[value.dtype.name]).tobytes()
        shape = list(value.shape) if is_array else None
        return {"array": base64.b64encode(data).decode(), "of": value.dtype.name, "shape": shape}
    advice = (
        "an op gets symbolic sizes from the shapes of its inputs"
        if isinstance(value, Dim)
        else "a payload holds numbers, strings, bytes, dtypes, enums and NumPy arrays, nested in "
        "tuples, lists, dicts, frozensets, named tuples and dataclasses; a tensor is an input"
    )
    raise InvalidTypeError(f"{path} is a {type(value).__name__}, but {advice}")


def _is_record(cls: type) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_ours = cls.__module__.startswith("stagec.")
    return (is_named_tuple or dataclasses.is_dataclass(cls)) and not is_ours


def _name_of(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _named[name] = cls
    return name


def decode(cls: type, family: str, payload: str) -> Any:
    """The op of this class that has `payload`."""
    try:
        return _Reader(cls).record(cls, json.loads(payload))
    except Exception as error:
        raise InvalidValueError(
            f"{cls.__name__}, the class of {family!r}, cannot be built from the payload "
            f"{payload:.200}: {error}"
        ) from error


class _Reader:
    def __init__(self, op_class: type) -> None:
        self._home = op_class.__module__

    def record(self, cls: Any, data: dict[str, Any]) -> Any:
        values = {name: self._value(entry) for name, entry in data.items()}
        fields = {name: x for name, x in values.items() if not name.startswith(_UNDERIVED)}
        is_tuple = issubclass(cls, tuple)
        record = cls._make([fields[n] for n in cls._fields]) if is_tuple else object.__new__(cls)
        if dataclasses.is_dataclass(cls):
            declared = dataclasses.fields(cls)
            if differing := fields.keys() ^ {field.name for field in declared}:
                raise ValueError(f"only one of them has the field {min(differing)!r}")
            # `__init__` may derive other attributes. It is skipped if it does not take the fields.
            with suppress(TypeError):
                record.__init__(
                    **{f.name: copy.deepcopy(fields[f.name]) for f in declared if f.init}
                )
        for name, value in values.items():
            if not (is_tuple and name in fields):
                object.__setattr__(record, name.removeprefix(_UNDERIVED), value)
        return record

    def _value(self, data: Any) -> Any:
        match data:
            case None | bool() | int() | float() | str():
                return data
            case list():
                return tuple(map(self._value, data))
            case {"float": bits}:
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case {"complex": parts}:
                return complex(*self._value(parts))
            case {"bytes": text}:
                return base64.b64decode(text, validate=True)
            case {"list": entries}:
                return list(self._value(entries))
            case {"frozenset": entries}:
                return frozenset(self._value(entries))
            case {"dict": pairs}:
                return dict(self._value(pairs))
            case {"dtype": name}:
                return DType[name]
            case {"numpy_dtype": name}:
                return _NUMPY_DTYPES[name]
            case {"numpy_type": name}:
                return _NUMPY_DTYPES[name].type
            case {"array": text, "of": name, "shape": shape}:
                array = np.frombuffer(base64.b64decode(text, validate=True), _NUMPY_DTYPES[name])
                return array.reshape(())[()] if shape is None else array.reshape(shape)
            case {"enum": name, "value": value} if issubclass(cls := self._class(name), enum.Enum):
                return cls(self._value(value))
            case {"record": name, "fields": fields} if _is_record(cls := self._class(name)):
                return self.record(cls, fields)
        raise ValueError(f"{data!r:.80} is no value")

    def _class(self, name: str) -> Any:
        """Also looks in the op's module, since a script's classes may have moved there with it."""
        if (known := _named.get(name)) is not None:
            return known
        module, _, path = name.partition(":")
        for holder in filter(None, map(sys.modules.get, (module, self._home))):
            with suppress(KeyError, TypeError):
                return reduce(lambda outer, inner: vars(outer)[inner], path.split("."), holder)
        raise ValueError(f"the class {name} is not imported")
