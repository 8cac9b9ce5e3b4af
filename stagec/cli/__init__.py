"""The `stagec` command. Each subcommand is a module with `declare(parser)` and `run(options)`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stagec import __version__
from stagec.cli import bench, cache, compile, info, inspect, opt, run, visualize
from stagec.errors import StagecError, user_location

_COMMANDS = (info, cache, inspect, visualize, compile, run, bench, opt)


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line like any other error: one message and exit code 1."""

    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: error: {message}\n")


class _CommandParser(_Parser):
    """Takes options anywhere, even between the file and its inputs."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:  # Intermixed parsing calls this method for each of its passes.
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def make_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. Its result's `run` is the chosen subcommand."""
    parser = _Parser(prog="stagec", description="A Python tensor compiler on MLIR.")
    parser.add_argument("--version", action="version", version=f"stagec {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.declare(subparser)
        subparser.set_defaults(run=command.run)
    return parser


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
