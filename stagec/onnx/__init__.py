"""Reading and writing ONNX models. It needs the `onnx` extra."""

import importlib.util

from stagec.errors import MissingPackageError
from stagec.support.process import uninterrupted

if importlib.util.find_spec("onnx") is None:
    raise MissingPackageError("ONNX models need the package onnx: pip install onnx")

with uninterrupted():  # An import of `onnx` that was broken off cannot be repeated.
    # Whole, before any of its modules: two threads that come in by both ways deadlock.
    import stagec.graph  # noqa: F401
    from stagec.onnx.backend import Backend
    from stagec.onnx.exporter import to_model
    from stagec.onnx.importer.errors import InvalidModelError
    from stagec.onnx.importer.loading import load
    from stagec.onnx.importer.node import OnnxNode
    from stagec.onnx.importer.registry import register_converter, unregister_converter

__all__ = [
    "Backend",
    "InvalidModelError",
    "OnnxNode",
    "load",
    "register_converter",
    "to_model",
    "unregister_converter",
]
