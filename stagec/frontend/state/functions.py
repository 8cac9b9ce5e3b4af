"""Describes the functions, classes and modules that a walk meets, and follows what they lead to."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stagec.frontend.state.bytecode import Chain, CodeFacts, Item, Use, facts_of, names_in
from stagec.frontend.state.guards import UNSET
from stagec.frontend.state.keys import Entry, Identity, exact_text
from stagec.frontend.state.libraries import (
    Origin,
    origin_of,
    origin_of_class,
    origin_of_export,
    package_of,
)
from stagec.frontend.state.names import (
    CONSTRUCTORS,
    COPY_METHODS,
    REFLECTED,
    TEXT_METHODS,
    Holder,
    Namespace,
)
from stagec.frontend.state.walk import Walk
from stagec.ir.dtypes import Array

#: Names that lead from an object to a new one of its class, by its constructor or as a copy.
_MAKERS = ("type", "__class__", "replace", "_replace")
_COPIERS = ("copy", "deepcopy", "dumps")
#: The attributes of an array that do not depend on its elements.
_LAYOUT = ("shape", "dtype", "ndim", "size")
#: Classes whose objects let a function have an effect, but add nothing to its result.
_SINKS = {
    *("logging.Logger", "logging.LoggerAdapter", "logging.Handler", "_thread.lock"),
    *("_thread.RLock", "threading.Barrier", "threading.Condition", "threading.Semaphore"),
}


def describe_function(walk: Walk, fn: FunctionType, path: str) -> Entry:
    """A user's function leads to its defaults, its imports and the variables that it names."""
    origin = origin_of(fn.__globals__)
    if fn.__code__.co_qualname.startswith("__create_fn__"):  # `dataclasses` has written it.
        held = map(contents_of, fn.__closure__ or ())
        walk.follow((fn.__defaults__, fn.__kwdefaults__, *held), path, is_direct=False)
        return "generated", fn.__name__
    if origin is not Origin.USER:
        return _library_function(walk, fn, path, origin)
    walk.open(Namespace(vars(fn), path, Holder.CLOSED_OBJECT))
    code = walk.guards.attribute(fn, "__code__")
    facts = facts_of(code)
    _note_code(walk, code, facts)
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    lengths = [_variable(walk, fn, cells, chain, use) for chain, use in facts.variables.items()]
    walk.follow(walk.guards.attribute(fn, "__defaults__"), f"{path}.__defaults__")
    if code.co_kwonlyargcount:
        walk.follow(walk.guards.attribute(fn, "__kwdefaults__"), f"{path}.__kwdefaults__")
    for name in facts.imports:
        _import(walk, name, fn.__globals__.get("__package__"))
    if any(chain[0] == "globals" for chain in facts.variables):
        walk.open(Namespace(fn.__globals__, "globals()", Holder.OBJECT))
    return "function", code, *lengths


def _note_code(walk: Walk, code: CodeType, facts: CodeFacts) -> None:
    """Notes what the code may do, and which members of any object it may read."""
    walk.state.codes.add(code)
    walk.state.calls_type |= facts.calls_type
    walk.state.has_counters |= Use.UPDATE in (*facts.attributes.values(), *facts.variables.values())
    walk.names.add(facts.attributes)
    if facts.is_reflective:
        walk.names.read_all_of(REFLECTED)
    if facts.reads_records:
        walk.names.read_all_of([Holder.RECORD])
        walk.names.add_library_names(TEXT_METHODS)
    if not names_in(code).isdisjoint(_MAKERS):
        walk.names.add_library_names(CONSTRUCTORS)
    if not names_in(code).isdisjoint(_COPIERS):
        walk.names.add_library_names(COPY_METHODS)


def _variable(
    walk: Walk, fn: FunctionType, cells: Mapping[str, CellType], chain: Chain, use: Use
) -> int:
    """Follows a variable, and returns how many links of `chain` it has taken.

    For `np.pi` or `config["rate"]` it takes them all, and so need not read all of `np` or `config`.
    """
    name, guards = chain[0], walk.guards
    value = contents_of(cells[name]) if name in cells else fn.__globals__.get(name, UNSET)
    if use is Use.STORE:
        walk.state.stores.append((cells.get(name, fn.__globals__), [name]))
    # `super()` puts `__class__` in the closure. The instance leads to that class anyway.
    if not walk.names.matters(use, value) or chain == ("__class__",):
        return 0
    if name not in cells:
        if guards.variable(fn.__globals__, name) is UNSET:
            value = getattr(builtins, name, UNSET)
    elif value is UNSET:
        guards.probe(lambda: contents_of(cells[name]))
    else:
        guards.attribute(cells[name], "cell_contents")

    length, path, uses = 1, name, facts_of(fn.__code__).attributes
    for link in chain[1:]:
        if type(link) is Item and type(value) is dict and use is Use.READ:
            value, path = guards.variable(value, link.key), f"{path}[{link.key!r}]"
        elif type(value) is np.ndarray and link in _LAYOUT:
            value, path = _layout_of(walk, value), f"{path}.{link}"
        elif type(value) is ModuleType and uses.get(link) is Use.READ and _has(walk, value, link):
            value, path = guards.variable(vars(value), link), f"{path}.{link}"
        else:
            break
        length += 1
    walk.follow(value, path)
    return length


def _has(walk: Walk, module: ModuleType, name: str) -> bool:
    """Whether the module has this member. If it is a library's, the walk notes the use."""
    if origin_of(vars(module)) is not Origin.USER:
        getattr(module, name, None)  # A library may import its parts on first use.
        walk.note_library(module.__name__, name)
    return name in vars(module)


def _layout_of(walk: Walk, array: Array) -> object:
    layout = array.shape, array.dtype
    walk.guards.require(lambda: (array.shape, array.dtype) == layout)
    return layout


def _import(walk: Walk, name: str, package: str | None) -> None:
    """`import a.b` binds `a`, and `from a.b import c` takes from `a.b`, so both are followed."""
    name = importlib.util.resolve_name(name, package) if package else name
    for each in (name, package_of(name)):
        module = walk.guards.variable(sys.modules, each)
        walk.state.may_read_outside |= module is UNSET
        walk.follow(module, each)


def _library_function(walk: Walk, fn: FunctionType, path: str, origin: Origin) -> Entry:
    """A library's function is trusted, but it may wrap a user's function or read their objects."""
    code, module = fn.__code__, str(fn.__globals__.get("__name__"))
    walk.note_library(module, code.co_qualname)
    if fn is os.getenv:
        walk.follow(os.environ, "os.environ")
    if origin is Origin.TRUSTED and origin_of_export(fn) is origin:
        walk.note_library(fn.__module__, fn.__name__)
        return "library", Identity(fn, f"{fn.__module__}.{fn.__name__}")
    walk.names.add_library_names(names_in(code) - CONSTRUCTORS)
    if origin is Origin.INSTALLED:
        for name in sorted(names_in(code) & fn.__globals__.keys()):
            if _is_setting_or_helper(fn.__globals__[name], package_of(module)):
                walk.follow(walk.guards.variable(fn.__globals__, name), f"{module}.{name}", False)
    for value in map(contents_of, fn.__closure__ or ()):
        walk.follow(value, path, is_direct=type(value) is FunctionType)
    return "library", Identity(code, code.co_qualname)


def _is_setting_or_helper(value: Any, package: str) -> bool:
    """Whether a global of an installed package is plain data, or a function of that package."""
    if type(value) is FunctionType:
        return package_of(value.__module__) == package
    return exact_text(tuple(value.items()) if type(value) is dict else value) is not None


def contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def describe_class(walk: Walk, cls: type, path: str) -> Entry:
    """A class that the code holds as a value, and so may call."""
    origin = origin_of_class(cls)
    if origin is not Origin.USER:
        walk.note_library(cls.__module__, cls.__qualname__)
    if origin is not Origin.TRUSTED or is_layer_class(cls):
        open_class(walk, cls, is_called=True)
        if origin_of_class(type(cls)) is Origin.USER:
            open_class(walk, type(cls), is_called=False)
        if issubclass(cls, enum.Enum):
            walk.follow(tuple(cls), path)
    name = cls.__name__ if origin is Origin.USER else f"{cls.__module__}.{cls.__qualname__}"
    return "class", Identity(cls, name)


def is_layer_class(cls: type) -> bool:
    """The classes of `stagec.nn` are the only ones of ours whose members users change."""
    return str(cls.__module__).startswith("stagec.nn.")


def _is_ours(cls: type) -> bool:
    return package_of(cls.__module__) == "stagec"


def open_class(walk: Walk, cls: type, is_called: bool) -> None:
    """Notes the members of a class and its bases. `is_called` says if its constructors may run."""
    for base in facts_of_class(cls).python_bases:
        if walk.policy.is_portable and walk.policy.reads_all and _is_ours(base):
            continue  # A digest in a file must outlive this version of stagec.
        if (id(base), is_called) not in walk.open_classes:
            walk.open_classes.add((id(base), is_called))
            # A class of ours lists the members that stagec calls, as it does an extension op's.
            walk.names.add(dict.fromkeys(vars(base).get("_called_members", ()), Use.READ))
            holder = Holder.CALLED_CLASS if is_called else Holder.CLASS
            holder = holder if origin_of_class(base) is Origin.USER else Holder.LIBRARY_CLASS
            walk.open(Namespace(vars(base), base.__name__, holder))


def describe_module(walk: Walk, module: ModuleType, path: str) -> Entry:
    """A module that the code holds as a value, so that it may read any attribute that it names."""
    is_users = origin_of(vars(module)) is Origin.USER
    if not is_users:
        walk.note_library(module.__name__)
    walk.open(Namespace(vars(module), path, Holder.OBJECT if is_users else Holder.CLOSED_OBJECT))
    open_class(walk, type(module), is_called=False)
    return "module", Identity(module, "module" if is_users else module.__name__)


class ClassFacts(NamedTuple):
    """Where the instances of a class keep their state."""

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
    names = {f"{base.__module__}.{base.__name__}" for base in bases}
    is_namespace, is_options = native_base is SimpleNamespace, "argparse.Namespace" in names
    is_record = is_namespace or is_options or dataclasses.is_dataclass(cls)
    is_hashed_by_fields = is_record and isinstance(cls.__hash__, FunctionType)
    if is_hashed_by_fields or (not is_options and any(map(_has_library_methods, python_bases))):
        holder = Holder.OPEN_OBJECT
    else:
        holder = Holder.RECORD if is_record else Holder.OBJECT
    is_sink = not names.isdisjoint(_SINKS)
    return ClassFacts(None if is_namespace else native_base, python_bases, slots, holder, is_sink)


def _is_native(cls: type) -> bool:
    """Whether a class is written in C, which shows in its own constructors and methods."""
    owners = {
        types.BuiltinMethodType: "__self__",
        types.MethodDescriptorType: "__objclass__",
        types.WrapperDescriptorType: "__objclass__",
    }
    members = (member for member in vars(cls).values() if type(member) in owners)
    return any(getattr(member, owners[type(member)]) is cls for member in members)


def _has_library_methods(cls: type) -> bool:
    if origin_of_class(cls) is Origin.USER or _is_ours(cls):
        return "_called_members" in vars(cls)
    return any(type(member) is FunctionType for member in vars(cls).values())
