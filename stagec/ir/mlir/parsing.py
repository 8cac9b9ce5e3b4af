"""`from_mlir`: reads a program from MLIR that anyone may have written, edited or damaged.

It tries the input in `parser_process`, hands it to `importer`, and points errors at their lines.
"""

from __future__ import annotations

import codecs
import re

from mlir import ir

from stagec.errors import InvalidTypeError, Location, ParseError
from stagec.ir.dims import by_form
from stagec.ir.graph import Module
from stagec.ir.mlir.attributes import NOWHERE, PARSED_TEXT
from stagec.ir.mlir.importer import import_module
from stagec.ir.mlir.parser_process import check_in_subprocess
from stagec.support.process import delaying_exit

_BYTECODE_MAGIC = b"ML\xefR"

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
#: Group 1 is an op's own `loc(...)`. Strings and location aliases match only to be skipped.
_STRING_OR_LOCATION = re.compile(
    rb"%s|=\s*loc\(|(\bloc\((?:%s|[^\"()\n])*+\))" % (_STRING, _STRING)
)


@by_form
def from_mlir(source: object, *, file_name: str = "<mlir>") -> Module:
    """The program in MLIR text, bytecode, or an `mlir.ir.Module` of any context.

    Anything but a valid `stage` module raises a `ParseError`. For text, the error names its line
    in `file_name`. An op that states no location gets its line in `file_name` too.
    """
    data = _as_bytes(source).removeprefix(codecs.BOM_UTF8)
    try:
        module = _read_safely(data)
    except ParseError as error:
        is_text = not isinstance(source, ir.Module) and not data.startswith(_BYTECODE_MAGIC)
        location = _line_of_text(error, data) if is_text else error.location
        raise ParseError(error.message, _in_file(location, file_name)) from None
    for node in module.entry.all_nodes():
        node.location = _in_file(node.location, file_name)
    return module


def _read_safely(data: bytes) -> Module:
    check_in_subprocess(data)
    return import_module(data)


def _in_file(location: Location | None, file_name: str) -> Location | None:
    if location is None or location.file != PARSED_TEXT:
        return location
    return None if location == NOWHERE else Location(file_name, location.line)


@delaying_exit()
def _as_bytes(source: object) -> bytes:
    if isinstance(source, str):
        return source.encode(errors="surrogatepass")
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, ir.Module):
        # Only the generic form can be printed safely after edits that left the module invalid.
        options = {"print_generic_op_form": True, "enable_debug_info": True}
        return bytes(source.operation.get_asm(binary=True, **options))
    raise InvalidTypeError(
        f"MLIR text, bytecode or an mlir.ir.Module is needed, not {type(source).__name__}"
    )


def _line_of_text(error: ParseError, text: bytes) -> Location | None:
    """Where in `text` the error lies.

    MLIR reports the `loc(...)` of an op in place of its line, so the text is read without those.
    """
    bare = _STRING_OR_LOCATION.sub(lambda match: b"" if match[1] else match[0], text)
    if bare != text:
        try:
            _read_safely(bare)
        except ParseError as again:
            if again.message == error.message:
                return again.location
    return error.location
