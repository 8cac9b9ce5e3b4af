"""The entry points of the export, and the checks of their arguments."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from stagec.graph.access import program_of
from stagec.graph.core.program import Program
from stagec.graph.errors import InvalidArgumentError, check_type, checked_int, strict_int
from stagec.graph.model import ModelGraph
from stagec.onnx.exporter import writing
from stagec.onnx.exporter.model import Draft, draft_of
from stagec.support.files import as_path
from stagec.support.formats import Format, check_output

OLDEST_OPSET = 11
#: The first opset with `Attention` and `RMSNormalization`.
DEFAULT_OPSET = 23


def to_model(
    graph: ModelGraph,
    *,
    opset_version: int = 0,
    contrib_ops: bool = True,
    optimize: bool = True,
    producer_name: str = "",
) -> onnx.ModelProto:
    """What `graph.export_onnx` would write, in memory, with a copy of every weight."""
    check_type(graph, ModelGraph, "graph")
    program = program_of(graph, "to_model()")
    with _drafting(program, opset_version, contrib_ops, optimize, producer_name) as draft:
        return writing.in_memory(draft)


def save(
    program: Program,
    path: str | os.PathLike[str],
    *,
    opset_version: int = 0,
    contrib_ops: bool = True,
    optimize: bool = True,
    save_as_external_data: bool | None = None,
    producer_name: str = "",
) -> None:
    """What `ModelGraph.export_onnx` does."""
    target = as_path(path)
    check_output(target, Format.ONNX)
    if save_as_external_data is not None:
        check_type(save_as_external_data, bool, "save_as_external_data")
    with _drafting(program, opset_version, contrib_ops, optimize, producer_name) as draft:
        writing.write(draft, target, save_as_external_data)


@contextmanager
def _drafting(
    program: Program, opset_version: int, contrib_ops: bool, optimize: bool, producer_name: str
) -> Iterator[Draft]:
    """The model of `program`, which cannot change until its weights have been read."""
    check_type(contrib_ops, bool, "contrib_ops")
    check_type(optimize, bool, "optimize")
    check_type(producer_name, str, "producer_name")
    opset = DEFAULT_OPSET
    if strict_int(opset_version, "opset_version") != 0:
        newest = onnx.defs.onnx_opset_version()
        opset = checked_int(opset_version, "an opset_version other than 0", OLDEST_OPSET, newest)
    with program.guard.reading("export_onnx()", admits_own_change=False):
        try:
            draft = draft_of(program, opset, optimize, producer_name or "stagec")
        except UnicodeEncodeError as error:
            message = f"ONNX holds names as UTF-8, which cannot spell {error.object!r}"
            raise InvalidArgumentError(message) from None
        yield draft
