"""The inferred key of a shared body: all that decides its trace, if all of it is immutable."""

from __future__ import annotations

import builtins
import enum
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from stagec.frontend.tracing.classes import RECORD_MAKERS, written_members
from stagec.frontend.tracing.references import facts_of, variables_of
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static, plain_text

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
_SCALARS = frozenset({NoneType, bool, int, str})


class Wrapper:
    """A callable of stagec's that does no more than its parts decide."""

    def _parts(self) -> tuple[object, ...]:
        """What stands for it in a key."""
        raise NotImplementedError


class Doubt(Exception):
    """Something may hold state that a key cannot show."""


def is_plain(tree: trees.Tree) -> bool:
    """Whether every static value in `tree` is immutable, so that sites can share it."""
    statics = (part for part in trees.walk(tree) if isinstance(part, Static))
    return all(static.is_plain or isinstance(static.value, enum.Enum) for static in statics)


def exact_text(value: object) -> str | None:
    """As `plain_text`, but with the sign of a NaN, which `copysign` and `signbit` can show."""
    text = plain_text(value)
    is_negative = isinstance(value, float | np.floating) and math.copysign(1, value) < 0
    return f"-{text}" if text and is_negative else text


def is_library(module: ModuleType) -> bool:
    """Whether `module` is `math` or a part of stagec, whose variables nobody assigns."""
    return module is math or module.__name__.partition(".")[0] == "stagec"


def _is_pure_module(name: object) -> bool:
    return f"{name}.".startswith(_PURE_PACKAGES)


class KeyReader:
    """Reads the key of one site. Its methods raise `Doubt` at what they cannot see through."""

    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def infer(self, fn: object, arguments: trees.Tree) -> Hashable | None:
        """A key that is equal only where `fn` traces alike on like arguments; None in doubt."""
        try:
            classes = [self._argument(part) for part in trees.walk(arguments)]
            return self._root(fn), tuple(classes)
        except (Doubt, RecursionError):
            return None

    def finds_no_change(self) -> bool:
        """Whether all that was read is still as it was, which is certain of immutable things."""
        return True

    def _root(self, fn: object) -> Hashable:
        return self.key(fn)

    def _argument(self, part: trees.Tree) -> Hashable:
        """What the structure of the arguments leaves out: the code of their classes."""
        if isinstance(part, Static) and not part.is_plain:
            if not isinstance(part.value, enum.Enum):
                raise Doubt
            return self.key(part.value)
        if isinstance(part, trees.Branch) and part.cls.__module__ not in RECORD_MAKERS:
            return self._class(part.cls)
        return None

    def key(self, value: Any, attributes: Sequence[str] = ()) -> Hashable:
        """`attributes` are those that the code which refers to `value` reads, of any object."""
        kind: Any = type(value)
        if kind in _SCALARS:
            return kind, value
        if kind is tuple:
            return self._keys(value, attributes)
        if kind is FunctionType:
            return self._function(value)
        if kind is ModuleType:
            return self._module(value, attributes)
        if kind is MethodType:
            return MethodType, self._keys((value.__func__, value.__self__))
        if (text := exact_text(value)) is not None:
            return text
        if isinstance(value, BuiltinFunctionType | type):
            return self._library_callable(value)
        if kind is functools.partial and not vars(value):
            keywords = tuple(value.keywords.items())
            return functools.partial, self._keys((value.func, value.args, keywords))
        if isinstance(value, Wrapper):
            return Wrapper, self._keys(value._parts())
        return self._object(value)

    def _keys(self, values: Iterable[object], attributes: Sequence[str] = ()) -> Hashable:
        return tuple([self.key(value, attributes) for value in values])

    def _is_new(self, value: object) -> bool:
        """Numbers `value`, so that a second reference to it, or a cycle, can name the first."""
        is_new = id(value) not in self._seen
        self._seen.setdefault(id(value), len(self._seen))
        return is_new

    def _module(self, module: ModuleType, attributes: Sequence[str]) -> Hashable:
        if not is_library(module):
            raise Doubt
        # `hasattr` would build an error with its way out for each attribute of other objects.
        variables = vars(module)
        keys = [
            self.key(getattr(module, name), [other for other in attributes if other != name])
            for name in attributes
            if name in variables or name in variables.get("__all__", ())
        ]
        return module, tuple(keys)

    def _function(self, fn: FunctionType) -> Hashable:
        if _is_pure_module(fn.__globals__.get("__name__")):
            return fn
        if not self._is_new(fn):
            return self._seen[id(fn)]
        facts = facts_of(fn.__code__)
        if facts.has_effects or facts.reads_internals:
            raise Doubt
        return fn.__code__, self._keys(variables_of(fn), facts.attributes)

    def _library_callable(self, value: Any) -> Hashable:
        is_math = getattr(value, "__self__", None) is math
        if value in _PURE_BUILTINS or is_math or _is_pure_module(value.__module__):
            return (value,)
        raise Doubt

    def _object(self, value: Any) -> Hashable:
        """The key of an enum member, a named tuple or a frozen dataclass."""
        cls, kind = type(value), trees.kind_of(value)
        if isinstance(value, enum.Enum):
            own = [entry for name, entry in vars(value).items() if not name.startswith("_")]
            return self._class(cls), self._keys((value.name, value.value, *own))
        if (kind == "namedtuple" and not hasattr(value, "__dict__")) or (
            kind == "dataclass" and value.__dataclass_params__.frozen
        ):
            names, entries = trees.contents(value, kind)
            return self._class(cls), tuple(names), self._keys(entries)
        raise Doubt

    def _class(self, cls: type) -> Hashable:
        """A class with the methods and class attributes that its author wrote."""
        if not self._is_new(cls):
            return self._seen[id(cls)]
        return cls, self._keys(written_members(cls, self._written_bases(cls)))

    def _written_bases(self, cls: type) -> list[type]:
        """The bases of `cls`, itself included, whose code has to be read."""
        return [base for base in cls.__mro__ if base.__module__ not in RECORD_MAKERS]
