"""The errors of reading a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.errors import InvalidArgumentError, StagecError


class InvalidModelError(InvalidArgumentError):
    """A file is not an ONNX model, is damaged, or breaks ONNX's rules.

    It is also raised for a cyclic model, and for external data that is missing, is too short, or
    lies outside the model's folder.
    """


@contextmanager
def naming_in_errors(subject: str) -> Iterator[None]:
    """Says in each error which node, input or tensor it is about."""
    try:
        yield
    except StagecError as error:
        if subject not in error.message:
            error.message = f"{subject}: {error.message}"
            error.args = (error.message,)
        raise
    except Exception as error:
        error.add_note(f"while converting {subject}")
        raise
