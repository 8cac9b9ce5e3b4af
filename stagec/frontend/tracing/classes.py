"""What the author of a class wrote into it, and whether its instances hide any state."""

from __future__ import annotations

import dataclasses
from enum import Enum
from functools import lru_cache
from types import FunctionType, SimpleNamespace

#: The modules that write the methods of dataclasses, named tuples and enums.
RECORD_MAKERS = ("builtins", "collections", "dataclasses", "enum", "reprlib", "typing")
_TEMPLATE_METHODS = frozenset(
    f"__{name}__" for name in ("new", "init", "repr", "eq", "hash", "setattr", "delattr")
)
_CONSTRUCTORS = ("__init__", "__post_init__")


class _Ordinary:
    """A class whose instances hold nothing but their `__dict__`."""


@lru_cache(maxsize=256)
def keeps_state_in_dict(cls: type) -> bool:
    """Whether `vars()` shows all that an instance of `cls` holds."""
    is_ordinary = cls.__basicsize__ == _Ordinary.__basicsize__ and not _has_own_new(cls)
    return cls is SimpleNamespace or (is_ordinary and cls.__dictoffset__ != 0)


def _has_own_new(cls: type) -> bool:
    return any("__new__" in vars(base) for base in cls.__mro__[:-1])


def written_members(cls: type, bases: list[type]) -> list[tuple[str, object]]:
    """The methods and class attributes in `bases` that an instance of `cls` can get to run."""
    is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    fields = {field.name for field in dataclasses.fields(cls)} if is_frozen else ()
    members = [
        (name, member)
        for base in bases
        for name, member in vars(base).items()
        if name not in fields and not (isinstance(member, cls) and isinstance(member, Enum))
    ]
    can_construct = any(isinstance(member, classmethod) for _, member in members)
    return [
        (name, _unwrapped(member))
        for name, member in members
        if not _is_generated(cls, name, member) and (can_construct or name not in _CONSTRUCTORS)
    ]


def _unwrapped(member: object) -> object:
    if isinstance(member, property):
        return member.fget, member.fset, member.fdel
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _is_generated(cls: type, name: str, member: object) -> bool:
    """Whether Python put this member into a record's class."""
    if isinstance(member, property):
        return False
    member = _unwrapped(member)
    if isinstance(member, FunctionType):
        is_from_template = member.__code__.co_filename == "<string>" and name in _TEMPLATE_METHODS
        return is_from_template or member.__globals__.get("__name__") in RECORD_MAKERS
    if name.startswith("__"):
        return name.endswith("__") and not callable(member)
    is_enum_bookkeeping = issubclass(cls, Enum) and name.startswith("_") and name.endswith("_")
    is_tuple_bookkeeping = issubclass(cls, tuple) and name in ("_fields", "_field_defaults")
    return is_enum_bookkeeping or is_tuple_bookkeeping or type(member).__name__ == "_tuplegetter"
