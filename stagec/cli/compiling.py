"""The commands that compile: `compile` writes an artifact or a C library, and `opt` stops early."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stagec.cli import programs
from stagec.compiler import STEP_NAMES
from stagec.compiler.cache.c_export import export_c, library_paths
from stagec.compiler.passes.outline import outline
from stagec.errors import InvalidValueError, ParseError
from stagec.ir.locations import shareable
from stagec.ir.types import Accelerator, DeviceRef
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.target import host_target, is_gpu_arch
from stagec.support.files import check_is_no_input, write_atomically
from stagec.support.formats import Format, check_input, check_output
from stagec.support.process import importing

#: The format of each step that leaves no MLIR.
_FORMATS = {"llvm-ir": Format.LLVM_IR, "assembly": Format.ASSEMBLY}


def compile_file(options: argparse.Namespace) -> None:
    if options.no_weights and options.weights:
        raise InvalidValueError("give --weights or --no-weights, not both")
    if options.device and options.target:
        _check_agree(DeviceRef.parse(options.device), options.target)
    if options.c is None:
        _write_artifact(options)
    else:
        _write_c_library(options)


def _write_artifact(options: argparse.Namespace) -> None:
    if options.name is not None:
        raise InvalidValueError("--name is the name of a C library, so it needs --c")
    output = options.output or options.file.with_suffix(".stagec")
    weights = programs.read_weights(options)
    programs.check_output_is_no_input(output, options, weights)
    check_output(output, Format.ARTIFACT)  # `export` would too, but only after the compile.
    function, _ = programs.open_function(options, None)
    keeps_weights = not options.no_weights
    function.export(
        output, weights=keeps_weights if weights is None else weights, target=options.target
    )
    _report(output)


def _write_c_library(options: argparse.Namespace) -> None:
    if options.output:
        raise InvalidValueError("give --c or --output, not both")
    if options.no_weights:
        raise InvalidValueError("a C library cannot be bound later, so --c excludes --no-weights")
    name = "model" if options.name is None else options.name
    outputs, weights = library_paths(options.c, name), programs.read_weights(options)
    for output in outputs:
        programs.check_output_is_no_input(output, options, weights)
    function, output_names = programs.open_function(options, weights)
    export_c(function._function, options.c, name, options.target, output_names)
    for output in outputs:
        _report(output)


def _report(output: Path) -> None:
    print(f"wrote {output} ({output.stat().st_size} bytes)")


def _check_agree(device: DeviceRef, target: str) -> None:
    is_gpu = isinstance(device, Accelerator)
    if is_gpu != is_gpu_arch(target) or getattr(device, "arch", None) not in (None, target):
        raise InvalidValueError(f"--target {target} does not run on --device {device}; give one")


def lower(options: argparse.Namespace) -> None:
    if options.output != "-":
        check_is_no_input(Path(options.output), [Path(options.file)])
        check_output(Path(options.output), _FORMATS.get(options.to, Format.MLIR_TEXT))
    with programs.needing_mlir(), importing:
        from stagec.compiler.driver import lower_to
        from stagec.ir.mlir import from_mlir

    if options.file == "-":
        module = from_mlir(sys.stdin.buffer.read(), file_name="<stdin>")
    else:
        file = Path(options.file)
        check_input(file, "an MLIR module", ParseError, Format.MLIR_TEXT, Format.MLIR_BYTECODE)
        module = from_mlir(read_whole(file), file_name=options.file)
    for node in module.entry.all_nodes():
        node.location = shareable(node.location)
    target = host_target().with_vectors_of(options.vectors) if options.vectors else None
    module = module if options.to == STEP_NAMES[0] else outline(module)
    text = lower_to(module, options.to, target).rstrip("\n") + "\n"
    if options.output == "-":
        sys.stdout.write(text)
    else:
        write_atomically(Path(options.output), text.encode())
