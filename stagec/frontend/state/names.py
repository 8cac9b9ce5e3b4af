"""Decides which members of objects, classes and modules a walk reads.

The walk cannot tell which object a line such as `x.scale` refers to. So it reads `scale` of every
object that it meets. That may be more than a run of the code would read, but is never less.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Collection, Iterator, Mapping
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
#: The holders whose members reflection reads.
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


class Names:
    """The attributes that the code of one walk has named so far, and the namespaces it has met."""

    def __init__(self, counts_effects: bool) -> None:
        self._counts_effects = counts_effects
        #: The attributes that the user's code names, and those that a library or Python may use.
        self._uses = dict[str, Use]()
        self._library_names: set[str] = set()
        self.namespaces: list[Namespace] = []
        #: The names that are new since `take_newly_read`, and how many namespaces that has seen.
        self._new_names: set[str] = set()
        self._seen = 0
        self._read_in_full: set[Holder] = set()

    def add(self, uses: Mapping[str, Use]) -> None:
        for name, use in uses.items():
            if use > self._uses.get(name, -1):
                self._uses[name] = use
                self._new_names.add(name)

    def add_library_names(self, names: frozenset[str]) -> None:
        self._new_names |= names - self._library_names
        self._library_names |= names

    def read_all_of(self, holders: Collection[Holder]) -> None:
        """Notes code that reads the members of such holders without naming them."""
        if not self._read_in_full.issuperset(holders):
            self._read_in_full.update(holders)
            self._seen = 0

    def only_stored(self) -> list[str]:
        return [name for name, use in self._uses.items() if use is Use.STORE]

    def is_direct(self, namespace: Namespace, name: str) -> bool:
        return namespace.is_direct and (namespace.holder in _CLASSES or name in self._uses)

    def take_newly_read(self) -> Iterator[tuple[Namespace, dict[str, Any]]]:
        """Each namespace with members that have come to be read since the last call, and those."""
        new_names, self._new_names = self._new_names, set()
        seen, self._seen = self._seen, len(self.namespaces)
        for position, namespace in enumerate(self.namespaces):
            members = namespace.members
            if position < seen and members.keys().isdisjoint(new_names):
                continue
            names = sorted(members.keys() & new_names) if position < seen else list(members)
            unread = (name for name in names if name not in namespace.read)
            if found := {n: members.get(n, UNSET) for n in unread if self.is_read(namespace, n)}:
                namespace.read |= found
                yield namespace, found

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
        """Whether `value` can change a result. A log or a counter that is never read cannot."""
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
