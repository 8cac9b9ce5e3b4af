"""The names and parameters of the functions that users hand over to be traced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagec.errors import InvalidTypeError


def choose_name(fn: object, name: str | None) -> str:
    """The name of the graph for `fn`: `name` if given, else the function's or its class's."""
    if not callable(fn):
        raise InvalidTypeError(f"a function or another callable is needed, not {fn!r}")
    if name is None:
        while isinstance(fn, functools.partial):
            fn = fn.func
        return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>") or "body"
    if not isinstance(name, str) or not name:
        raise InvalidTypeError(f"a name must be a non-empty str, not {name!r}")
    return name


def _signature_of(fn: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature | None:
    try:
        return inspect.signature(fn, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def positional_parameters(fn: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters of `fn`, or if it has none, of what it wraps."""
    for follow_wrapped in (False, True):
        signature = _signature_of(fn, follow_wrapped)
        parameters = signature.parameters.values() if signature else ()
        if names := [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]:
            return names
    return []


def check_accepts(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuses arguments that do not fit the parameters of `fn`, if it tells them."""
    signature = _signature_of(fn, follow_wrapped=False)
    if signature is None:
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidTypeError(
            f"{choose_name(fn, None)}({', '.join(signature.parameters)}) cannot be traced on "
            f"{len(args)} positional arguments and the keywords {list(kwargs)}: {error}"
        ) from None
