"""The two meanings that `==` and `hash` have for dims.

In a user's traced function, `==` compares *values*: whether two sizes are equal at the call, which
may not be known yet. In the compiler it compares *forms*: whether they are the same expression. So
each entry to stagec that handles dims is marked `by_form`, and calls a user's function `by_value`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from stagec.errors import CaptureError

P = ParamSpec("P")
R = TypeVar("R")

_compares_values = ContextVar("stagec.compares_values", default=False)

#: Whether the code that this thread runs is a user's traced function.
compares_values = _compares_values.get


def by_value(fn: Callable[P, R]) -> Callable[P, R]:
    """A user's function, such that it compares dims by their values at the call."""
    return _comparing(fn, values=True)


def by_form(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that compares dims by their canonical forms, whoever calls it."""
    return functools.wraps(fn)(_comparing(fn, values=False))


def _comparing(fn: Callable[P, R], values: bool) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if compares_values() is values:
            return fn(*args, **kwargs)
        try:
            _compares_values.set(values)
            return fn(*args, **kwargs)
        finally:
            _compares_values.set(not values)

    return call


def check_hashable(number: object) -> None:
    """Refuses a symbolic number as a user's key, since a lookup would miss keys that it equals."""
    if compares_values():
        raise CaptureError(
            f"`{number}` is known only at the call, so no set or dict can tell which key it "
            "equals; compare it with == in F.cond or F.where, use str() of it as the key, or "
            "stage with fixed sizes"
        )
