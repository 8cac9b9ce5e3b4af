"""Lets the signature of a converter stand in for the schema of its op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from stagec.errors import UnsupportedError
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import Converter
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.precision import as_outputs


def by_signature(converter: Converter) -> Converter:
    """Passes a node's attributes as keywords, and refuses what the converter has no parameter for.

    ONNX Runtime adds inputs and attributes to these ops without a new version, and to ignore one
    would give a wrong result.
    """
    _, *parameters = inspect.signature(converter).parameters.values()
    formals = [x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    keywords = {x.name: x for x in parameters if x.kind is x.KEYWORD_ONLY}

    @wraps(converter)
    def checked(node: OnnxNode, *inputs: Tensor | None) -> Any:
        attributes = node.attributes
        for position, x in enumerate(inputs):
            if position >= len(formals) and x is not None:
                raise UnsupportedError(f"its input number {position + 1} is not supported")
        for name in sorted(attributes.keys() - keywords.keys()):
            raise UnsupportedError(f"its attribute {name!r} is not supported")
        given = {x.name: y for x, y in zip(formals, inputs, strict=False) if y is not None}
        for role, wanted in (("input", formals), ("attribute", list(keywords.values()))):
            for formal in wanted:
                if formal.default is formal.empty and formal.name not in given | attributes:
                    raise InvalidModelError(f"it lacks the {role} {formal.name!r}")
        return converter(node, **given, **attributes)

    return checked


def widening(converter: Converter) -> Callable[..., list[Any]]:
    """Gives the converter float32 in place of 16-bit floats, and rounds its results once."""

    @wraps(converter)
    def widened(node: OnnxNode, *inputs: Tensor | None) -> list[Any]:
        dtype = next((x.dtype for x in inputs if x is not None and x.dtype.is_float), None)
        wide = [None if x is None else convert(x, x.dtype.widened) for x in inputs]
        return [
            convert(y, dtype) if dtype and y is not None and y.dtype.is_float else y
            for y in as_outputs(converter(node, *wide))
        ]

    return widened


def refuse(**settings: object) -> None:
    """Raises for the first of these inputs or attributes that is in use."""
    for name, setting in settings.items():
        if isinstance(setting, Tensor) or setting:
            raise UnsupportedError(f"its {name} is not supported")
