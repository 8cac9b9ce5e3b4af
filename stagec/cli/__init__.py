"""The `stagec` command.

`parser.py` declares every command and option. The commands themselves are in `inspecting.py`,
`compiling.py` and `running.py`, and `programs.py` opens the file that they work on, with
`onnx_files.py` if it is an ONNX model.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

from stagec.cli.parser import make_parser
from stagec.errors import StagecError, user_location

__all__ = ["main", "make_parser"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and gives the exit code."""
    options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a file may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.run(options)
    except (StagecError, OSError) as error:
        print(f"stagec: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _describe(error: StagecError | OSError) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    # An error with no line of its own names the line that called stagec: here, the launcher's.
    has_own_line = error.location not in (None, user_location())
    return f"{error.location}: {error.message}" if has_own_line else error.message
