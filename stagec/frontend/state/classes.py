"""Where the instances of a class keep their state."""

from __future__ import annotations

import dataclasses
import functools
import types
from typing import Any, NamedTuple

from stagec.frontend.state.libraries import Origin, origin_of_class, package_of
from stagec.frontend.state.names import Holder

#: Classes through which a function can have an effect, but get no part of its result.
_SINKS = {
    *("logging.Logger", "logging.LoggerAdapter", "logging.Handler", "_thread.lock"),
    *("_thread.RLock", "threading.Barrier", "threading.Condition", "threading.Semaphore"),
}


class ClassFacts(NamedTuple):
    #: The nearest base that is written in C and holds something, if there is one.
    native_base: type | None
    #: The bases that are written in Python, the class itself first.
    python_bases: tuple[type, ...]
    slots: dict[str, Any]
    holder: Holder
    is_sink: bool


@functools.lru_cache(maxsize=1024)
def facts_of_class(cls: type) -> ClassFacts:
    bases = cls.__mro__[:-1]
    python_bases = tuple(base for base in bases if not _is_native(base))
    native_base = next((base for base in bases if base not in python_bases), None)
    slots = {
        name: member
        for base in reversed(python_bases)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }
    is_namespace = native_base is types.SimpleNamespace
    is_options = any(f"{b.__module__}.{b.__name__}" == "argparse.Namespace" for b in bases)
    is_record = is_namespace or is_options or dataclasses.is_dataclass(cls)
    is_key = is_record and isinstance(cls.__hash__, types.FunctionType)
    is_open = is_key or (not is_options and any(map(_has_library_methods, python_bases)))
    return ClassFacts(
        None if is_namespace else native_base,
        python_bases,
        slots,
        Holder.OPEN_OBJECT if is_open else Holder.RECORD if is_record else Holder.OBJECT,
        any(f"{base.__module__}.{base.__name__}" in _SINKS for base in bases),
    )


def _is_native(cls: type) -> bool:
    """A class that is written in C has constructors or methods that are."""
    owners = {
        types.BuiltinMethodType: "__self__",
        types.MethodDescriptorType: "__objclass__",
        types.WrapperDescriptorType: "__objclass__",
    }
    members = (member for member in vars(cls).values() if type(member) in owners)
    return any(getattr(member, owners[type(member)]) is cls for member in members)


def _has_library_methods(cls: type) -> bool:
    if origin_of_class(cls) is Origin.USER or package_of(cls.__module__) == "stagec":
        return "_called_members" in vars(cls)
    return any(type(member) is types.FunctionType for member in vars(cls).values())
