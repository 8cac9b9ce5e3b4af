"""Keys for code that reads mutable objects, as the methods of a module do.

The key is the present state of all that the code can reach, so equal keys give equal traces. A
trace may stand in for later calls only if it left that state as it was: otherwise they have an
effect too.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from enum import Enum
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from stagec.frontend.tracing.classes import keeps_state_in_dict
from stagec.frontend.tracing.keys import Doubt, KeyReader, is_library
from stagec.frontend.tracing.references import facts_of

#: Reading more entries of containers than this would cost more than tracing.
_MOST_ENTRIES = 4000


class StateReader(KeyReader):
    """Also reads lists, dicts, sets, ordinary objects and users' Python modules."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: list[tuple[Collection[Any], list[Any]]] = []
        self._entries_left = _MOST_ENTRIES
        #: The names of the attributes that any code reads or writes, of any object.
        self._attributes: dict[str, None] = {}
        self._user_modules: list[ModuleType] = []

    def finds_no_change(self) -> bool:
        pairs = ((_entries(container), before) for container, before in self._watched)
        return all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in pairs)

    def _root(self, fn: object) -> Hashable:
        return self.key(fn), self._module_variables()

    def _watch(self, container: Collection[Any]) -> list[Any]:
        self._entries_left -= len(container)
        if self._entries_left < 0:
            raise Doubt
        self._watched.append((container, _entries(container)))
        return self._watched[-1][1]

    def _object(self, value: Any) -> Hashable:
        kind: Any = type(value)
        is_container = kind in (list, dict, set)
        if not is_container and not keeps_state_in_dict(kind):
            if isinstance(value, Enum):
                self._watch(vars(value))
            return super()._object(value)
        if kind.__module__.startswith("stagec."):
            raise Doubt
        if not self._is_new(value):
            return self._seen[id(value)]
        if is_container:
            return kind, self._keys(self._watch(value))
        return kind if kind is SimpleNamespace else self._class(kind), self._variables(vars(value))

    def _variables(self, variables: Mapping[str, object]) -> Hashable:
        self._watch(variables)
        return tuple(variables), self._keys(variables.values())

    def _function(self, fn: FunctionType) -> Hashable:
        key = super()._function(fn)
        if isinstance(key, tuple):  # Its code was read just now.
            self._attributes |= dict.fromkeys(facts_of(fn.__code__).attributes)
            self._watch(vars(fn))
        return key

    def _written_bases(self, cls: type) -> list[type]:
        bases = super()._written_bases(cls)
        bases = [base for base in bases if not base.__module__.startswith("stagec.")]
        for base in bases:
            self._watch(vars(base))
        return bases

    def _module(self, module: ModuleType, attributes: Sequence[str]) -> Hashable:
        if is_library(module) or "__getattr__" in vars(module):
            return super()._module(module, attributes)
        if self._is_new(module):
            self._watch(vars(module))
            self._user_modules.append(module)
        return module

    def _module_variables(self) -> Hashable:
        """The variables of users' modules that any code names, as a module may be passed around."""
        keys: dict[tuple[ModuleType, str], Hashable] = {}
        while unread := [
            (module, name)
            for module in self._user_modules
            for name in self._attributes
            if name in vars(module) and (module, name) not in keys
        ]:
            keys |= {(module, name): self.key(vars(module)[name]) for module, name in unread}
        if self._user_modules and not self._attributes.keys().isdisjoint(("format", "format_map")):
            raise Doubt  # A format string reads attributes that no code names.
        return tuple(keys.items())


def _entries(container: Collection[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)
