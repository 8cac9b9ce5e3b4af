"""The errors that stagec raises, and the user's source line that each one names."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
from functools import lru_cache
from types import FrameType
from typing import Any, ClassVar, NamedTuple

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
#: The file name of code that Python writes, such as the methods of a dataclass.
_GENERATED = "<string>"


class Location(NamedTuple):
    """A line of the user's program."""

    #: The path of the source file.
    file: str
    #: The line's number, from 1.
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_location() -> Location | None:
    """The innermost line on the call stack that lies outside stagec."""
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if _may_be_users(file) and (file != _GENERATED or is_users_frame(frame)):
            return tuple.__new__(Location, (file, frame.f_lineno))  # Quicker, for every node.
        frame = frame.f_back
    return None


def is_users_frame(frame: FrameType) -> bool:
    """Whether `frame` is outside our source, `contextlib`, imports, and methods written for us."""
    file = frame.f_code.co_filename
    if file == _GENERATED:
        return not str(frame.f_globals.get("__name__")).startswith("stagec.")
    return _may_be_users(file)


@lru_cache(maxsize=1024)
def _may_be_users(file: str) -> bool:
    is_plumbing = file.startswith("<frozen ") or file in (importlib.__file__, contextlib.__file__)
    return not is_plumbing and not file.startswith(_PACKAGE_FOLDER)


class StagecError(Exception):
    """The base of every error that stagec raises."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        #: What went wrong, without the location.
        self.message = message
        #: The user's line that is at fault, with a `file` and a `line`, or None if there is none.
        self.location = location or user_location()

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.location}" if self.location else self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.location)


class InvalidTypeError(StagecError, TypeError):
    """An argument has the wrong Python type, structure or dtype."""


class UnknownNameError(StagecError, AttributeError):
    """`stagec`, `F` or a tensor has no such name. The message says what to write instead."""


class InvalidValueError(StagecError, ValueError):
    """An argument has the right type and an unusable value."""


class InvalidArgumentError(InvalidValueError):
    """A `ModelGraph` refuses an argument."""

    code_name: ClassVar[str] = "INVALID_ARGUMENT"


class ShapeError(InvalidValueError):
    """Ranks or sizes do not fit together."""


class OutOfRangeError(StagecError, IndexError):
    """An index lies outside its axis."""


class AxisError(InvalidValueError, IndexError):
    """An axis number lies outside a tensor's rank."""


class CaptureError(InvalidTypeError):
    """A traced value is used as data or after its capture, or a shared body outside a capture."""


class WeightError(InvalidValueError):
    """Weights are missing, unreadable, or differ from their declarations."""


class ParseError(InvalidValueError):
    """MLIR text or bytecode cannot be read, or is not a valid `stage` module."""


class ArtifactError(InvalidValueError):
    """A file is no artifact, is damaged, or has a format that this stagec does not read."""


class UnsupportedError(StagecError, NotImplementedError):
    """The request is valid, but stagec cannot carry it out."""


class MissingPackageError(UnsupportedError, ImportError):
    """A feature needs a package of an extra, which is not installed."""


class OutOfMemoryError(StagecError, MemoryError):
    """A tensor, weights or a run's working memory cannot be allocated.

    Linux promises more memory than it has, and kills a process that then uses it. So before stagec
    takes 64 MiB or more, it checks what the machine and the process's control groups have left,
    swap and cached files included. It cannot foresee what other threads and processes take.
    """


class DeviceError(StagecError, RuntimeError):
    """A GPU or its driver is missing, cannot run the program, or reports a failure."""


class ExtensionError(StagecError, RuntimeError):
    """An extension op's own code has failed. It is also of the class that this code raised."""


class MissingExtensionError(ArtifactError, UnsupportedError, LookupError):
    """A module or an artifact needs a family of extension ops that is not there."""


class MismatchError(StagecError, AssertionError):
    """`extension.check` finds that two ways of running an extension op give different results."""


class InternalError(StagecError, RuntimeError):
    """The compiler broke one of its own rules: a bug in stagec."""


def index_error(
    index: int, span: int, extent: int, is_length: bool, location: Location | None
) -> OutOfRangeError:
    """The error for `span` elements from `index` on, which leave an axis of size `extent`."""
    if is_length and span == 0:
        return OutOfRangeError(f"kv_length {index} is out of range for {extent} keys", location)
    what = f"index {index} is" if span == 1 else f"{span} elements from index {index} are"
    return OutOfRangeError(f"{what} out of range for an axis of size {extent}", location)
