"""Checks, far more quickly than a walk, that the state which a walk has read is still there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import is_
from typing import Any

from stagec.frontend.state.bulk import UNSET, Dicts, Entries, Layouts, is_same


class Guards:
    """What must hold for a state's key to be the same. A guard may fail although it is."""

    def __init__(self) -> None:
        self._variables: list[tuple[Mapping[Any, Any], Any, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._empty: list[Mapping[str, Any]] = []
        #: Only those that have something to check, each once.
        self._checks: dict[Callable[[], bool], None] = {}
        self._entries, self._layouts, self._dicts = Entries(), Layouts(), Dicts()

    def variable(self, namespace: Mapping[Any, Any], name: object) -> Any:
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
        self.require(lambda: read() is value)
        return value

    def sequence(self, read: Callable[[], list[Any]]) -> list[Any]:
        """Reads a new list of values, which must stay the same objects."""
        values = read()
        self.require(lambda: len(now := read()) == len(values) and all(map(is_, now, values)))
        return values

    def entries(self, collection: Collection[Any]) -> list[Any]:
        """Reads a list, a set or a view of a dict."""
        self.require(self._entries.hold)
        return self._entries.add(collection)

    def instance(self, instance: object) -> Mapping[str, Any]:
        """Reads an object's `__dict__`, and watches that it keeps that one, and its class."""
        self.require(self._layouts.hold)
        return self._layouts.add(instance)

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
