"""The kinds of field that a header is made of. Each writes JSON data, and checks what it reads."""

from __future__ import annotations

import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from stagec.errors import ArtifactError, InternalError


class Malformed(ArtifactError):
    """Data that is whole, but does not follow the format."""


def unexpected(data: object, wanted: str) -> Malformed:
    return Malformed(f"{reprlib.repr(data)} is not {wanted}")


class Codec(Protocol):
    def write(self, value: Any) -> Any: ...

    def read(self, data: Any) -> Any: ...


class Plain:
    """A value that JSON holds as it is. A number is never negative."""

    def __init__(self, kind: type[Any], description: str) -> None:
        self._kind, self._description = kind, description

    def write(self, value: Any) -> Any:
        return self._kind(value)

    def read(self, data: Any) -> Any:
        if type(data) is not self._kind or (self._kind is int and not 0 <= data < 2**63):
            raise unexpected(data, self._description)
        return data


COUNT = Plain(int, "a count")
FLAG = Plain(bool, "true or false")
TEXT = Plain(str, "a string")


class Spelled:
    """A string that matches a pattern."""

    def __init__(self, pattern: str, description: str) -> None:
        self._pattern, self._description = pattern, description

    def write(self, value: str) -> str:
        return value

    def read(self, data: Any) -> str:
        if not isinstance(data, str) or not re.fullmatch(self._pattern, data):
            raise unexpected(data, self._description)
        return data


class Choice:
    """One of a few values, by its name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._names = {value: name for name, value in values.items()}

    def write(self, value: Any) -> str:
        return self._names[value]

    def read(self, data: Any) -> Any:
        if not isinstance(data, str) or data not in self._values:
            raise unexpected(data, f"one of {', '.join(self._values)}")
        return self._values[data]


class Nullable:
    """A value, or null."""

    def __init__(self, present: Codec) -> None:
        self._present = present

    def write(self, value: Any) -> Any:
        return None if value is None else self._present.write(value)

    def read(self, data: Any) -> Any:
        return None if data is None else self._present.read(data)


class Added:
    """A field that a file may lack, as those of earlier versions do."""

    def __init__(self, present: Codec, default: object) -> None:
        self._present, self.default = present, default

    def write(self, value: Any) -> Any:
        return self._present.write(value)

    def read(self, data: Any) -> Any:
        return self._present.read(data)


class Listed:
    """A list. A set is written in a fixed order, so that equal programs give equal files."""

    def __init__(self, entry: Codec, collect: Callable[[Iterable[Any]], Any] = tuple) -> None:
        self._entry, self._collect = entry, collect

    def write(self, value: Iterable[Any]) -> list[Any]:
        entries = [self._entry.write(entry) for entry in value]
        return sorted(entries, key=repr) if isinstance(value, frozenset) else entries

    def read(self, data: Any) -> Any:
        if not isinstance(data, list):
            raise unexpected(data, "a list")
        return self._collect([self._entry.read(entry) for entry in data])


class Dictionary:
    """An object with any keys, which `key` converts."""

    def __init__(self, entry: Codec, key: Callable[[str], Any] = str) -> None:
        self._entry, self._key = entry, key

    def write(self, value: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(key): self._entry.write(entry) for key, entry in value.items()}

    def read(self, data: Any) -> dict[Any, Any]:
        if not isinstance(data, dict):
            raise unexpected(data, "an object")
        try:
            keys = [self._key(key) for key in data]
        except ValueError:
            raise unexpected(list(data), "a list of valid keys") from None
        return dict(zip(keys, map(self._entry.read, data.values()), strict=True))


class Record:
    """An object with fixed keys, which are the fields of `cls`.

    The format names each field itself, so that no change to a class alters it unnoticed.
    """

    def __init__(self, cls: type, /, **fields: Codec) -> None:
        if differing := fields.keys() ^ inspect.get_annotations(cls).keys():
            raise InternalError(
                f"{cls.__name__} and its record in stagec.runtime.artifacts differ in {differing}"
            )
        self.cls, self._fields = cls, fields

    def write(self, value: Any) -> dict[str, Any]:
        return {name: codec.write(getattr(value, name)) for name, codec in self._fields.items()}

    def read(self, data: Any) -> Any:
        return self.cls(**read_fields(data, self._fields))


def write_fields(fields: Mapping[str, Codec], /, **values: object) -> dict[str, Any]:
    """An object with a value for each of these fields."""
    return {name: codec.write(values[name]) for name, codec in fields.items()}


def read_fields(data: Any, fields: Mapping[str, Codec]) -> dict[str, Any]:
    """These fields of an object. It may have others, which a later release has added."""
    if not isinstance(data, Mapping):
        raise unexpected(data, "an object")
    values = {}
    for name, codec in fields.items():
        if name not in data and isinstance(codec, Added):
            values[name] = codec.default
            continue
        if name not in data:
            raise Malformed(f"the field {name!r} is missing")
        try:
            values[name] = codec.read(data[name])
        except Malformed as error:
            raise Malformed(f"{name}: {error.message}") from None
    return values


class Tagged:
    """One of several records, told apart by the field `kind`."""

    def __init__(self, **records: Record) -> None:
        self._records = records
        self._kinds = {record.cls: kind for kind, record in records.items()}

    def write(self, value: Any) -> dict[str, Any]:
        kind = self._kinds[type(value)]
        return {"kind": kind, **self._records[kind].write(value)}

    def read(self, data: Any) -> Any:
        return read_fields(data, {"kind": Choice(self._records)})["kind"].read(data)
