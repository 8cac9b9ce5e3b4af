"""`ModelGraph.export_onnx`: checks its arguments, and hands the program to the ONNX exporter."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stagec.graph.access import program_of
from stagec.graph.core.program import Program
from stagec.graph.errors import InvalidArgumentError, check_type, checked_int, strict_int
from stagec.support.files import as_path
from stagec.support.formats import Format, check_output
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph
    from stagec.onnx.exporter.writing import ExportedModel


def export_onnx(
    graph: ModelGraph,
    path: str | os.PathLike[str],
    *,
    opset_version: int = 0,
    contrib_ops: bool = True,
    optimize: bool = True,
    save_as_external_data: bool | None = None,
    producer_name: str = "",
) -> None:
    """Writes the graph and its weights as an ONNX model, before or after `finalize`.

    The weights are those that the graph runs with, before any `quantize`. They are read one at
    a time, and the files replace any old ones only once they are complete.

    - `opset_version` is from 11 to the newest that the installed `onnx` knows, and 0 stands
      for 23. The IR version is the oldest that has this opset and local functions.
    - `contrib_ops` allows operators of the domain `com.microsoft`. Every graph is written in
      standard operators, so both values give the same file.
    - `optimize` folds constants, composes transposes, merges equal nodes and drops unread
      ones. Only the file changes, not this graph.
    - `save_as_external_data` puts the weights in `<path>.data`. With None, only a model of
      over 2 GiB does so.
    - `producer_name` is what the model records as its producer. By default it is `stagec`.

    If it raises an error, it writes nothing:

    - `UnsupportedError` names a node that has no ONNX form. The manual's page on limits lists
      those.
    - `MissingPackageError` says that `onnx` is not installed.
    - `WeightError` says that the weights are not bound, or that one has changed in its
      checkpoint or mapping since it was bound.
    - `InvalidArgumentError` is raised for an unknown opset, for an input and a different output
      of one name, for over 2 GiB with `save_as_external_data=False`, and for external data if
      `path` is a link. Its `code_name` is `"FAILED_PRECONDITION"` if the graph is a body of a
      model, or if `optimize`, `finalize`, `to` or an edit is in flight.
    - `TypeError` is raised for a path or an option of the wrong type.
    """
    program, target = program_of(graph, "export_onnx()"), as_path(path)
    check_output(target, Format.ONNX)
    if save_as_external_data is not None:
        check_type(save_as_external_data, bool, "save_as_external_data")
    with exported(program, opset_version, contrib_ops, optimize, producer_name) as model:
        model.write(target, save_as_external_data)


@contextmanager
def exported(
    program: Program, opset_version: int, contrib_ops: bool, optimize: bool, producer_name: str
) -> Iterator[ExportedModel]:
    """The ONNX model of `program`. The program cannot change while its weights are being read."""
    with importing:
        from stagec.onnx import exporter  # Raises `MissingPackageError` without onnx.

    check_type(contrib_ops, bool, "contrib_ops")
    check_type(optimize, bool, "optimize")
    check_type(producer_name, str, "producer_name")
    opset = strict_int(opset_version, "opset_version") or exporter.DEFAULT_OPSET
    checked_int(
        opset, "an opset_version other than 0", exporter.OLDEST_OPSET, exporter.NEWEST_OPSET
    )
    with program.guard.reading("export_onnx()", admits_own_change=False):
        program.stores()  # The nodes of a body have names once it is opened.
        emission = program.emission()
        try:
            model = exporter.build_model(
                emission.graph,
                inputs=[node.name for node in program.entry.inputs],
                outputs=[output.name for output in program.entry.outputs],
                name_of=emission.name_of,
                weights=program.weights,
                snapshots=program.snapshots,
                opset=opset,
                optimize=optimize,
                producer_name=producer_name or "stagec",
            )
        except UnicodeEncodeError as error:
            message = f"ONNX holds names as UTF-8, which cannot spell {error.object!r}"
            raise InvalidArgumentError(message) from None
        yield model
