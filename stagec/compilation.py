"""Staging Python functions, sharing their repeated blocks, and compiling them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stagec.errors import InvalidTypeError, ParseError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.hints import explaining_calls
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tracing.callables import choose_name
from stagec.frontend.tracing.staging import trace_entry
from stagec.frontend.tracing.static_objects import as_stored
from stagec.frontend.tracing.subgraphs import as_subgraph
from stagec.ir.quantization import Quantization, as_quantization
from stagec.ir.types import ShapedType
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.calling.signature import Signature
from stagec.support.files import as_path, reason_of
from stagec.support.formats import Format, check_input, format_by_name
from stagec.support.process import importing

__all__ = ["CompiledFunction", "StagedGraph", "as_subgraph", "compile", "parse", "stage"]


@explaining_calls
def stage(
    fn: Callable[..., Any], name: str | None = None, allow_subgraphs: bool = True
) -> Callable[..., StagedGraph]:
    """Returns a function that traces `fn` on specs, and gives a `StagedGraph`.

    Call it as `stage(fn)(*specs, **specs)`, with a spec in the place of each tensor. A spec is a
    `TensorType`, a `BufferType`, or an example tensor or array. Arguments and results may nest in
    tuples, lists, dicts, named tuples and dataclasses. Any other argument is static, a Python or
    NumPy scalar included: it is fixed at staging, and each call must repeat it unchanged. Globals
    and closures are read once, at staging.

    `name` names the program, and is that of `fn` by default. With `allow_subgraphs=False`, every
    shared body is inlined at its sites, and compiling outlines no repeated blocks.
    """
    _refuse_spec(name, "stage")
    entry_name = choose_name(fn, name)

    def stage_on(*args: Any, **kwargs: Any) -> StagedGraph:
        return StagedGraph(*trace_entry(fn, entry_name, allow_subgraphs, args, kwargs))

    return stage_on


@explaining_calls
def compile(
    fn: Callable[..., Any],
    weights: Mapping[str, object] | None = None,
    name: str | None = None,
    allow_subgraphs: bool = True,
    *,
    quantize: str | Quantization | None = None,
    tf32: bool = False,
) -> Callable[..., CompiledFunction]:
    """Like `stage`, but the function that it returns goes on to give a `CompiledFunction`.

    `weights` maps full names to arrays, and binding copies them. They are checked before anything
    is compiled, and one `WeightError` lists all that are missing or have the wrong type. Extra ones
    are ignored, except one that its layer was made without. With None, a program that declares
    weights needs `CompiledFunction.bind` before it is called.

    `quantize` stores the weights of matmuls in fewer bits: see `Quantization`. `tf32` lets a GPU
    round the operands of float32 matmuls to 10 bits of mantissa, for its tensor cores.
    """
    _refuse_spec(weights, "compile")
    quantization = as_quantization(quantize)
    stage_on = stage(fn, name, allow_subgraphs)

    def compile_for(*args: Any, **kwargs: Any) -> CompiledFunction:
        return stage_on(*args, **kwargs).compile(weights, quantize=quantization, tf32=tf32)

    return compile_for


def parse(module: object) -> StagedGraph:
    """The staged graph that MLIR text, bytecode or an `mlir.ir.Module` describes.

    An `os.PathLike` names a file of text or bytecode. A `str` is always text. A module that cannot
    be read, or is not valid, raises `ParseError`.
    """
    with importing:
        from stagec.ir.mlir import from_mlir

    if isinstance(module, os.PathLike):
        file = as_path(module)
        program = from_mlir(_read_module(file), file_name=str(file))
    else:
        _check_is_no_path(module)
        program = from_mlir(module)
    return StagedGraph(program, as_stored(Signature.read(program)))


def _read_module(path: Path) -> bytes:
    check_input(path, "an MLIR module", ParseError, Format.MLIR_TEXT, Format.MLIR_BYTECODE)
    try:
        return read_whole(path)
    except (OSError, ValueError) as error:
        raise ParseError(f"{str(path)!r} cannot be read: {reason_of(error)}") from error


def _check_is_no_path(module: object) -> None:
    """Refuses a file's name in place of MLIR text, which would have a brace."""
    if not isinstance(module, str) or "{" in module or "\n" in module:
        return
    if os.path.exists(module) or format_by_name(Path(module)):
        raise ParseError(
            f"a str is taken as MLIR text, but {module!r} is the name of a file; "
            f"to read that file, pass pathlib.Path({module!r})"
        )


def _refuse_spec(option: object, function: str) -> None:
    if isinstance(option, ShapedType) or is_array(option):
        raise InvalidTypeError(f"specs go in a second call: {function}(fn)(*specs)")
