"""Writes an artifact."""

from __future__ import annotations

import argparse
from pathlib import Path

from stagec.cli import programs
from stagec.errors import InvalidValueError
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime.target import TARGET_NAMES, is_gpu_arch
from stagec.support.formats import Format, check_output


def declare(parser: argparse.ArgumentParser) -> None:
    programs.declare_program(parser)
    parser.add_argument("-o", "--output", type=Path, help="by default FILE, ending in .stagec")
    parser.add_argument(
        "--target", help=f"{', '.join(TARGET_NAMES)} or a GPU's sm_NN; by default this very one"
    )
    parser.add_argument("--no-weights", action="store_true", help="drop an artifact's weights")


def run(options: argparse.Namespace) -> None:
    if options.no_weights and options.weights:
        raise InvalidValueError("give --weights or --no-weights, not both")
    if options.device and options.target:
        _check_agree(DeviceRef.parse(options.device), options.target)
    output = options.output or options.file.with_suffix(".stagec")
    weights = programs.read_weights(options)
    programs.check_spares_inputs(output, options, weights)
    check_output(output, Format.ARTIFACT)  # `export` would too, but only after the compile.
    function, _ = programs.open_function(options, None)
    keeps_weights = not options.no_weights
    function.export(
        output, weights=keeps_weights if weights is None else weights, target=options.target
    )
    print(f"wrote {output} ({output.stat().st_size} bytes)")


def _check_agree(device: DeviceRef, target: str) -> None:
    is_gpu = isinstance(device, Accelerator)
    if is_gpu != is_gpu_arch(target) or getattr(device, "arch", None) not in (None, target):
        raise InvalidValueError(f"--target {target} does not run on --device {device}; give one")
