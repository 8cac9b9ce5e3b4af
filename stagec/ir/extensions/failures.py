"""Passes on what an op's own code raises, with the family named."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from stagec.errors import ExtensionError, InternalError, Location, StagecError, user_location


@dataclass
class blaming:
    """Raises an `ExtensionError` in place of any exception, and of that exception's class too.

    It is no generator, since `contextmanager` would let a `StopIteration` through.
    """

    family: str
    method: str
    location: Location | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        if isinstance(error, StagecError):
            reason, location = error.message, self.location or error.location
        else:
            reason, location = f"{type(error).__name__}: {error}", self.location
        message = f"{self.method} of {self.family!r} failed: {reason}"
        blamed = _error_like(type(error), message, location)
        vars(blamed).update(vars(error) | vars(blamed))
        raise blamed from error


def _error_like(kind: type, message: str, location: Location | None) -> ExtensionError:
    try:
        return _joined(kind)(message, location)
    except Exception:  # The class cannot be derived from, or be made without its own arguments.
        return ExtensionError(message, location)


@lru_cache(maxsize=64)
def _joined(kind: type[Exception]) -> type[ExtensionError]:
    if issubclass(kind, ExtensionError):
        return kind
    if kind is InternalError:  # The builder raises it, but the fault is the op's.
        return ExtensionError
    if issubclass(kind, StopIteration):  # It would end a caller's loop unnoticed.
        return ExtensionError

    def initialize(self: ExtensionError, message: str, location: Location | None = None) -> None:
        self.args, self.message, self.location = (message,), message, location or user_location()

    def reduce(self: ExtensionError) -> tuple[Any, ...]:
        return _error_like, (kind, self.message, self.location)

    members = {"__init__": initialize, "__reduce__": reduce, "__module__": StagecError.__module__}
    return type(ExtensionError.__name__, (ExtensionError, kind), members)
