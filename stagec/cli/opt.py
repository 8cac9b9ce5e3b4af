"""Lowers a module as far as a step."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stagec.cli.programs import needing_mlir
from stagec.compiler import STEP_NAMES
from stagec.errors import ParseError
from stagec.ir.locations import shareable
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.target import VECTOR_LEVELS, host_target
from stagec.support.files import check_is_no_input, write_atomically
from stagec.support.formats import Format, check_input, check_output

#: What the steps leave that do not leave MLIR.
_TEXTS = {"llvm-ir": Format.LLVM_IR, "assembly": Format.ASSEMBLY}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="MLIR text or bytecode; - for the standard input")
    parser.add_argument("--to", required=True, choices=STEP_NAMES, help="the last step to run")
    parser.add_argument("-o", "--output", default="-", help="the file to write")
    parser.add_argument("--vectors", choices=VECTOR_LEVELS, help="use this level's tile shapes")


def run(options: argparse.Namespace) -> None:
    if options.output != "-":
        check_is_no_input(Path(options.output), [Path(options.file)])
        check_output(Path(options.output), _TEXTS.get(options.to, Format.MLIR_TEXT))
    with needing_mlir():
        from stagec.compiler.driver import lower_to
        from stagec.compiler.passes.outline import outline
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
