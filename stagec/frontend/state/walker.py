"""Follows references from a function to all the state that can decide what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import EllipsisType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np

from stagec.frontend.state.functions import describe_class, describe_function, describe_module
from stagec.frontend.state.guards import UNSET, Symbol
from stagec.frontend.state.keys import Entry, Identity, Key, exact_text
from stagec.frontend.state.names import Holder
from stagec.frontend.state.objects import (
    describe_array,
    describe_object,
    describe_opaque,
    describe_tensor,
)
from stagec.frontend.state.walk import Policy, State, TooMuchState, Walk, Wrapper
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.types import DeviceRef, ShapedType

_SCALARS = frozenset({NoneType, bool, int, str})
_PLAIN = (
    *(float, complex, bytes, range, slice, frozenset, EllipsisType, type, np.generic, np.dtype),
    *(DType, DeviceRef, ShapedType, dims.Dim),
)
_Rule: TypeAlias = Callable[[Walk, Any, str], Entry]


@dims.by_form
def read_state(roots: Iterable[tuple[str, object]], policy: Policy) -> State:
    """The state that these values lead to. Each comes with its name in messages.

    It raises `TooMuchState` if that is more than the policy's budget.
    """
    walk = Walk(policy)
    for path, value in roots:
        walk.follow(value, path)
    while walk.queue:
        while walk.queue:
            value, path, walk.is_direct = walk.queue.popleft()
            walk.note(_describe(walk, value, path), path, value)
        # The code that was just met may name further members of the objects met so far.
        for namespace, members in walk.names.take_newly_read():
            walk.note(("members", namespace.number, *members), namespace.path, None)
            for name, value in members.items():
                walk.is_direct = walk.names.is_direct(namespace, name)
                walk.follow(value, f"{namespace.path}.{name}")
    walk.state.key = Key(walk.entries, walk.found)
    if policy.is_guarded:
        _guard_members(walk)
    return walk.state


def read_within_budget(roots: Iterable[tuple[str, object]], policy: Policy) -> State | None:
    """As `read_state`, but None if the state is more than the policy's budget."""
    try:
        return read_state(roots, policy)
    except TooMuchState:
        return None


def _describe(walk: Walk, value: Any, path: str) -> Entry:
    """The entry of `value`. What it holds joins the queue."""
    kind: type = type(value)
    if kind in _SCALARS:
        return "plain", kind.__name__, value
    if id(value) in walk.numbers:
        return "again", walk.numbers[id(value)]
    if value is UNSET or value is NotImplemented:
        return ("unset" if value is UNSET else "not implemented",)
    describe, may_be_plain = _rule_for(kind)
    if may_be_plain and (text := exact_text(value)) is not None:
        return "plain", text
    if kind not in (tuple, MethodType, Identity):  # Their own identity has no meaning.
        walk.numbers[id(value)] = len(walk.entries)
    try:
        return describe(walk, value, path)
    except (TooMuchState, MemoryError):
        raise
    except Exception:  # An object's own `__getattr__` or `__iter__` may raise anything.
        return describe_opaque(walk, value, path)


@lru_cache(maxsize=1024)
def _rule_for(kind: type) -> tuple[_Rule, bool]:
    """How to describe a value of this type, and whether `exact_text` may spell it."""
    default = describe_array if hasattr(kind, "__dlpack__") else describe_object
    rule = next((rule for base, rule in _RULES if issubclass(kind, base)), default)
    return rule, issubclass(kind, _PLAIN)


def _method(walk: Walk, method: MethodType, path: str) -> Entry:
    walk.follow(method.__func__, path)
    walk.follow(method.__self__, "self" if path.isidentifier() else f"{path}.__self__")
    return ("method",)


def _wrapper(walk: Walk, wrapper: Wrapper, path: str) -> Entry:
    return "wrapper", type(wrapper).__name__, walk.follow_all(wrapper._parts(), path)


_RULES: list[tuple[type, _Rule]] = [
    (Identity, lambda walk, value, path: ("object", value)),
    (MethodType, _method),
    (FunctionType, describe_function),
    (type, describe_class),
    (ModuleType, describe_module),
    (Wrapper, _wrapper),
    (Symbol, lambda walk, value, path: walk.policy.describe(value)),
    (Tensor, describe_tensor),
]


def _guard_members(walk: Walk) -> None:
    """Guards the members that are read, which are known only at the end of the walk."""
    only_stored = walk.names.only_stored()
    for namespace in walk.names.namespaces:
        members = namespace.members
        if only_stored and type(members) is dict:
            walk.state.stores.append((members, only_stored))
        if namespace.holder is Holder.CLOSED_OBJECT and not members:
            walk.guards.empty(members)  # Most functions have no attributes.
        else:
            walk.guards.members(members, namespace.read, partial(walk.names.is_read, namespace))
