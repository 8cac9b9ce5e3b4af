"""The errors of a `ModelGraph`, and the checks of plain arguments that raise them."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from stagec.errors import InvalidArgumentError as InvalidArgumentError
from stagec.errors import (
    InvalidTypeError,
    OutOfMemoryError,
    ShapeError,
    StagecError,
)
from stagec.frontend.functions.arguments import as_int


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


def check_type(value: object, kind: type, role: str) -> None:
    if not isinstance(value, kind):
        raise InvalidTypeError(f"{role} must be a {kind.__name__}, not {value!r:.80}")


def check_nodes(nodes: object, role: str) -> None:
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        raise InvalidTypeError(f"{role} must be a sequence of Nodes, not {nodes!r:.80}")


def check_callable(function: object, role: str, *, optional: bool = True) -> None:
    if not (callable(function) or (optional and function is None)):
        raise InvalidTypeError(f"{role} must be callable, not {function!r:.80}")


def check_member(member: object, kind: type[enum.Enum], role: str) -> None:
    if not isinstance(member, kind):
        choices = ", ".join(map(str, kind))
        raise InvalidTypeError(f"{role} must be one of {choices}, not {member!r:.80}")
