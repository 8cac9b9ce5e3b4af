"""The errors of a `ModelGraph`, and the checks of plain arguments that raise them."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from stagec.errors import InvalidArgumentError as InvalidArgumentError
from stagec.errors import InvalidTypeError, OutOfMemoryError, ShapeError, StagecError
from stagec.frontend.functions.arguments import as_int

T = TypeVar("T")


class FailedPreconditionError(InvalidArgumentError):
    """A graph refuses a request in its present state, such as an edit after `finalize`.

    Its `code_name` is `"FAILED_PRECONDITION"`.
    """

    code_name = "FAILED_PRECONDITION"


class InputShapeError(InvalidArgumentError, ShapeError):
    """A run refuses the shapes of its inputs."""


class InputTypeError(InvalidArgumentError, InvalidTypeError):
    """A run refuses an input that is no tensor of the right dtype."""


class NotFoundError(StagecError, KeyError):
    """Nothing in the graph has the name that was asked for. Its `code_name` is `"NOT_FOUND"`."""

    code_name: ClassVar[str] = "NOT_FOUND"


class IntegerOverflowError(StagecError, OverflowError):
    """An int does not fit in 64 bits."""

    code_name: ClassVar[str] = "OUT_OF_RANGE"


@contextmanager
def as_refusal(context: str) -> Iterator[None]:
    """Turns an error of the compiler into an `InvalidArgumentError` that begins with `context`."""
    try:
        yield
    except (InvalidArgumentError, OutOfMemoryError):
        raise
    except StagecError as error:
        raise InvalidArgumentError(f"{context}: {error.message}") from None


def strict_int(value: object, role: str) -> int:
    """`value` as a Python int. A bool is refused."""
    if isinstance(value, bool):
        raise InvalidTypeError(f"{role} must be an int, not {value!r}")
    return as_int(value, role)


def checked_int(value: object, role: str, low: int = 0, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`."""
    number = strict_int(value, role)
    if number < low or (high is not None and number > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InvalidArgumentError(f"{role} must be {allowed}, not {number}")
    return number


def as_bound(bound: int | None, role: str) -> int | None:
    """An int of at least 0, or None."""
    return None if bound is None else checked_int(bound, role)


def check_type(value: object, kind: Any, role: str, wanted: str = "") -> None:
    """Refuses a value that is no `kind`. `wanted` replaces the message's description of `kind`."""
    if not isinstance(value, kind):
        if not wanted:
            is_enum = isinstance(kind, enum.EnumType)
            wanted = f"one of {', '.join(map(str, kind))}" if is_enum else f"a {kind.__name__}"
        raise InvalidTypeError(f"{role} must be {wanted}, not {value!r:.80}")


def check_callable(function: object, role: str, *, optional: bool = True) -> None:
    if not (callable(function) or (optional and function is None)):
        raise InvalidTypeError(f"{role} must be callable, not {function!r:.80}")


def as_list(entries: Iterable[T], role: str, noun: str) -> list[T]:
    """The entries of an argument that must be an iterable of `noun`, and no str."""
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise InvalidTypeError(f"{role} must be a sequence of {noun}, not {entries!r:.80}")
    return list(entries)
