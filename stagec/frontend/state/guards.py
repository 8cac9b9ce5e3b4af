"""Checks that the state which a walk has read is still there, far more quickly than a new walk.

A deep model has thousands of attributes, and a Python loop over them would cost more than its call.
So containers, objects and dicts are each checked in bulk, by a few calls that run in C. The checks
look closer only where those calls find a difference.
"""

from __future__ import annotations

import gc
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from operator import getitem, is_
from typing import TYPE_CHECKING, Any

#: Stands for a variable that has no value.
UNSET: Any = object()
_NO_MEMBERS: Mapping[str, Any] = {}


class Symbol:
    """An immutable object, such as a layer's parameter, that `==` never confuses with another."""

    __slots__ = ()


class Versioned:
    """An object that counts up a version when it is given another class or `__dict__`.

    All such objects share the version, so one comparison guards them all.
    """

    _layout_version = 0

    if not TYPE_CHECKING:  # A type checker would take it that any attribute may be set.

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name in ("__class__", "__dict__"):
                Versioned._layout_version += 1


def is_same(now: Any, before: Any) -> bool:
    """Whether two values are one object, or numbers or strings of one type and the same bits."""
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is float:
        return struct.pack("d", now) == struct.pack("d", before)
    return type(now) in (int, str) and bool(now == before)


def _all_same(read: Callable[[], Iterator[Any]], before: list[Any]) -> bool:
    """`is_same` for many values. Comparing identities runs in C, and nearly always suffices."""
    return all(map(is_, read(), before)) or all(map(is_same, read(), before))


class Guards:
    """Checks that pass only if a state's key is still the same. They may fail even then.

    Most methods both read a value for the walk, and add a guard that watches it.
    """

    def __init__(self) -> None:
        self._variables: list[tuple[Mapping[Any, Any], Any, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._empty: list[Mapping[str, Any]] = []
        #: An ordered set. A bulk check joins it only when it has something to check.
        self._checks: dict[Callable[[], bool], None] = {}
        self._collections, self._instances, self._dicts = _Collections(), _Instances(), _Dicts()

    def variable(self, namespace: Mapping[Any, Any], name: object) -> Any:
        """Reads an entry of a dict, which may be `UNSET`."""
        self._variables.append((namespace, name, namespace.get(name, UNSET)))
        return self._variables[-1][2]

    def attribute(self, holder: object, name: str) -> Any:
        """Reads an attribute that Python itself keeps, such as a function's code."""
        self._attributes.append((holder, name, getattr(holder, name)))
        return self._attributes[-1][2]

    def probe(self, read: Callable[[], Any]) -> Any:
        """Reads any value, which must stay the same."""
        value = read()
        self.require(lambda: is_same(read(), value))
        return value

    def sequence(self, read: Callable[[], list[Any]]) -> list[Any]:
        """Reads a new list of values, which must stay the same objects."""
        values = read()
        self.require(lambda: len(now := read()) == len(values) and all(map(is_, now, values)))
        return values

    def entries(self, collection: Collection[Any]) -> list[Any]:
        """Reads a list, a set or a view of a dict."""
        self.require(self._collections.hold)
        return self._collections.add(collection)

    def instance(self, instance: object) -> Mapping[str, Any]:
        """Reads an object's `__dict__`, and watches that it keeps that one, and its class."""
        self.require(self._instances.hold)
        return self._instances.add(instance)

    def members(
        self, members: Mapping[str, Any], read: Mapping[str, Any], is_read: Callable[[str], bool]
    ) -> None:
        """Watches the values in `read`, and that no member appears for which `is_read` holds."""
        if type(members) is dict:
            self.require(self._dicts.hold)
            self._dicts.add(members, read, is_read)
        else:
            self.entries(members.keys())
            self._variables += [(members, name, value) for name, value in read.items()]

    def empty(self, members: Mapping[str, Any]) -> None:
        """Watches that a dict stays empty, which is the quickest check of all."""
        self._empty.append(members)

    def require(self, check: Callable[[], bool]) -> None:
        self._checks[check] = None

    def hold(self) -> bool:
        try:
            for namespace, name, value in self._variables:
                if (now := namespace.get(name, UNSET)) is not value and not is_same(now, value):
                    return False
            for holder, name, value in self._attributes:
                if (now := getattr(holder, name)) is not value and not is_same(now, value):
                    return False
            for check in self._checks:
                if not check():
                    return False
        except Exception:  # What could be read before cannot be read now.
            return False
        return not any(self._empty)

    def rebind(self, choose: Callable[[Any, Any], Any]) -> None:
        """Sets each variable that was read to `choose(its value now, its value then)`."""
        for namespace, name, then in chain(self._variables, self._dicts.variables()):
            now = namespace.get(name, UNSET)
            if type(namespace) is dict and (new := choose(now, then)) is not now:
                namespace[name] = new
        for holder, name, then in self._attributes:
            now = getattr(holder, name)
            if (new := choose(now, then)) is not now:
                setattr(holder, name, new)


class _Collections:
    """Lists, sets and views of dicts, which must keep their entries."""

    def __init__(self) -> None:
        self._collections: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._entries: list[object] = []

    def add(self, collection: Collection[Any]) -> list[Any]:
        entries = list(collection)
        self._collections.append(collection)
        self._lengths.append(len(entries))
        self._entries += entries
        return entries

    def hold(self) -> bool:
        if list(map(len, self._collections)) != self._lengths:
            return False
        return _all_same(lambda: chain.from_iterable(self._collections), self._entries)


class _Instances:
    """Objects, which must keep their class and their `__dict__`."""

    def __init__(self) -> None:
        self._instances: list[tuple[object, type, object]] = []
        #: The garbage collector lists the class and the `__dict__` of many objects in one call.
        self._unversioned: list[object] = []
        self._referents: list[object] = []
        self._layout_version = Versioned._layout_version

    def add(self, instance: object) -> Mapping[str, Any]:
        self._instances.append((instance, type(instance), members := _dict_of(instance)))
        if not issubclass(type(instance), Versioned):
            self._unversioned.append(instance)
            self._referents += gc.get_referents(instance)
        return members

    def hold(self) -> bool:
        referents, version = gc.get_referents(*self._unversioned), Versioned._layout_version
        if version != self._layout_version or not _are_equal(referents, self._referents):
            for instance, kind, members in self._instances:
                if type(instance) is not kind or _dict_of(instance) is not members:
                    return False
            self._referents, self._layout_version = referents, version
        return True


def _dict_of(instance: object) -> Mapping[str, Any]:
    has_dict = type(instance).__dictoffset__ != 0
    return object.__getattribute__(instance, "__dict__") if has_dict else _NO_MEMBERS


class _Dicts:
    """The dicts of objects and modules, of which some members are read.

    All are compared with copies in a single `==`, which is quick where values are identical. The
    *loose* values, which `==` could confuse as it does 1 and 1.0, are also compared by identity.
    """

    def __init__(self) -> None:
        self._dicts: list[dict[str, Any]] = []
        self._is_read: list[Callable[[str], bool]] = []
        self._originals: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._loose_in: list[dict[str, Any]] = []
        self._loose_names: list[str] = []
        self._loose: list[object] = []

    def add(
        self, members: dict[str, Any], read: Mapping[str, Any], is_read: Callable[[str], bool]
    ) -> None:
        original = {**members, **read}
        self._dicts.append(members)
        self._is_read.append(is_read)
        self._originals.append(original)
        self._copies.append(_comparable(original))
        for name, value in read.items():
            if _is_loose(value):
                self._loose_in.append(members)
                self._loose_names.append(name)
                self._loose.append(value)

    def variables(self) -> Iterator[tuple[dict[str, Any], str, object]]:
        """Each member that is read, with its dict and the value that it had."""
        for members, original, is_read in zip(
            self._dicts, self._originals, self._is_read, strict=True
        ):
            yield from ((members, name, original[name]) for name in filter(is_read, original))

    def hold(self) -> bool:
        if not _all_same(lambda: map(getitem, self._loose_in, self._loose_names), self._loose):
            return False
        if _are_equal(self._copies, self._dicts):
            return True
        for position, members in enumerate(self._dicts):
            # A dict may differ in members that are not read. It then gets a new copy.
            if not _are_equal(self._copies[position], members):
                now, original = dict(members), self._originals[position]
                read = filter(self._is_read[position], now.keys() | original.keys())
                if not all(is_same(now.get(n, UNSET), original.get(n, UNSET)) for n in read):
                    return False
                self._originals[position], self._copies[position] = now, _comparable(now)
        return True


def _is_loose(value: object) -> bool:
    kind = type(value)
    return not (value is None or kind.__eq__ is object.__eq__ or issubclass(kind, Symbol))


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


def _comparable(members: dict[str, Any]) -> dict[str, Any]:
    """A copy whose `==` is quick. It has a wildcard for each value such as an array."""
    return {
        name: _Anything() if type(value) not in _QUICK and _is_loose(value) else value
        for name, value in members.items()
    }


_QUICK = frozenset({bool, int, float, str, tuple, dict})


def _are_equal(copy: object, live: object) -> bool:
    try:
        return copy == live
    except Exception:  # A new value has an `==` of its own.
        return False
