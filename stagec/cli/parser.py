"""Every command and option of the command line. The reference is generated from these texts."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from stagec import __version__
from stagec.cli import compiling, inspecting, running
from stagec.compiler import STEP_NAMES
from stagec.ir.quantization import FORMATS
from stagec.runtime.target import VECTOR_LEVELS
from stagec.support.config import CPU_LEVELS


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
    """The parser of the whole command line. Its result's `run` is the chosen command."""
    parser = _Parser(
        prog="stagec",
        description="A Python tensor compiler on MLIR. Options may stand anywhere after the "
        "command. On an error, a command prints one message and exits with 1. No command replaces "
        "one of its inputs. An artifact needs no MLIR, unless it is compiled for another target.",
    )
    parser.add_argument("--version", action="version", version=f"stagec {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)

    def command(
        name: str, run: Callable[[argparse.Namespace], None], summary: str, details: str = ""
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary} {details}")
        subparser.set_defaults(run=run)
        return subparser

    command(
        "info",
        inspecting.show_info,
        "Shows the versions, the CPU and the targets that it meets, the threads and the GPUs.",
    )

    cache = command("cache", inspecting.show_cache, "Shows or empties the cache on disk.")
    cache.add_argument(
        "action", nargs="?", choices=["info", "clear"], default="info", help="by default info"
    )

    inspect = command(
        "inspect",
        inspecting.inspect,
        "Shows a program's inputs, outputs, dims, weights and target.",
        "It runs none of the program's code.",
    )
    _add_file(inspect)
    shown = inspect.add_mutually_exclusive_group()
    shown.add_argument("--module", action="store_true", help="print the module instead")
    shown.add_argument("--assembly", action="store_true", help="print the assembly instead")

    visualize = command("visualize", inspecting.visualize, "Draws a program's graph.")
    _add_file(visualize)
    _add_output(visualize, "a .html, .dot, .svg, .png or .pdf file; by default FILE as .html")

    compile = command("compile", compiling.compile_file, "Writes an artifact or a C library.")
    _add_program(compile)
    _add_output(compile, "the artifact; by default FILE with the suffix .stagec")
    compile.add_argument(
        "--target",
        help=f"{', '.join(CPU_LEVELS)} or a GPU's arch such as sm_90; by default this machine for "
        "a module or a model, and an artifact's own target",
    )
    compile.add_argument("--no-weights", action="store_true", help="drop an artifact's weights")
    library = compile.add_argument_group("for a C library")
    library.add_argument(
        "--c",
        type=Path,
        metavar="FOLDER",
        help="write NAME.h, NAME.o and NAME.weights there instead",
    )
    library.add_argument("--name", help="what its files and functions begin with; by default model")

    run = command(
        "run",
        running.run,
        "Calls a program once, on arrays from files.",
        "Static arguments are as they were staged. The outputs have the names that inspect shows, "
        "and each buffer follows them as updated.NAME.",
    )
    _add_program(run)
    _add_inputs(run)
    _add_output(run, "a .npy or .npz file for the outputs, which are otherwise printed")

    bench = command(
        "bench",
        running.bench,
        "Times the calls of a program.",
        "The first call is timed apart. Without inputs, it makes them up from the values of --dim.",
    )
    _add_program(bench)
    _add_inputs(bench)
    bench.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dim,
        metavar="NAME=SIZE",
        help="the value of a dim in made-up inputs; give it once for each dim",
    )
    bench.add_argument("--calls", type=_count, default=20, help="how many calls to time")
    bench.add_argument("--profile", action="store_true", help="also list the kernels of one call")

    opt = command(
        "opt",
        compiling.lower,
        "Lowers a module as far as a step, and prints the result.",
        "After the step stage, that shows the compiler's inner workings, which may differ in each "
        "release.",
    )
    opt.add_argument("file", metavar="FILE", help="MLIR text or bytecode; - for the standard input")
    opt.add_argument("--to", required=True, choices=STEP_NAMES, help="the last step to run")
    opt.add_argument("-o", "--output", default="-", help="a file; by default the standard output")
    opt.add_argument("--vectors", choices=VECTOR_LEVELS, help="use another CPU's tile shapes")
    return parser


def _add_file(parser: argparse.ArgumentParser) -> None:
    kinds = "an artifact, a module as MLIR text or bytecode, or an ONNX model"
    parser.add_argument("file", type=Path, metavar="FILE", help=f"{kinds}; its contents tell which")


def _add_output(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("-o", "--output", type=Path, help=help)


def _add_program(parser: argparse.ArgumentParser) -> None:
    """The arguments that `programs.open_function` and `programs.read_weights` read."""
    _add_file(parser)
    parser.add_argument(
        "--weights", type=Path, help="a safetensors, PyTorch or .npz file, or a folder of shards"
    )
    options = parser.add_argument_group("for a module or an ONNX model")
    options.add_argument("--quantize", choices=FORMATS, help="how matmuls store their weights")
    options.add_argument(
        "--activations", action="store_true", help="let --quantize round the activations too"
    )
    options.add_argument("--device", help="cpu, gpu, gpu:1 or gpu:0:sm_90")
    options.add_argument("--tf32", action="store_true", help="let a GPU's matmuls round to TF32")


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],  # Without one, argparse lists the inputs as required.
        type=Path,
        metavar="INPUT",
        help="a .npy file for each tensor, or one .npz file whose arrays have the names that "
        "inspect shows, or no names; its entries that are no arrays of numbers are left out",
    )


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE")
    return name, int(size)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an int from 1")
    return int(text)
