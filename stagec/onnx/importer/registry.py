"""Finds the converter of an op: a user's, or else ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeVar, overload

from stagec.errors import InvalidTypeError
from stagec.onnx.importer.converters import BUILT_IN
from stagec.onnx.importer.converters.common import Converter
from stagec.onnx.importer.schemas import domain_of, schema_of

#: The built-in converters are written for the definitions in these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29

C = TypeVar("C", bound=Converter)

_registered: dict[tuple[str, str], dict[int, Converter]] = {}


@overload
def register_converter(
    op_type: str, *, domain: str = ..., since: int = ...
) -> Callable[[C], C]: ...


@overload
def register_converter(op_type: str, fn: C, *, domain: str = ..., since: int = ...) -> C: ...


def register_converter(
    op_type: str, fn: C | None = None, *, domain: str = "", since: int = 0
) -> C | Callable[[C], C]:
    """Has `fn(node, *inputs)` convert an op, from the opset `since` on. It is also a decorator.

    `node` is an `OnnxNode`, and an input is a traced tensor, or None if it is left out. `fn`
    returns a tensor, or one for each output. It goes before our converters and a model's functions.
    """
    if not (isinstance(op_type, str) and isinstance(domain, str) and isinstance(since, int)):
        raise InvalidTypeError("op_type and domain must be strs, and since an int")

    def register(converter: C) -> C:
        if not callable(converter):
            raise InvalidTypeError(f"a converter is a function, not {converter!r:.80}")
        _registered.setdefault((domain_of(domain), op_type), {})[since] = converter
        return converter

    return register if fn is None else register(fn)


def unregister_converter(op_type: str, *, domain: str = "") -> None:
    """Forgets the converters that were registered for an op."""
    _registered.pop((domain_of(domain), op_type), None)


def find_converter(domain: str, op_type: str, opset: int, *, is_local: bool) -> Converter | None:
    """`is_local` says that the model has a function of this name."""
    versions = _registered.get((domain, op_type), {})
    if (since := max((each for each in versions if each <= opset), default=None)) is not None:
        return versions[since]
    return None if domain or is_local else built_in(op_type, opset)


@cache
def built_in(op_type: str, opset: int) -> Converter | None:
    """Our converter, if the op means in this opset what it does in one that we know."""
    schema, oldest = schema_of("", op_type, opset), schema_of("", op_type, OLDEST_OPSET)
    if schema is None or op_type not in BUILT_IN or schema.since_version > NEWEST_OPSET:
        return None
    converter, since = BUILT_IN[op_type]
    first = since or (oldest.since_version if oldest else 0)
    return converter if opset >= first else None
