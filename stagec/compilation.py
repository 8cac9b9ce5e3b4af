"""Staging Python functions, sharing their repeated blocks, and compiling them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from stagec.errors import InvalidTypeError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.hints import explaining_calls
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tracing.staging import choose_name, trace_entry
from stagec.frontend.tracing.static_objects import as_stored
from stagec.frontend.tracing.subgraphs import as_subgraph
from stagec.ir.quantization import Quantization, as_quantization
from stagec.ir.types import ShapedType
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling.signature import Signature
from stagec.support.files import as_path
from stagec.support.process import importing

__all__ = ["CompiledFunction", "StagedGraph", "as_subgraph", "compile", "parse", "stage"]


@explaining_calls
def stage(
    fn: Callable[..., Any], name: str | None = None, allow_subgraphs: bool = True
) -> Callable[..., StagedGraph]:
    """A function that takes specs in place of `fn`'s tensors, and traces `fn` on them.

    A spec is a `TensorType`, a `BufferType`, or an example tensor or array. Any other argument is
    static. With `allow_subgraphs=False`, every shared body is inlined at its sites.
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
    """Like `stage`, but goes on to compile the graph and to bind `weights`.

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

    An `os.PathLike` names a file of text or bytecode. A `str` is always text.
    """
    with importing:
        from stagec.frontend.staged import check_is_no_path, read_module
        from stagec.ir.mlir import from_mlir

    if isinstance(module, os.PathLike):
        file = as_path(module)
        program = from_mlir(read_module(file), file_name=str(file))
    else:
        check_is_no_path(module)
        program = from_mlir(module)
    return StagedGraph(program, as_stored(Signature.read(program)))


def _refuse_spec(option: object, function: str) -> None:
    if isinstance(option, ShapedType) or is_array(option):
        raise InvalidTypeError(f"specs go in a second call: {function}(fn)(*specs)")
