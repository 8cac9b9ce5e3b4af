"""Passes on what an op's own code raises, with the family named."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from stagec.errors import ExtensionError, InternalError, Location, StagecError, user_location


@contextmanager
def blaming(family: str, method: str, location: Location | None = None) -> Iterator[None]:
    """Raises an `ExtensionError` in place of any exception, and of that exception's class too."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StagecError):
            reason, location = error.message, location or error.location
        else:
            reason = f"{type(error).__name__}: {error}"
        blamed = _error_like(type(error), f"{method} of {family!r} failed: {reason}", location)
        blamed.__dict__ = {**vars(error), **vars(blamed)}
        raise blamed from error


def _error_like(kind: type, message: str, location: Location | None) -> ExtensionError:
    try:
        return _joined(kind)(message, location)
    except TypeError:  # The class cannot be derived from, or be made without its own arguments.
        return ExtensionError(message, location)


@lru_cache(maxsize=64)
def _joined(kind: type[Exception]) -> type[ExtensionError]:
    if issubclass(kind, ExtensionError):
        return kind
    if kind is InternalError:  # The builder raises it, but the fault is the op's.
        return ExtensionError

    def initialize(self: ExtensionError, message: str, location: Location | None = None) -> None:
        self.args, self.message, self.location = (message,), message, location or user_location()

    def reduce(self: ExtensionError) -> tuple[Any, ...]:
        return _error_like, (kind, self.message, self.location)

    members = {"__init__": initialize, "__reduce__": reduce, "__module__": StagecError.__module__}
    return type(ExtensionError.__name__, (ExtensionError, kind), members)
