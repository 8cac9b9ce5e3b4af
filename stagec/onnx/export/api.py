"""The entry points of the export, and the checks of their arguments."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from stagec.errors import InvalidTypeError
from stagec.frontend.programs.files import as_path
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.model import ModelGraph
from stagec.graph.part import checked_int
from stagec.onnx.export import writing
from stagec.onnx.export.model import Draft, draft_of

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
    with _drafting(graph, opset_version, contrib_ops, optimize, producer_name) as draft:
        return writing.in_memory(draft)


def save(
    graph: ModelGraph,
    path: str | os.PathLike[str],
    *,
    opset_version: int = 0,
    contrib_ops: bool = True,
    optimize: bool = True,
    save_as_external_data: bool | None = None,
    producer_name: str = "",
) -> None:
    """`graph.export_onnx(path, ...)`."""
    target = as_path(path)
    if save_as_external_data is not None:
        _check_type(save_as_external_data, bool, "save_as_external_data")
    with _drafting(graph, opset_version, contrib_ops, optimize, producer_name) as draft:
        writing.write(draft, target, save_as_external_data)


@contextmanager
def _drafting(
    graph: ModelGraph, opset_version: int, contrib_ops: bool, optimize: bool, producer_name: str
) -> Iterator[Draft]:
    """The model of `graph`, which cannot change until its weights have been read."""
    _check_type(graph, ModelGraph, "graph")
    _check_type(contrib_ops, bool, "contrib_ops")
    _check_type(optimize, bool, "optimize")
    _check_type(producer_name, str, "producer_name")
    opset = DEFAULT_OPSET
    if checked_int(opset_version, "opset_version", -(2**63)) != 0:
        newest = onnx.defs.onnx_opset_version()
        opset = checked_int(opset_version, "an opset_version other than 0", OLDEST_OPSET, newest)
    graph._check_is_entry("export_onnx()")
    with graph._program.guard.reading("export_onnx()", admits_own_change=False):
        try:
            draft = draft_of(graph._program, opset, optimize, producer_name or "stagec")
        except UnicodeEncodeError as error:
            message = f"ONNX holds names as UTF-8, which cannot spell {error.object!r}"
            raise InvalidArgumentError(message) from None
        yield draft


def _check_type(value: object, kind: type, role: str) -> None:
    if not isinstance(value, kind):
        raise InvalidTypeError(f"{role} must be a {kind.__name__}, not {value!r:.80}")
