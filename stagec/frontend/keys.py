"""The inferred key of a shared body: all that decides its trace, if all of it is immutable."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from stagec.frontend.references import facts_of, variables_of
from stagec.runtime import trees
from stagec.runtime.statics import Static, plain_text

#: The builtins whose results depend on their arguments alone.
_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in """
        abs all any bool callable dict divmod enumerate filter float frozenset int isinstance iter
        len list map max min next pow range reversed round set slice sorted str sum tuple zip
        AssertionError IndexError KeyError NotImplementedError RuntimeError TypeError ValueError
    """.split()  # noqa: SIM905
)
#: The parts of stagec whose functions and classes keep no state that a trace could see.
_PURE_PACKAGES = ("stagec.functional.", "stagec.frontend.", "stagec.ir.", "stagec.errors.")
#: The modules that write the methods of dataclasses, named tuples and enums.
_RECORD_MAKERS = ("builtins", "collections", "dataclasses", "enum", "reprlib", "typing")
_TEMPLATE_METHODS = frozenset(
    f"__{name}__" for name in ("new", "init", "repr", "eq", "hash", "setattr", "delattr")
)


class Wrapper:
    """A callable of stagec's that does no more than its parts decide."""

    def parts(self) -> tuple[object, ...]:
        raise NotImplementedError


class _Doubt(Exception):
    """Something may be mutable."""


def infer_key(fn: object, arguments: trees.Tree) -> Hashable | None:
    """A key that is equal only where `fn` gives equal traces for like arguments; None in doubt."""
    walk = _Walk()
    try:
        classes = [walk.argument(part) for part in trees.walk(arguments)]
        return walk.key(fn), tuple(classes)
    except (_Doubt, RecursionError):
        return None


def is_plain(tree: trees.Tree) -> bool:
    """Whether every static value in `tree` is immutable, so that sites can share it."""
    statics = (part for part in trees.walk(tree) if isinstance(part, Static))
    return all(static.is_plain or isinstance(static.value, enum.Enum) for static in statics)


def _is_pure_module(name: object) -> bool:
    return f"{name}.".startswith(_PURE_PACKAGES)


class _Walk:
    """Turns objects into keys, and raises `_Doubt` at any that is not known to be immutable."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def argument(self, part: trees.Tree) -> Hashable:
        """What the structure of the arguments leaves out: the code of their classes."""
        if isinstance(part, Static) and not part.is_plain:
            if not isinstance(part.value, enum.Enum):
                raise _Doubt
            return self.key(part.value)
        if isinstance(part, trees.Branch) and part.cls.__module__ not in _RECORD_MAKERS:
            return self._record_class(part.cls)
        return None

    def key(self, value: Any, attributes: Sequence[str] = ()) -> Hashable:
        """`attributes` are those that the code which refers to `value` reads, of any object."""
        if (text := plain_text(value)) is not None:
            return text
        if type(value) is tuple:
            return self._keys(value, attributes)
        if isinstance(value, ModuleType):
            return self._module(value, attributes)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, BuiltinFunctionType | type):
            return self._library_callable(value)
        if isinstance(value, MethodType):
            return MethodType, self._keys((value.__func__, value.__self__))
        if type(value) is functools.partial and not vars(value):
            keywords = tuple(value.keywords.items())
            return functools.partial, self._keys((value.func, value.args, keywords))
        if isinstance(value, Wrapper):
            return Wrapper, self._keys(value.parts())
        return self._record(value)

    def _keys(self, values: Iterable[object], attributes: Sequence[str] = ()) -> Hashable:
        return tuple([self.key(value, attributes) for value in values])

    def _is_new(self, value: object) -> bool:
        """Numbers `value`, so that a second reference to it, or a cycle, can name the first."""
        is_new = id(value) not in self._seen
        self._seen.setdefault(id(value), len(self._seen))
        return is_new

    def _module(self, module: ModuleType, attributes: Sequence[str]) -> Hashable:
        if module is not math and module.__name__.partition(".")[0] != "stagec":
            raise _Doubt
        keys = [
            self.key(getattr(module, name), [other for other in attributes if other != name])
            for name in attributes
            if hasattr(module, name)
        ]
        return module, tuple(keys)

    def _function(self, fn: FunctionType) -> Hashable:
        if _is_pure_module(fn.__globals__.get("__name__")):
            return fn
        if not self._is_new(fn):
            return self._seen[id(fn)]
        facts = facts_of(fn.__code__)
        reads_internals = any(name.startswith("__") for name in facts.attributes)
        if facts.has_effects or reads_internals:
            raise _Doubt
        return fn.__code__, self._keys(variables_of(fn), facts.attributes)

    def _library_callable(self, value: Any) -> Hashable:
        is_math = getattr(value, "__self__", None) is math
        if value in _PURE_BUILTINS or is_math or _is_pure_module(value.__module__):
            return (value,)
        raise _Doubt

    def _record(self, value: Any) -> Hashable:
        """The key of an enum member, a named tuple or a frozen dataclass."""
        kind = trees.kind_of(value)
        if isinstance(value, enum.Enum):
            own = [entry for name, entry in vars(value).items() if not name.startswith("_")]
            return self._record_class(type(value)), self._keys((value.name, value.value, *own))
        if (kind == "namedtuple" and not hasattr(value, "__dict__")) or (
            kind == "dataclass" and value.__dataclass_params__.frozen
        ):
            names, entries = trees.contents(value, kind)
            return self._record_class(type(value)), tuple(names), self._keys(entries)
        raise _Doubt

    def _record_class(self, cls: type) -> Hashable:
        """A class with the methods and class attributes that its author wrote."""
        if not self._is_new(cls):
            return self._seen[id(cls)]
        fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
        members = [
            (name, _unwrapped(member))
            for base in cls.__mro__
            if base.__module__ not in _RECORD_MAKERS
            for name, member in vars(base).items()
            if name not in fields and not isinstance(member, cls)
        ]
        return cls, self._keys(pair for pair in members if not _is_generated(*pair))


def _unwrapped(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _is_generated(name: str, member: object) -> bool:
    """Whether Python put this member into a record's class."""
    if isinstance(member, FunctionType):
        is_from_template = member.__code__.co_filename == "<string>" and name in _TEMPLATE_METHODS
        return is_from_template or member.__globals__.get("__name__") in _RECORD_MAKERS
    if name.startswith("__"):
        return name.endswith("__") and not callable(member)
    is_enum_bookkeeping = name.startswith("_") and name.endswith("_")
    is_tuple_bookkeeping = name in ("_fields", "_field_defaults")
    return is_enum_bookkeeping or is_tuple_bookkeeping or type(member).__name__ == "_tuplegetter"
