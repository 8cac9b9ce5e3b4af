"""`ModelGraph.export_onnx`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from stagec.graph.access import program_of
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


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
    """Writes the graph and its weights as an ONNX model. A refusal writes nothing.

    `opset_version` is 11 or later, or 0 for the default. `contrib_ops` allows operators outside
    the standard, though no graph needs one. `optimize` folds, merges and drops nodes in the
    file, not in this graph. `save_as_external_data` puts the weights in `<path>.data`; with
    None, only a model above 2 GiB does so.
    """
    with importing:
        import stagec.onnx  # Raises `MissingPackageError` without onnx.

    stagec.onnx.exporter.save(
        program_of(graph, "export_onnx()"),
        path,
        opset_version=opset_version,
        contrib_ops=contrib_ops,
        optimize=optimize,
        save_as_external_data=save_as_external_data,
        producer_name=producer_name,
    )
