"""Opens the file that a command works on: an artifact, a module or an ONNX model."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stagec import compilation
from stagec.compilation import CompiledFunction, StagedGraph
from stagec.errors import InvalidValueError, UnsupportedError
from stagec.frontend.compiled import load
from stagec.ir.dtypes import Array
from stagec.ir.quantization import Quantization
from stagec.ir.types import DeviceRef
from stagec.runtime.artifacts.container import MAGIC
from stagec.runtime.artifacts.files import read_file
from stagec.runtime.artifacts.functions import Artifact
from stagec.runtime.weights.checkpoint import files_of
from stagec.runtime.weights.files import load_weights
from stagec.support.files import check_is_no_input
from stagec.support.formats import Format, check_input, format_by_content, format_by_name
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.graph import ModelGraph

_PROGRAMS = (Format.ARTIFACT, Format.MLIR_TEXT, Format.MLIR_BYTECODE, Format.ONNX)


def is_artifact(path: Path) -> bool:
    """Tells by the first bytes, so that a truncated artifact is still reported as one."""
    if format_by_content(path) in (Format.NPY, Format.NPZ):
        raise InvalidValueError(f"{str(path)!r} holds arrays; an artifact or a module comes first")
    check_input(path, "an artifact, a module or an ONNX model", InvalidValueError, *_PROGRAMS)
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
    if not start:
        raise InvalidValueError(f"{str(path)!r} is empty")
    return MAGIC.startswith(start)


class Uncompiled(NamedTuple):
    """A module, or an ONNX model with the weights that it holds and its names for its outputs."""

    staged: StagedGraph
    weights: Mapping[str, object] | None = None
    output_names: Sequence[str] | None = None


def _is_onnx(path: Path) -> bool:
    """Goes by the first bytes, or else by the name, so that a damaged model gets ONNX's error."""
    return (format_by_content(path) or format_by_name(path)) is Format.ONNX


def open_function_for(
    options: argparse.Namespace,
    weights: Mapping[str, object] | None,
    read_inputs: Callable[[Sequence[str]], Sequence[Array]],
) -> tuple[CompiledFunction, Sequence[str] | None, Sequence[Array]]:
    """Like `open_function`, with the arguments too. An ONNX model is compiled for their case."""
    if is_artifact(options.file) or not _is_onnx(options.file):
        function, names = open_function(options, weights)
        return function, names, read_inputs(function._program.signature.paths)
    with importing:
        from stagec.cli.onnx_files import compiled_for_inputs

    settings = DeviceRef.parse(options.device or "cpu"), _quantization(options), options.tf32
    with needing_mlir():
        function, names, arguments = compiled_for_inputs(options.file, read_inputs, *settings)
    return function if weights is None else function.bind(weights), names, arguments


def open_uncompiled(path: Path, dim_names: Collection[str] = ()) -> Uncompiled:
    """Opens a module or an ONNX model. `dim_names` are the dims that the user has named."""
    if _is_onnx(path):
        with importing:
            from stagec.cli.onnx_files import usual_graph

        graph = usual_graph(path, dim_names)
        return Uncompiled(graph.staged(), graph._program.weights, graph.output_names())
    with needing_mlir():
        return Uncompiled(compilation.parse(path))


def open_graph(path: Path) -> ModelGraph:
    """The graph of a module or a model, or of the module that an artifact was compiled from."""
    if _is_onnx(path):
        with importing:
            from stagec.cli.onnx_files import folded_graph

        return folded_graph(path)
    if not is_artifact(path):
        staged = open_uncompiled(path).staged
    else:
        module = module_in(read_file(path))
        with needing_mlir("reading an artifact's graph needs MLIR"):
            staged = compilation.parse(module)
    graph: ModelGraph = staged.graph
    return graph


def module_in(artifact: Artifact) -> str:
    if not isinstance(text := artifact.function.source, str):
        raise InvalidValueError("the artifact was exported from a pickle, and holds no module")
    return text


def open_function(
    options: argparse.Namespace,
    weights: Mapping[str, object] | None,
    dim_names: Collection[str] = (),
) -> tuple[CompiledFunction, Sequence[str] | None]:
    """The file's program with `weights`, or else its own; and the names of its outputs, if any."""
    if not is_artifact(options.file):
        quantization = _quantization(options)
        staged, own_weights, names = open_uncompiled(options.file, dim_names)
        if options.device is not None:
            staged = staged.to(DeviceRef.parse(options.device))
        weights = own_weights if weights is None else weights
        with needing_mlir():
            return staged.compile(weights, quantize=quantization, tf32=options.tf32), names
    for option in ("quantize", "activations", "device", "tf32"):
        if getattr(options, option):
            raise InvalidValueError(
                f"--{option} applies to a module; an artifact is already compiled"
            )
    return load(options.file, weights), None


def _quantization(options: argparse.Namespace) -> Quantization | None:
    if options.quantize is not None:
        return Quantization(options.quantize, activations=options.activations)
    if options.activations:
        raise InvalidValueError("--activations needs --quantize, which names the format")
    return None


def read_weights(options: argparse.Namespace) -> Mapping[str, object] | None:
    return None if options.weights is None else load_weights(options.weights)


def check_output_is_no_input(output: Path, options: argparse.Namespace, weights: object) -> None:
    """Refuses an output that is the program's file, an input, or a file behind these weights."""
    named = [options.file, options.weights, *getattr(options, "inputs", ())]
    check_is_no_input(output, [*filter(None, named), *files_of(weights)])


@contextmanager
def needing_mlir(reason: str = "without MLIR, stagec opens only artifacts") -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"{reason}: {error}") from error
