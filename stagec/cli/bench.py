"""Times the calls of a program."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Mapping

from stagec.cli import calls, programs
from stagec.cli.printing import print_facts
from stagec.errors import InvalidValueError
from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, as_shape
from stagec.runtime.arrays.host import FeedFill, made_up
from stagec.runtime.arrays.placement import synchronize
from stagec.runtime.calling.parameters import Parameters
from stagec.support import config


def declare(parser: argparse.ArgumentParser) -> None:
    programs.declare_program(parser)
    calls.declare_inputs(parser)
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dim,
        metavar="NAME=SIZE",
        help="without inputs: the value of a dim, for arrays that are made up",
    )
    parser.add_argument("--calls", type=_count, default=20, help="how many calls to time")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one call")


def run(options: argparse.Namespace) -> None:
    if options.inputs and options.dim:
        raise InvalidValueError("the inputs give each dim its value; leave out --dim")
    started = time.perf_counter()
    function, _ = programs.open_function(options, programs.read_weights(options), dict(options.dim))
    opening = time.perf_counter() - started
    signature = function._program.signature
    if options.inputs:
        arrays = calls.read_inputs(options.inputs, signature.paths)
    else:
        arrays = _made_up(function._program.parameters, dict(options.dim))
    arguments = calls.keyword_arguments(signature, calls.on_device(arrays, function.device))
    seconds = []
    for _ in range(1 + options.calls):
        started = time.perf_counter()
        function(**arguments)
        synchronize(function.device)
        seconds.append(time.perf_counter() - started)
    first, *timed = seconds
    times = {
        "opening": opening,
        "first call": first,
        "fastest": min(timed),
        "median": statistics.median(timed),
        "slowest": max(timed),
    }
    in_ms = {name: f"{1e3 * value:.3f} ms" for name, value in times.items()}
    on_cpu = function.device == HOST
    where = {"threads": config.get_num_threads()} if on_cpu else {"device": function.device}
    print_facts({**where, "calls": len(timed), **in_ms})
    if options.profile:
        print(f"\n{function.profile(**arguments)}")


def _made_up(parameters: Parameters, values: Mapping[str, int]) -> list[Array]:
    if values.keys() != parameters.dim_names:
        wanted = " ".join(f"--dim {name}=SIZE" for name in sorted(parameters.dim_names))
        raise InvalidValueError(f"give inputs, or exactly these dims: {wanted or 'none'}")
    arrays = []
    for type in parameters.types:
        shape = [int(size) for size in as_shape(dims.evaluate(s, values) for s in type.shape)]
        arrays.append(made_up(shape, type.dtype, FeedFill.Random))
    return arrays


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE")
    return name, int(size)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an int from 1")
    return int(text)
