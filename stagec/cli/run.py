"""Runs a program once, on arrays from files."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from stagec.cli import array_files, calls, programs
from stagec.runtime.calling.trees import leaf_paths


def declare(parser: argparse.ArgumentParser) -> None:
    programs.declare_program(parser)
    calls.declare_inputs(parser)
    parser.add_argument("-o", "--output", type=Path, help="a .npy or .npz file, else it prints")


def run(options: argparse.Namespace) -> None:
    function, names = programs.open_function(options, programs.read_weights(options))
    if options.output is not None:
        programs.check_spares_inputs(options.output, options, function._function.origin)
        array_files.check_name(options.output)
    signature, parameters = function._program.signature, function._program.parameters
    arrays = calls.on_device(calls.read_inputs(options.inputs, signature.paths), function.device)
    result = function(**calls.keyword_arguments(signature, arrays))
    leaves = map(np.asarray, calls.result_leaves(signature.result, result))
    outputs = dict(zip(names or leaf_paths(signature.result, "result"), leaves, strict=True))
    for position in parameters.buffer_positions:
        outputs[f"updated.{signature.paths[position]}"] = np.asarray(arrays[position])
    if options.output is not None:
        array_files.write(options.output, outputs)
        return
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")
