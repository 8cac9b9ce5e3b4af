"""The errors of a `ModelGraph`. Each has a `code_name` for programs to test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from stagec.errors import (
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
    ShapeError,
    StagecError,
)


class InvalidArgumentError(InvalidValueError):
    """A graph refuses an argument."""

    code_name: ClassVar[str] = "INVALID_ARGUMENT"


class FailedPreconditionError(InvalidArgumentError):
    """A graph refuses a request in its present state."""

    code_name = "FAILED_PRECONDITION"


class InputShapeError(InvalidArgumentError, ShapeError):
    """A run refuses the shapes of its inputs."""


class InputTypeError(InvalidArgumentError, InvalidTypeError):
    """A run refuses an input that is no tensor of the right dtype."""


class NotFoundError(StagecError, KeyError):
    """Nothing in the graph has the name that was asked for."""

    code_name: ClassVar[str] = "NOT_FOUND"


class IntegerOverflowError(StagecError, OverflowError):
    """An int does not fit in 64 bits."""

    code_name: ClassVar[str] = "OUT_OF_RANGE"


@contextmanager
def as_refusal(context: str) -> Iterator[None]:
    """Reports what the compiler objects to as the graph's own refusal."""
    try:
        yield
    except (InvalidArgumentError, OutOfMemoryError):
        raise
    except StagecError as error:
        raise InvalidArgumentError(f"{context}: {error.message}") from None
