"""Decides which members of objects, classes and modules a walk reads.

It reads those that any code on its way names, on whatever object. That is more than a run of the
code would read, and never less.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stagec.frontend.state.bytecode import Use
from stagec.frontend.state.guards import UNSET

CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
#: Special methods that count only where code asks for them, since they tend to read everything.
TEXT_METHODS = frozenset({"__repr__", "__str__", "__format__"})
COPY_METHODS = frozenset(
    {"__copy__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
)
#: The special methods that neither making nor using an object runs.
_NEVER_RUN = frozenset({"__annotate__", "__annotate_func__", "__del__", "__init_subclass__"})


class Holder(enum.Enum):
    """Whose members a namespace holds, which decides what is read without being named."""

    #: An object or a module of the user's. Reflection, such as `vars(x)`, reads all its members.
    OBJECT = enum.auto()
    #: A dataclass or a `SimpleNamespace`, whose members `==` and `repr` read too.
    RECORD = enum.auto()
    #: An object whose class is a library's, whose code may read any member.
    OPEN_OBJECT = enum.auto()
    #: A function, or a library's module.
    CLOSED_OBJECT = enum.auto()
    #: The user's class of some object, whose special methods Python may run.
    CLASS = enum.auto()
    #: A class of the user's that may be called, so that its constructors run too.
    CALLED_CLASS = enum.auto()
    LIBRARY_CLASS = enum.auto()


_CLASSES = (Holder.CLASS, Holder.CALLED_CLASS, Holder.LIBRARY_CLASS)
#: Those whose members reflection reads.
REFLECTED = (Holder.OBJECT, Holder.RECORD, Holder.CLASS, Holder.CALLED_CLASS)


@dataclass(eq=False, slots=True)
class Namespace:
    """The members of one object, class or module that a walk has met."""

    members: Mapping[str, Any]
    path: str
    holder: Holder
    #: The position of the holder's entry, and whether the user's code names the way to it.
    number: int = 0
    is_direct: bool = True
    #: The members that have been followed.
    read: dict[str, Any] = field(default_factory=dict)
    #: How much of the log of names had been written when the members were last looked at.
    cursor: int = -1


class Names:
    """The attributes that the code of one walk has named so far."""

    def __init__(self, counts_effects: bool) -> None:
        self._counts_effects = counts_effects
        #: Those that the user's code names, and those that a library's code or Python may use.
        self._uses = dict[str, Use]()
        self._library_names: set[str] = set()
        #: Each name again whenever it comes to count for more.
        self._log: list[str] = []
        self._read_in_full: set[Holder] = set()

    def add(self, uses: Mapping[str, Use]) -> None:
        for name, use in uses.items():
            if use > self._uses.get(name, -1):
                self._uses[name] = use
                self._log.append(name)

    def add_library_names(self, names: frozenset[str]) -> None:
        self._log += names - self._library_names
        self._library_names |= names

    def read_all_of(self, holders: Collection[Holder], namespaces: Iterable[Namespace]) -> None:
        """Notes code that reads the members of such holders without naming them."""
        if not self._read_in_full.issuperset(holders):
            self._read_in_full.update(holders)
            for namespace in namespaces:
                namespace.cursor = -1

    def only_stored(self) -> list[str]:
        return [name for name, use in self._uses.items() if use is Use.STORE]

    def is_direct(self, namespace: Namespace, name: str) -> bool:
        return namespace.is_direct and (namespace.holder in _CLASSES or name in self._uses)

    def needing_a_look(self, namespaces: Iterable[Namespace]) -> list[Namespace]:
        """Those that are new, or that have a member which has been named since the last look."""
        log = self._log
        return [
            each
            for each in namespaces
            if each.cursor < 0
            or (each.cursor < len(log) and not each.members.keys().isdisjoint(log[each.cursor :]))
        ]

    def take_newly_read(self, namespace: Namespace) -> dict[str, Any]:
        """The members that have come to be read since the last look."""
        cursor, namespace.cursor = namespace.cursor, len(self._log)
        members = namespace.members
        names = list(members) if cursor < 0 else sorted(members.keys() & self._log[cursor:])
        unread = (name for name in names if name not in namespace.read)
        found = {name: members.get(name, UNSET) for name in unread if self.is_read(namespace, name)}
        namespace.read |= found
        return found

    def is_read(self, namespace: Namespace, name: str) -> bool:
        """Whether the code that the walk has met so far may read this member."""
        holder, value = namespace.holder, namespace.members.get(name, UNSET)
        use = self._uses.get(name)
        if use is Use.READ and name[0] != "_":
            return True
        if type(name) is str and name[:2] == "__" == name[-2:]:
            return self._is_special_read(holder, name, value)
        if use is not None and self.matters(use, value):
            return True
        if holder in self._read_in_full:
            return name != "_abc_impl"
        is_read_by_library = holder is Holder.OPEN_OBJECT and use in (None, Use.STORE)
        return is_read_by_library or name in self._library_names

    def _is_special_read(self, holder: Holder, name: str, value: object) -> bool:
        is_named = name in self._uses or name in self._library_names
        if name in CONSTRUCTORS:
            return holder is Holder.CALLED_CLASS or (holder is Holder.CLASS and is_named)
        if name in COPY_METHODS or name in TEXT_METHODS:
            return holder in _CLASSES and is_named
        if holder not in _CLASSES:
            return name == "__getattr__" or name in self._uses
        is_method = value is UNSET or callable(value) or isinstance(value, classmethod | property)
        return name not in _NEVER_RUN and (is_method or name in self._uses) and name != "__dict__"

    def matters(self, use: Use, value: Any) -> bool:
        """A log or a counter that the code never looks at cannot change what it computes."""
        if use is Use.READ or self._counts_effects:
            return True
        if use is Use.APPEND:
            return type(value) not in (list, set, deque)
        return use is Use.UPDATE and not _is_counter(value)


def _is_counter(value: object) -> bool:
    """Whether `value` is a number, or a dict or a list of numbers."""
    if isinstance(value, dict):
        value = list(value.values())
    counts = value if isinstance(value, list) else [value]
    return all(type(count) in (int, float) for count in counts)
