"""Describes the containers, arrays and other objects that a walk meets, and follows their parts."""

from __future__ import annotations

import contextvars
import functools
import gc
import io
import itertools
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from stagec.frontend.state.functions import facts_of_class, is_layer_class, open_class
from stagec.frontend.state.guards import UNSET
from stagec.frontend.state.keys import Entry, Identity, exact_text
from stagec.frontend.state.libraries import Origin, origin_of, origin_of_export, package_of
from stagec.frontend.state.names import CONSTRUCTORS, REFLECTED, Holder, Namespace
from stagec.frontend.state.walk import Walk
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import Snapshot
from stagec.ir.dtypes import Array
from stagec.runtime.weights.checks import as_array

#: Builtins whose calls a later site of a shared body would have to repeat.
_EFFECTS = (print, id, breakpoint)
#: Types that do no more than hold the objects which the garbage collector sees in them.
_HOLDERS: tuple[type, ...] = (
    *(classmethod, staticmethod, property, slice, functools.partial, np.ufunc),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(types.GenericAlias, types.UnionType, type({}.keys()), type({}.values()), type({}.items())),
)
#: What Python puts into a class to give access to its instances.
_DESCRIPTORS = (
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(namedtuple("Single", "field"))["field"]),
)


def describe_object(walk: Walk, value: Any, path: str) -> Entry:
    kind: type = type(value)
    facts = facts_of_class(kind)
    if facts.is_sink or (issubclass(kind, io.IOBase) and (value.closed or value.writable())):
        walk.state.has_effects = walk.state.may_read_outside = True
        level = getattr(value, "getEffectiveLevel", lambda: None)  # Code may branch on a logger's.
        return "sink", walk.guards.probe(level)
    if package_of(kind.__module__) == "pathlib" and issubclass(kind, os.PathLike):
        walk.state.may_read_outside = True
        return "path", os.fspath(value)  # Its attributes are caches, which fill as it is used.
    if package_of(kind.__module__) == "stagec" and not is_layer_class(kind):
        return "object", Identity(value)
    base = facts.native_base
    if base and callable(value) and origin_of_export(value) not in (None, Origin.USER):
        module = getattr(value, "__module__", "numpy")
        walk.note_library(module, value.__name__)
        walk.state.has_effects |= value in _EFFECTS
        walk.state.calls_id |= value is id
        return "library", Identity(value, f"{module}.{value.__name__}")

    contents = () if base is None else _native_contents(walk, value, base, path)
    if facts.python_bases or facts.holder is Holder.RECORD:
        open_class(walk, kind, is_called=False)
        if base is not threading.local:
            walk.open(Namespace(walk.guards.instance(value), path, facts.holder))
        if facts.slots:
            walk.open(Namespace(_Slots(value, facts.slots), path, facts.holder))
    return "instance", Identity(kind, kind.__name__), *contents


def _native_contents(walk: Walk, value: Any, base: Any, path: str) -> Entry:
    """What an object holds through `base`, its base class that is written in C."""
    if value is sys.modules:
        return _users_modules(walk)
    if base in (dict, OrderedDict, defaultdict):
        return _mapping(walk, value, base, path)
    if base in (tuple, list, set, frozenset, deque):
        return _collection(walk, value, base, path)
    if base in (int, float, complex, str, bytes):
        return (base.__repr__(value),)
    if base in _DESCRIPTORS:
        return (getattr(value, "__name__", None),)
    if base in _HOLDERS:
        return _holder(walk, value, path)
    if base in (contextvars.ContextVar, threading.local, weakref.ReferenceType):
        walk.state.may_read_outside = True
        walk.follow(walk.guards.probe(functools.partial(_held_by, value)), path)
        return ()
    if base is types.GeneratorType or base is itertools.count or issubclass(base, io.IOBase):
        return _stream(walk, value)
    if callable(value) and hasattr(value, "__wrapped__"):
        return _decorated(walk, value, path)
    return _pickled(walk, value, path)


def _mapping(walk: Walk, mapping: Any, base: Any, path: str) -> Entry:
    walk.spend(base.__len__(mapping))
    keys = walk.guards.entries(base.keys(mapping))
    values = walk.guards.entries(base.values(mapping))
    walk.follow_all(keys, f"{path}.keys()")
    for key, value in zip(keys, values, strict=True):
        walk.follow(value, f"{path}[{key!r}]" if type(key) in (int, str) else f"{path}[...]")
    if base is defaultdict:
        walk.follow(walk.guards.attribute(mapping, "default_factory"), path)
    return (len(keys),)


def _users_modules(walk: Walk) -> Entry:
    """Follows only the user's entries of `sys.modules`, as all would lead into every library."""
    own = [
        name
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and origin_of(vars(module)) is Origin.USER
    ]
    for name in own:
        walk.follow(walk.guards.variable(sys.modules, name), name, is_direct=False)
    return tuple(own)


def _collection(walk: Walk, collection: Any, base: Any, path: str) -> Entry:
    walk.spend(base.__len__(collection))
    is_fixed = base in (tuple, frozenset)
    entries = list(base.__iter__(collection)) if is_fixed else walk.guards.entries(collection)
    if base is set and (text := exact_text(frozenset(entries))):
        return (text,)  # Its order differs between processes.
    for position, entry in enumerate(entries):
        walk.follow(entry, f"{path}[{position}]")
    return (len(entries),)


def _holder(walk: Walk, value: Any, path: str) -> Entry:
    kind = type(value)
    if kind in (operator.attrgetter, operator.methodcaller):
        walk.names.read_all_of(REFLECTED)
    elif kind is classmethod:
        walk.names.add_library_names(CONSTRUCTORS)
    walk.state.may_read_outside |= kind is np.ufunc
    held = [each for each in gc.get_referents(value) if each is not kind]
    return getattr(value, "__name__", None), walk.follow_all(held, path)


def _held_by(holder: Any) -> object:
    """The value that a context variable, a thread's storage or a weak reference has here."""
    if isinstance(holder, contextvars.ContextVar):
        try:
            return holder.get()
        except LookupError:
            return UNSET
    return vars(holder) if isinstance(holder, threading.local) else holder()


def _decorated(walk: Walk, value: Any, path: str) -> Entry:
    """Follows what a wrapper wraps, and the results that `functools.cache` has kept for it."""
    walk.follow(value.__wrapped__, path)
    is_users = origin_of(getattr(value.__wrapped__, "__globals__", {})) is Origin.USER
    if walk.policy.is_portable or not (is_users and hasattr(value, "cache_clear")):
        return ()
    held = walk.guards.sequence(functools.partial(gc.get_referents, value))
    kept = [each for each in held if not isinstance(each, type) and each is not vars(value)]
    return (walk.follow_all(kept, f"the cache of {path}", is_direct=False),)


def _stream(walk: Walk, stream: Any) -> Entry:
    """A generator, a counter or a file, none of which has a pickle to show its position."""
    walk.state.may_read_outside = True
    if hasattr(stream, "gi_frame"):
        walk.state.generators.add(stream.gi_frame)
    else:
        position = stream.tell if isinstance(stream, io.IOBase) else stream.__repr__
        position()  # A pipe has none, and so is opaque.
        walk.state.streams.append(position)
    return (Identity(stream),)


def _pickled(walk: Walk, value: object, path: str) -> Entry:
    """Any other object that is written in C shows what it holds only through its pickle."""
    kind = type(value)
    walk.state.may_read_outside = True
    try:
        pickled = pickle.dumps(value)
    except Exception:
        return describe_opaque(walk, value, path)
    walk.spend(len(pickled) >> 10)
    if hasattr(kind, "__next__") or "random" in kind.__module__ or kind.__name__ == "Generator":
        walk.state.streams.append(functools.partial(pickle.dumps, value))
        return ()
    walk.guards.require(lambda: pickle.dumps(value) == pickled)
    return (pickled,)


def describe_opaque(walk: Walk, value: object, path: str) -> Entry:
    """An object that cannot be read at all, of which only the identity is known."""
    walk.state.may_read_outside = True
    if walk.is_direct:
        walk.state.opaque[path] = value
    return "object", Identity(value)


class _Slots(Mapping[str, Any]):
    """The `__slots__` of an object that are set now."""

    def __init__(self, instance: object, slots: Mapping[str, Any]) -> None:
        self._instance, self._slots = instance, slots

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._instance)
        except AttributeError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_jax(array: object) -> bool:
    """Whether `array` is one of JAX's, which are the only arrays that never change."""
    return package_of(type(array).__module__) in ("jax", "jaxlib")


def describe_tensor(walk: Walk, tensor: Tensor, path: str) -> Entry:
    if values := tensor._traced_values():
        walk.state.traced.append(tensor)
        return "traced", *map(Identity, values)
    walk.state.arrays.append((path, tensor))
    if tensor.is_shared or walk.policy.is_portable:
        return _elements(walk, tensor._host_memory, path)
    version = tensor._version
    walk.guards.require(lambda: tensor._version == version)
    return "array", Identity(tensor), version


def describe_array(walk: Walk, array: Any, path: str) -> Entry:
    if is_jax(array) and not walk.policy.is_portable:
        return "array", Identity(array)
    if not isinstance(array, np.ndarray):
        try:
            return _elements(walk, functools.partial(as_array, path, array), path)
        except (TypeError, ValueError):  # It does not give its memory away.
            return describe_object(walk, array, path)
    if array.dtype.hasobject:
        elements = walk.guards.sequence(lambda: list(array.flat))
        return "objects", array.shape, walk.follow_all(elements, path)
    if type(array) is not np.ndarray:  # It may hold more, as a masked array does.
        walk.open(Namespace(getattr(array, "__dict__", {}), path, Holder.OPEN_OBJECT))
    return _elements(walk, functools.partial(np.asarray, array), path)


def _elements(walk: Walk, read: Callable[[], Array], path: str) -> Entry:
    """Nothing tells when an array is written, so each check compares all of it."""
    array = read()
    walk.state.arrays.append((path, array))
    walk.spend(array.nbytes >> 10)
    snapshot = Snapshot.of(array)
    walk.guards.require(lambda: snapshot.matches(read()))
    return "array", snapshot
