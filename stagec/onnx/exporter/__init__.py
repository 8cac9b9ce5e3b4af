"""Writes a graph of the IR as an ONNX model. It knows nothing of `ModelGraph`, which calls it.

`model` builds the model, and `writing` adds the weights and writes the files. `rules` holds the
translation of each op, which adds ONNX nodes to a `scope.Scope`. The rules use `dtypes` to choose a
dtype that runtimes take, `sizes` to compute symbolic sizes, and `assertions` to check a run.
`signed_zeros` is a pass that runs beforehand.
"""

from stagec.onnx.exporter.model import DEFAULT_OPSET, NEWEST_OPSET, OLDEST_OPSET, build_model

__all__ = ["DEFAULT_OPSET", "NEWEST_OPSET", "OLDEST_OPSET", "build_model"]
