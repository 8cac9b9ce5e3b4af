"""A digest of an op's code and of all that it refers to, which is the same in every process.

Names of files and numbers of lines are left out. Where something may hold state that the walk
cannot see, there is no digest.
"""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from stagec.extension.purity import IMPURE, home_of, is_pure, is_standard, reads_from_outside
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.classes import keeps_state_in_dict, written_members
from stagec.frontend.tracing.keys import Doubt, Wrapper, exact_text
from stagec.frontend.tracing.references import UNSET, facts_of, variables_of
from stagec.ir.extensions.definition import WAYS
from stagec.ir.extensions.payloads import fields_of, state_of

#: The members whose code decides types and machine code. A host reference is found at binding.
_COMPILED = (
    *(way for way in WAYS if way != "host_reference"),
    *("infer_output_meta", "batch", "family_id", "input_count", "output_count", "elemental_cost"),
)

#: The builtins that reach an attribute without naming it.
_REFLECTIVE = frozenset({"getattr", "hasattr", "dir", "vars", "attrgetter", "methodcaller"})
_MOST_OBJECTS = 20_000


def op_digest(op: Any) -> str | None:
    """Changes with anything that could change the types or the machine code of `op`."""

    def walk(walker: _Walker) -> None:
        walker.note([hasattr(op, way) for way in WAYS])
        walker.visit_all([type(op), *fields_of(op).values()])
        if isinstance(reference := getattr(type(op), "host_reference", None), FunctionType):
            walker.note(_code_digest(reference.__code__), _closed_constants(reference))

    return _digest(walk, _COMPILED)


def class_digest(cls: type) -> str | None:
    """Equal for two classes whose code is."""
    return _digest(lambda walker: walker.visit(cls), dir(cls))


def _digest(walk: Callable[[_Walker], None], attributes: Iterable[str]) -> str | None:
    try:
        walk(walker := _Walker(attributes))
        return walker.finish()
    except (Doubt, RecursionError):
        return None


def _closed_constants(fn: FunctionType) -> list[str | None]:
    """What tells apart the functions that one factory makes."""
    count = 0 if facts_of(fn.__code__).has_effects else len(fn.__closure__ or ())
    return [exact_text(value) for value in variables_of(fn)[:count]]


@functools.lru_cache(maxsize=1024)
def _code_digest(code: CodeType) -> str:
    constants = [_code_digest(c) if type(c) is CodeType else exact_text(c) for c in code.co_consts]
    layout = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    parts = code.co_code, code.co_exceptiontable, code.co_names, constants, layout
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Walker:
    """Hashes objects by content. Of a class or a module, it takes the members that code names."""

    def __init__(self, attributes: Iterable[str]) -> None:
        self._hasher = hashlib.sha256()
        self._attributes = set(attributes)
        self._is_reflective = False
        self._seen: dict[int, tuple[int, object]] = {}
        #: The members of classes and modules that no code has named so far, after their holders.
        self._waiting: list[tuple[int, str, object]] = []

    def note(self, *facts: object) -> None:
        self._hasher.update(ascii(facts).encode())

    def finish(self) -> str:
        while due := [entry for entry in self._waiting if self._is_named(entry[1])]:
            self._waiting = [entry for entry in self._waiting if not self._is_named(entry[1])]
            for holder, name, member in due:
                self.note(holder, name)
                self.visit(member)
        return self._hasher.hexdigest()

    def _is_named(self, name: str) -> bool:
        return self._is_reflective or name in self._attributes or name.startswith("__")

    def visit_all(self, values: Iterable[object]) -> None:
        for value in values:
            self.visit(value)
        self.note("end")

    def visit(self, value: Any) -> None:
        if (text := "unset" if value is UNSET else exact_text(value)) is not None:
            self.note(text)
        elif id(value) in self._seen:
            self.note("again", self._seen[id(value)][0])
        elif len(self._seen) > _MOST_OBJECTS:
            raise Doubt
        else:
            self._seen[id(value)] = len(self._seen), value
            self.note(type(value).__name__)
            self._visit_new(value)

    def _visit_new(self, value: Any) -> None:
        kind = type(value)
        if kind in (tuple, list):
            self.visit_all(value)
        elif kind is dict:
            self.visit_all(part for pair in value.items() for part in pair)
        elif kind is set and (text := exact_text(frozenset(value))):
            self.note(text)
        elif kind is np.ndarray or isinstance(value, np.generic | Tensor):
            self._array(value)
        elif kind is ModuleType:
            self._module(value)
        elif kind is MemberDescriptorType:
            self.note(value.__name__)
        elif kind is MethodType:
            self.visit_all([value.__func__, value.__self__])
        elif kind is functools.partial:
            self.visit_all([value.func, value.args, value.keywords])
        elif kind in (functools.cached_property, staticmethod, classmethod):
            self.visit(value.func if kind is functools.cached_property else value.__func__)
        elif isinstance(value, Wrapper):
            self.visit_all(value._parts())
        elif callable(value) and is_pure(home := home_of(value)) and value.__name__ not in IMPURE:
            self.note(home, value.__name__)
        elif kind is FunctionType:
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            self._instance(value)

    def _array(self, value: Any) -> None:
        if getattr(value, "_traced_value", None) is not None:
            raise Doubt
        array = value._host_memory() if isinstance(value, Tensor) else np.asarray(value)
        if array.dtype.hasobject:
            raise Doubt
        self.note(array.dtype, array.shape)
        self._hasher.update(array.tobytes())

    def _function(self, fn: FunctionType) -> None:
        code, facts = fn.__code__, facts_of(fn.__code__)
        if is_pure(home := fn.__globals__.get("__name__")) and fn.__name__ not in IMPURE:
            self.note(home, code.co_qualname)  # It may be a decorator's, around the user's.
            self.visit_all(variables_of(fn)[: len(code.co_freevars)])
            return
        if reads_from_outside(fn):
            raise Doubt
        self._attributes.update(facts.attributes)
        names = {*facts.globals, *facts.attributes}
        self._is_reflective |= "__dict__" in names or not _REFLECTIVE.isdisjoint(names)
        self.note(_code_digest(code))
        self.visit_all(variables_of(fn))

    def _module(self, module: ModuleType) -> None:
        if is_pure(module.__name__):
            self.note(module.__name__)
        elif is_standard(module.__name__):
            raise Doubt
        else:
            members = sorted(vars(module).items())
            self._wait_for(
                module, [(n, x) for n, x in members if n[:2] != "__" or n == "__getattr__"]
            )

    def _class(self, cls: type) -> None:
        bases = [base for base in cls.__mro__ if not is_pure(home_of(base))]
        if any(is_standard(home_of(base)) for base in bases):
            raise Doubt
        self.note([base.__name__ for base in cls.__mro__])
        self._wait_for(cls, _members(cls, bases))

    def _wait_for(self, holder: object, members: Iterable[tuple[str, object]]) -> None:
        number = self._seen[id(holder)][0]
        self._waiting += [(number, name, member) for name, member in members]

    def _instance(self, value: Any) -> None:
        cls: type = type(value)
        if isinstance(value, enum.Enum):
            self.visit_all([cls, value.name, value.value])
        elif hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):
            self.visit(value.__wrapped__)
        elif hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields"):
            self.visit_all([cls, state_of(value)])
        elif keeps_state_in_dict(cls):
            self.visit_all([cls, vars(value)])
        else:
            raise Doubt


def _is_made_by_dataclass(member: object) -> bool:
    return type(member) is FunctionType and member.__code__.co_qualname.startswith("__create_fn__")


def _members(cls: type, bases: list[type]) -> list[tuple[str, object]]:
    """What the author wrote, with the constructors and the members of an enum."""
    written = written_members(cls, bases)
    for base in bases:
        for name in ("__init__", "__post_init__"):
            member = vars(base).get(name)
            if member is not None and not _is_made_by_dataclass(member):
                written.append((name, member))
    if issubclass(cls, enum.Enum):
        written += [(name, member.value) for name, member in cls.__members__.items()]
    fields = getattr(cls, "__dataclass_fields__", {}).values()
    written += [
        (f.name, (getattr(cls, f.name, None), f.default, f.default_factory)) for f in fields
    ]
    written += getattr(cls, "_field_defaults", {}).items()
    return [(name, member) for name, member in written if name != "_abc_impl"]
