"""Checks, far more quickly than a walk, that the state which a walk has read is still there."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import getitem, is_
from types import NoneType
from typing import Any

#: Stands for a variable that has no value.
UNSET: Any = object()


class Symbol:
    """An immutable object that stands for itself, and that `==` never takes for another."""

    __slots__ = ()


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


_ANYTHING = _Anything()
_EMPTY: Mapping[str, Any] = {}
_QUICK = frozenset({bool, int, float, tuple})


class Guards:
    """What must hold for a state's key to be the same. A guard may fail although it is.

    A deep model has thousands of attributes, and a Python loop over them would cost more than its
    call. So objects are compared with copies of their `__dict__` in a single `==`, which is quick
    where the values are identical. Only values that `==` could confuse are then checked one by one.
    """

    def __init__(self) -> None:
        self._variables: list[tuple[Mapping[str, Any], str, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._checks: list[Callable[[], bool]] = []
        self._objects: list[object] = []
        self._layouts: list[tuple[type, object]] = []
        self._referents: list[object] = []
        self._namespaces: list[Mapping[str, Any]] = []
        self._is_read: list[Callable[[str], bool]] = []
        self._originals: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._loose_in: list[dict[str, Any]] = []
        self._loose_names: list[str] = []
        self._loose_values: list[object] = []
        self._collections: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._entries: list[object] = []

    def variable(self, namespace: Mapping[str, Any], name: str) -> Any:
        """Reads an entry of a dict, which may be `UNSET`."""
        self._variables.append((namespace, name, namespace.get(name, UNSET)))
        return self._variables[-1][2]

    def attribute(self, holder: object, name: str) -> Any:
        """Reads an attribute that Python itself keeps, such as a function's code."""
        self._attributes.append((holder, name, getattr(holder, name)))
        return self._attributes[-1][2]

    def probe(self, read: Callable[[], Any]) -> Any:
        """Reads any value, which must stay the same object."""
        value = read()
        self._checks.append(lambda: read() is value)
        return value

    def sequence(self, read: Callable[[], list[Any]]) -> list[Any]:
        """Reads a new list of values, which must stay the same objects."""
        values = read()
        self._checks.append(
            lambda: len(now := read()) == len(values) and all(map(is_, now, values))
        )
        return values

    def require(self, check: Callable[[], bool]) -> None:
        self._checks.append(check)

    def entries(self, collection: Collection[Any]) -> list[Any]:
        """Reads a list, a set or a view of a dict."""
        if not self._collections:
            self._checks.append(self._has_same_entries)
        entries = list(collection)
        self._collections.append(collection)
        self._lengths.append(len(entries))
        self._entries += entries
        return entries

    def instance(self, instance: object) -> Mapping[str, Any]:
        """Reads an object's `__dict__`, and watches that it keeps that one, and its class."""
        if not self._objects:
            self._checks.append(self._has_same_layouts)
        self._objects.append(instance)
        self._layouts.append((type(instance), own := _dict_of(instance)))
        self._referents += gc.get_referents(instance)
        return own

    def namespace(
        self, namespace: Mapping[str, Any], read: Collection[str], is_read: Callable[[str], bool]
    ) -> None:
        """Watches the entries in `read`, and that no other appears for which `is_read` holds."""
        if type(namespace) is not dict:
            self.entries(namespace.keys())
            self._variables += [(namespace, name, namespace[name]) for name in read]
            return
        if not self._namespaces:
            self._checks.append(self._has_same_namespaces)
        original = dict(namespace)
        self._namespaces.append(namespace)
        self._is_read.append(is_read)
        self._originals.append(original)
        self._copies.append(_comparable(original))
        for name in read:
            if not _equals_only_itself(original[name]):
                self._loose_in.append(namespace)
                self._loose_names.append(name)
                self._loose_values.append(original[name])

    def hold(self) -> bool:
        try:
            for namespace, name, value in self._variables:
                if namespace.get(name, UNSET) is not value:
                    return False
            for holder, name, value in self._attributes:
                if getattr(holder, name) is not value:
                    return False
            for check in self._checks:  # A generator would double a short check.
                if not check():
                    return False
        except Exception:  # What could be read before cannot be read now.
            return False
        return True

    def rebind(self, convert: Callable[[Any], Any]) -> list[object]:
        """Converts the values of the variables that were read, and gives those that it replaced."""
        replaced = []
        loose = zip(self._loose_in, self._loose_names, self._loose_values, strict=True)
        for namespace, name, value in chain(self._variables, loose):
            if type(namespace) is dict and (new := convert(value)) is not value:
                namespace[name] = new
                replaced.append(value)
        for holder, name, value in self._attributes:
            if (new := convert(value)) is not value:
                setattr(holder, name, new)
                replaced.append(value)
        return replaced

    def _has_same_entries(self) -> bool:
        return list(map(len, self._collections)) == self._lengths and all(
            map(is_, chain.from_iterable(self._collections), self._entries)
        )

    def _has_same_layouts(self) -> bool:
        referents = gc.get_referents(*self._objects)
        if not _are_equal(referents, self._referents):
            for instance, (kind, own) in zip(self._objects, self._layouts, strict=True):
                if type(instance) is not kind or _dict_of(instance) is not own:
                    return False
            self._referents = referents
        return True

    def _has_same_namespaces(self) -> bool:
        if not all(map(is_, map(getitem, self._loose_in, self._loose_names), self._loose_values)):
            return False
        if _are_equal(self._copies, self._namespaces):
            return True
        for position, namespace in enumerate(self._namespaces):
            if not _are_equal(self._copies[position], namespace):
                now, original = dict(namespace), self._originals[position]
                read = filter(self._is_read[position], now.keys() | original.keys())
                if any(now.get(name, UNSET) is not original.get(name, UNSET) for name in read):
                    return False
                self._originals[position], self._copies[position] = now, _comparable(now)
        return True


def _dict_of(instance: object) -> Mapping[str, Any]:
    has_dict = type(instance).__dictoffset__ != 0
    return object.__getattribute__(instance, "__dict__") if has_dict else _EMPTY


def _equals_only_itself(value: object) -> bool:
    """Whether `==` tells `value` from all that differs from it, as it does not tell 1 from 1.0."""
    kind = type(value)
    return kind.__eq__ is object.__eq__ or kind in (NoneType, str) or issubclass(kind, Symbol)


def _comparable(namespace: dict[str, Any]) -> dict[str, Any]:
    """A copy in which no value does real work in `==`, as an array would."""
    return {
        name: value if type(value) in _QUICK or _equals_only_itself(value) else _ANYTHING
        for name, value in namespace.items()
    }


def _are_equal(copy: object, live: object) -> bool:
    try:
        return copy == live
    except Exception:  # A new value has an `==` of its own.
        return False
