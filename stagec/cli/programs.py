"""Opens the file that a command works on: an artifact, a module or an ONNX model."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import stagec
from stagec import compilation
from stagec.cli.array_files import read_archive
from stagec.compilation import CompiledFunction, StagedGraph
from stagec.errors import InvalidValueError, UnsupportedError
from stagec.frontend.programs.artifacts import load, read_file
from stagec.ir.quantization import FORMATS
from stagec.ir.types import DeviceRef
from stagec.runtime.format.artifacts import Artifact
from stagec.runtime.format.container import MAGIC
from stagec.runtime.weights.files import load_weights

if TYPE_CHECKING:
    from stagec.graph import ModelGraph

#: How .npy and .npz files begin.
_ARRAY_MAGICS = (b"\x93NUMPY", b"PK\x03\x04")


def declare_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="an artifact, MLIR text or bytecode, or a .onnx file"
    )


def declare_program(parser: argparse.ArgumentParser) -> None:
    """The arguments that `open_function` and `read_weights` need."""
    declare_file(parser)
    parser.add_argument("--weights", type=Path, help="a .npz or safetensors file, or a folder")
    parser.add_argument("--quantize", choices=FORMATS, help="how a module's matmuls store weights")
    parser.add_argument("--device", help="for a module: cpu, gpu, gpu:1 or gpu:0:sm_90")
    parser.add_argument("--tf32", action="store_true", help="TF32 in a module's matmuls on a GPU")


def is_artifact(path: Path) -> bool:
    """Tells by the first bytes, so that a truncated artifact is still reported as one."""
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
    if not start:
        raise InvalidValueError(f"{str(path)!r} is empty")
    if start.startswith(_ARRAY_MAGICS):
        raise InvalidValueError(f"{str(path)!r} holds arrays; an artifact or a module comes first")
    return MAGIC.startswith(start)


class Uncompiled(NamedTuple):
    """A module, or an ONNX model with the weights that it holds and its names for its outputs."""

    staged: StagedGraph
    weights: Mapping[str, object] | None = None
    output_names: Sequence[str] | None = None


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def open_uncompiled(path: Path) -> Uncompiled:
    if _is_onnx(path):
        from stagec.graph.part import program_of  # Other files are opened without that package.

        graph = stagec.onnx.load(path)
        weights = program_of(graph, "reading the weights").weights
        return Uncompiled(graph.staged(), weights, graph.output_names())
    with needing_mlir():
        return Uncompiled(compilation.parse(path))


def open_graph(path: Path) -> ModelGraph:
    """The graph of a module, or of the one that an artifact was compiled from."""
    if _is_onnx(path):
        return stagec.onnx.load(path)
    if not is_artifact(path):
        return open_uncompiled(path).staged.graph
    module = module_in(read_file(path))
    with needing_mlir("reading an artifact's graph needs MLIR"):
        return compilation.parse(module).graph


def module_in(artifact: Artifact) -> str:
    if artifact.module_text is None:
        raise InvalidValueError("the artifact was exported from a pickle, and holds no module")
    return artifact.module_text


def open_function(
    options: argparse.Namespace, weights: Mapping[str, object] | None
) -> tuple[CompiledFunction, Sequence[str] | None]:
    """The file's program with `weights`, or else its own; and the names of its outputs, if any."""
    if not is_artifact(options.file):
        staged, own_weights, names = open_uncompiled(options.file)
        if options.device is not None:
            staged = staged.to(DeviceRef.parse(options.device))
        weights = own_weights if weights is None else weights
        with needing_mlir():
            return staged.compile(weights, quantize=options.quantize, tf32=options.tf32), names
    for option in ("quantize", "device", "tf32"):
        if getattr(options, option):
            raise InvalidValueError(
                f"--{option} applies to a module; an artifact is already compiled"
            )
    return load(options.file, weights), None


def read_weights(options: argparse.Namespace) -> Mapping[str, object] | None:
    path = options.weights
    if path is None:
        return None
    return read_archive(path) if path.suffix == ".npz" else load_weights(path)


@contextmanager
def needing_mlir(reason: str = "without MLIR, stagec opens only artifacts") -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"{reason}: {error}") from error
