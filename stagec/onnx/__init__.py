"""Reads and writes ONNX models. It needs the package `onnx`, which the extra `onnx` installs.

`importer` turns a model into a `ModelGraph`. `session` runs one behind ONNX Runtime's interface,
and `backend` behind ONNX's own. `exporter` writes a model for `ModelGraph.export_onnx`. `protos`
holds what both directions share.
"""

from __future__ import annotations

import importlib.util

from stagec.errors import MissingPackageError
from stagec.support.process import uninterrupted

if importlib.util.find_spec("onnx") is None:
    raise MissingPackageError("ONNX models need the package onnx: pip install onnx")

with uninterrupted():  # An import of `onnx` that was broken off cannot be repeated.
    from onnx import ModelProto

    # Each package is imported whole before any of its modules, or else two threads can deadlock.
    from stagec.graph import ModelGraph, exporting
    from stagec.graph.access import program_of
    from stagec.graph.errors import check_type
    from stagec.onnx import exporter, importer  # noqa: F401
    from stagec.onnx.backend import Backend
    from stagec.onnx.importer.errors import InvalidModelError
    from stagec.onnx.importer.loading import load
    from stagec.onnx.importer.node import OnnxNode
    from stagec.onnx.importer.registry import register_converter, unregister_converter
    from stagec.onnx.session import InferenceSession, SessionOptions

__all__ = [
    "Backend",
    "InferenceSession",
    "InvalidModelError",
    "OnnxNode",
    "SessionOptions",
    "load",
    "register_converter",
    "to_model",
    "unregister_converter",
]


def to_model(
    graph: ModelGraph,
    *,
    opset_version: int = 0,
    contrib_ops: bool = True,
    optimize: bool = True,
    producer_name: str = "",
) -> ModelProto:
    """Gives the model that `graph.export_onnx` would write, in memory, with a copy of every weight.

    The options and the errors are those of `ModelGraph.export_onnx`. A model of over 2 GiB does not
    fit in one `ModelProto`, and raises `InvalidArgumentError`.
    """
    check_type(graph, ModelGraph, "graph")
    program = program_of(graph, "to_model()")
    with exporting.exported(program, opset_version, contrib_ops, optimize, producer_name) as model:
        return model.to_proto()
