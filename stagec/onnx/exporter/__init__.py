"""Writes a `ModelGraph` as an ONNX model, to a file or in memory."""

from stagec.onnx.exporter.api import DEFAULT_OPSET, OLDEST_OPSET, save, to_model

__all__ = ["DEFAULT_OPSET", "OLDEST_OPSET", "save", "to_model"]
