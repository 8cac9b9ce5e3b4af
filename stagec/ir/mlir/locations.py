"""Lines of the user's program as MLIR locations, and back."""

from __future__ import annotations

from typing import Any

from mlir import ir

from stagec.errors import Location

#: The file that MLIR names in the locations of the text that it parses.
PARSED_TEXT = "-"

#: Where an error lies that concerns no line.
NOWHERE = Location(PARSED_TEXT, 0)


def printable(text: str) -> str:
    """`text` with lone surrogates and NULs, which MLIR's names cannot hold, spelled as escapes."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def write_location(location: Location | None) -> Any:
    """The MLIR location of a line."""
    if location is None:
        return ir.Location.unknown()
    return ir.Location.file(printable(location.file), max(location.line or 0, 0), 0)


def read_location(location: Any) -> Location | None:
    """The first line that an MLIR location names, however passes have wrapped it."""
    if location.is_a_file():
        return Location(location.filename, location.start_line)
    if location.is_a_name():
        return read_location(location.child_loc)
    if location.is_a_callsite():
        return read_location(location.callee)
    if location.is_a_fused():
        return next(filter(None, map(read_location, location.locations)), None)
    return None
