"""Reading the files that hold modules."""

from __future__ import annotations

import os
from pathlib import Path

from stagec.errors import ParseError
from stagec.runtime.memory import read_whole
from stagec.support.files import reason_of
from stagec.support.formats import Format, check_input, format_by_name


def read_module(path: Path) -> bytes:
    """The contents of a file of MLIR text or bytecode."""
    check_input(path, "an MLIR module", ParseError, Format.MLIR_TEXT, Format.MLIR_BYTECODE)
    try:
        return read_whole(path)
    except (OSError, ValueError) as error:
        raise ParseError(f"{str(path)!r} cannot be read: {reason_of(error)}") from error


def check_is_no_path(module: object) -> None:
    """Refuses a file's name in place of MLIR text, which would have a brace."""
    is_name = isinstance(module, str) and "{" not in module and "\n" not in module
    if is_name and (os.path.exists(name := str(module)) or format_by_name(Path(name))):
        raise ParseError(
            f"a str is taken as MLIR text, but {name!r} is the name of a file; "
            f"to read that file, pass pathlib.Path({name!r})"
        )
