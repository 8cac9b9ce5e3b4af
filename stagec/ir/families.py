"""Extension ops, as the compiler and the runtime see them. Their authors use `stagec.extension`.

A family id, such as "package.op.v1", names the class of an op, and a payload holds its fields. This
module finds the class, says what the compiler may ask of an op, and reports what the op's code
raises.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Protocol, TypeAlias, get_args

from stagec.errors import (
    ExtensionError,
    InternalError,
    InvalidValueError,
    Location,
    MissingExtensionError,
    StagecError,
    user_location,
)
from stagec.ir import payloads
from stagec.ir.dims import Size
from stagec.ir.graph import Graph
from stagec.ir.rules import Rules
from stagec.ir.types import ShapedType, TensorType
from stagec.support.process import importing

#: A way to run an op, which is named after the method that gives it.
Way: TypeAlias = Literal["elemental", "cpu_kernel", "gpu_kernel", "expand", "host_reference"]
#: All of them, the preferred ones first.
WAYS: tuple[Way, ...] = get_args(Way)


class Definition(Protocol):
    """An op's identity and rules. `stagec.extension` implements it, since that takes tracing."""

    family: str
    payload: str
    #: The author's object. It is rebuilt from the payload, so only that can affect a result.
    op: Any
    #: The digest of the op's code when it was applied. None if the code cannot be digested.
    digest: str | None

    def present_digest(self) -> str:
        """The digest of the code that compiling would run now. Random if there can be none.

        It raises if a value that the code reads has been replaced since the op was applied.
        """

    def gives(self, method: str) -> bool:
        """Whether the op has this optional method."""

    def infer(self, rules: Rules, operands: Sequence[ShapedType]) -> list[TensorType]:
        """The types of the outputs."""

    def expansion(self, operands: Sequence[ShapedType]) -> Graph:
        """The op as a graph of other ops, with the inferred types."""

    def batched(self, examples: Sequence[ShapedType], mapped: Sequence[bool], size: Size) -> Graph:
        """The op for `size` examples, which lie along axis 0 of the `mapped` operands."""


ENTRY_POINT_GROUP = "stagec.extensions"

_VERSIONED = re.compile(r"(.+)\.v[0-9]+")

#: The class that each family id belongs to.
classes: dict[str, type] = {}


def check_id(family: str) -> None:
    """Demands a name and a version."""
    if not (_VERSIONED.fullmatch(family) and family.isprintable()):
        raise InvalidValueError(
            f"a family id is a name and a version, such as 'package.op.v1', not {family!r}"
        )


def rebuild(family: str, payload: str) -> Any:
    """The author's object for the op that a module or an artifact names."""
    return payloads.decode(find(family), family, payload)


def define(family: str, payload: str) -> Definition:
    """The definition of the op that a module names."""
    definition: Definition = rebuild(family, payload)._define()
    return definition


def find(family: str) -> type:
    """The family's class. Only if there is none yet are the entry points of packages loaded."""
    failures = [] if family in classes else list(_load_entry_points(family))
    if family in classes:
        return classes[family]
    others = sorted(known for known in list(classes) if _name_of(known) == _name_of(family))
    if others:
        advice = f"there is only {', '.join(map(repr, others))}, which is another version of it"
    else:
        advice = "import the module that defines it, or install its package"
    message = f"the extension family {family!r} is needed, but missing; {advice}"
    raise MissingExtensionError("\n".join([message, *failures]))


def _load_entry_points(family: str) -> Iterator[str]:
    """Loads entry points until one defines the family. Yields a message for each that fails."""
    with importing:
        from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    for point in sorted(points, key=lambda point: not family.startswith(point.name)):
        try:
            point.load()
        except Exception as error:
            yield f"the entry point {point.name!r} cannot be loaded: {error!r}"
        if family in classes:
            return


def _name_of(family: str) -> str:
    return family.rpartition(".v")[0] or family


@dataclass
class blaming:
    """Names the family and the method in any exception that an op's own code raises.

    The new exception is an `ExtensionError`, and of the original's class too. This context manager
    is no generator, since `contextmanager` would let a `StopIteration` through.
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
        return _combined_class(kind)(message, location)
    except Exception:  # The class cannot be derived from, or be made without its own arguments.
        return ExtensionError(message, location)


@lru_cache(maxsize=64)
def _combined_class(kind: type[Exception]) -> type[ExtensionError]:
    """A class of error that `except ExtensionError` and `except kind` both catch."""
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
