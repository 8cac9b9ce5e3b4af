"""Reads a program from MLIR that anyone may have written, edited or damaged."""

from __future__ import annotations

import re

from mlir import ir

from stagec.errors import InvalidTypeError, Location, ParseError
from stagec.ir.graph import Module
from stagec.ir.mlir.reading import read
from stagec.ir.mlir.rehearsal import rehearse

_BYTECODE_MAGIC = b"ML\xefR"

#: The file that MLIR names in the locations of the text that it parses.
_PARSED_TEXT = "-"

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_STRING_OR_LOCATION = re.compile(
    rb"%s|=\s*loc\(|(\bloc\((?:%s|[^\"()\n])*+\))" % (_STRING, _STRING)
)


def from_mlir(source: object, *, file_name: str = "<mlir>") -> Module:
    """The program in MLIR text, bytecode, or an `mlir.ir.Module` of any context.

    Anything but a valid `stage` module raises a `ParseError`. For text, it names the line, as a
    line of `file_name`; so do the nodes of ops that have no location of their own.
    """
    data = _as_bytes(source)
    try:
        rehearse(data)
    except ParseError as error:
        is_text = not isinstance(source, ir.Module) and not data.startswith(_BYTECODE_MAGIC)
        raise (_at_line_of_text(error, data, file_name) if is_text else error) from None
    module = read(data)
    for graph in module.entry.reachable():
        for node in graph.nodes:
            if node.location is not None and node.location.file == _PARSED_TEXT:
                node.location = Location(file_name, node.location.line)
    return module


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


def _at_line_of_text(error: ParseError, text: bytes, file_name: str) -> ParseError:
    """`error`, pointing into `text`.

    An op that states a location hides its line, so the text is tried again with those blanked.
    """
    bare = _STRING_OR_LOCATION.sub(lambda match: b"" if match[1] else match[0], text)
    location = error.location
    if bare != text and (location is None or location.file != _PARSED_TEXT):
        try:
            rehearse(bare)
        except ParseError as again:
            location = again.location if again.message == error.message else location
    if location is not None and location.file == _PARSED_TEXT:
        location = Location(file_name, location.line)
    return ParseError(error.message, location)
