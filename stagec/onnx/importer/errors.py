"""The errors of reading a model."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.errors import InvalidArgumentError, UnsupportedError
from stagec.ir.graph import Value


class InvalidModelError(InvalidArgumentError):
    """A file is not an ONNX model, is damaged, or breaks ONNX's rules.

    It is also raised for a cyclic model, and for external data that is missing, is too short, or
    lies outside the model's folder.
    """


class DependsOnDataError(UnsupportedError):
    """A shape, an axis or a count is known only when the model runs."""

    #: The parameters of the entry graph that it is computed from.
    parameters: frozenset[Value] = frozenset()
    #: The names of those inputs.
    inputs: Sequence[str] = ()
