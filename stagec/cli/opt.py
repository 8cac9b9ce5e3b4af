"""Lowers a module as far as a step."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from stagec.cli.programs import needing_mlir
from stagec.pipeline.steps import STEP_NAMES
from stagec.runtime.memory import read_whole
from stagec.target import VECTOR_LEVELS, host_target


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="MLIR text or bytecode; - for the standard input")
    parser.add_argument("--to", required=True, choices=STEP_NAMES, help="the last step to run")
    parser.add_argument("-o", "--output", default="-", help="the file to write")
    parser.add_argument("--vectors", choices=VECTOR_LEVELS, help="use this level's tile shapes")


def run(options: argparse.Namespace) -> None:
    with needing_mlir():
        from stagec.ir.mlir import from_mlir
        from stagec.passes.outline import outline
        from stagec.pipeline.driver import lower_to

    if options.file == "-":
        module = from_mlir(sys.stdin.buffer.read(), file_name="<stdin>")
    else:
        module = from_mlir(read_whole(Path(options.file)), file_name=options.file)
    target = host_target().with_vectors_of(options.vectors) if options.vectors else None
    module = module if options.to == STEP_NAMES[0] else outline(module)
    text = lower_to(module, options.to, target).rstrip("\n") + "\n"
    if options.output == "-":
        sys.stdout.write(text)
    else:
        Path(options.output).write_text(text, encoding="utf-8")
