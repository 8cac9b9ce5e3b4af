"""Finds the converter of an op: one that a user has registered, or else the built-in one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeVar, overload

import onnx

from stagec.errors import InvalidTypeError
from stagec.onnx.importer.converters import BUILT_IN, OTHER_DOMAINS, microsoft
from stagec.onnx.importer.converters.common import Converter
from stagec.onnx.importer.schemas import Opsets, domain_of, opsets_of, schema_of

#: The built-in converters are written for the definitions in these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
#: These ops changed in opset 7, but their converters read the older form too.
_ANY_OLDER_OPSET = {"AveragePool"}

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
    """Makes `fn(node, *inputs)` the converter of an op. Without `fn`, this is a decorator.

    `node` is an `OnnxNode`. Each input is a traced tensor, or None if the node leaves it out. `fn`
    returns a tensor, or a sequence with one for each output. It may use the functions of
    `stagec.functional`, and extension ops.

    The converter serves the versions of `domain` from `since` on, up to the `since` of a further
    one. It is preferred to the built-in converter, and to a model's function of that name.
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
    """Removes all the converters that `register_converter` has added for an op."""
    _registered.pop((domain_of(domain), op_type), None)


def model_opsets(model: onnx.ModelProto) -> Opsets:
    """The model's opsets. As in ONNX Runtime, a further domain that it leaves out is the newest."""
    newest = [microsoft.OPSET, (onnx.defs.ONNX_ML_DOMAIN, onnx.defs.onnx_ml_opset_version())]
    return dict(newest) | opsets_of(model.opset_import)


def find_converter(domain: str, op_type: str, opset: int, *, is_local: bool) -> Converter | None:
    """The converter of a node. `is_local` says that the model has a function of its name."""
    versions = _registered.get((domain, op_type), {})
    if applicable := [since for since in versions if since <= opset]:
        return versions[max(applicable)]
    return None if is_local else built_in(op_type, opset, domain)


@cache
def built_in(op_type: str, opset: int, domain: str = "") -> Converter | None:
    """The built-in converter, unless this opset's form of the op is too old or too new for it."""
    if domain in OTHER_DOMAINS:
        return OTHER_DOMAINS[domain].get(op_type) if schema_of(domain, op_type, opset) else None
    if domain:
        return microsoft.CONVERTERS.get(op_type) if (domain, opset) == microsoft.OPSET else None
    schema, oldest = schema_of("", op_type, opset), schema_of("", op_type, OLDEST_OPSET)
    if schema is None:
        return microsoft.IN_STANDARD_DOMAIN.get(op_type)
    if schema.since_version > NEWEST_OPSET:
        return None
    is_too_old = oldest is not None and opset < oldest.since_version
    return None if is_too_old and op_type not in _ANY_OLDER_OPSET else BUILT_IN.get(op_type)
