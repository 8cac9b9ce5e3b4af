"""The `stagec` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from stagec.errors import StagecError, user_location
from stagec.pipeline import STEP_NAMES, lower_to
from stagec.target import VECTOR_LEVELS, host_target


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line like any other error: one message and exit code 1."""

    def error(self, message: str) -> NoReturn:
        self.exit(1, f"{self.prog}: error: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and gives the exit code."""
    parser = _Parser(prog="stagec", description="A Python tensor compiler on MLIR.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _declare_opt(commands.add_parser("opt", help="lower a stage module as far as a step"))
    options = parser.parse_args(arguments)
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


def _declare_opt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="MLIR text or bytecode; - for the standard input")
    parser.add_argument("--to", required=True, choices=STEP_NAMES, help="the last step to run")
    parser.add_argument("-o", "--output", default="-", help="the file to write")
    parser.add_argument("--vectors", choices=VECTOR_LEVELS, help="use this level's tile shapes")
    parser.set_defaults(run=_opt)


def _opt(options: argparse.Namespace) -> None:
    from stagec.ir.mlir import from_mlir

    if options.file == "-":
        module = from_mlir(sys.stdin.buffer.read(), file_name="<stdin>")
    else:
        module = from_mlir(Path(options.file).read_bytes(), file_name=options.file)
    target = host_target().with_vectors_of(options.vectors) if options.vectors else None
    text = lower_to(module, options.to, target).rstrip("\n") + "\n"
    if options.output == "-":
        sys.stdout.write(text)
    else:
        Path(options.output).write_text(text, encoding="utf-8")
