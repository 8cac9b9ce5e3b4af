"""Parses, verifies and imports text or bytecode in this process."""

from __future__ import annotations

from typing import Any

from mlir import ir

from stagec.errors import ParseError
from stagec.ir.graph import Module
from stagec.ir.mlir.dialect import new_context
from stagec.ir.mlir.importer import import_module
from stagec.ir.mlir.locations import NOWHERE, read_location
from stagec.support.exits import delaying_exit
from stagec.support.forks import importing


@delaying_exit()
def read(source: bytes, *, is_rehearsal: bool = False) -> Module:
    """The program in `source`. MLIR may abort on a damaged one, so rehearse this first."""
    try:
        with importing:  # The bindings look for a Python module of each dialect that they meet.
            return import_module(_parse(source), is_rehearsal=is_rehearsal)
    except RecursionError:
        raise ParseError(
            "an attribute, a size or a location is nested too deeply", NOWHERE
        ) from None
    except UnicodeError:
        raise ParseError("the module has a name that is not UTF-8", NOWHERE) from None


def _parse(source: bytes) -> Any:
    try:
        return ir.Module.parse(source, new_context())  # Parsing verifies.
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise ParseError("the input is neither MLIR text nor bytecode", NOWHERE) from None
        first = error.error_diagnostics[0]
        raise ParseError(first.message, read_location(first.location) or NOWHERE) from None
