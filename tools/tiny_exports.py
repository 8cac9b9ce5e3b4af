"""The tiny architectures as ONNX files, by each of PyTorch's exporters."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import exports
from benchmarks.workloads.onnx_exports import first_output, write_onnx
from tools.tiny_models import ARCHITECTURES, SIZES, build


def exported(name: str, exporter: str) -> Path | None:
    """The file, in which each axis that differs between the sizes is dynamic. It is made once.

    Gives None if PyTorch cannot export the architecture.
    """
    make, settings = ARCHITECTURES[name]
    feeds, other = make(*SIZES[0]), make(*SIZES[1])
    axes = {
        key: {
            axis: f"{key}_{axis}" if axis else "batch"
            for axis in range(x.ndim)
            if x.shape[axis] != other[key].shape[axis]
        }
        for key, x in feeds.items()
    }

    def write(path: Path) -> None:
        model = build(name)
        try:
            write_onnx(model, first_output, feeds, axes, exporter, path)
        except Exception:  # The exporters raise errors of many classes.
            path.write_bytes(b"")

    recipe = name, exporter, axes, settings, version("torch"), version("transformers")
    path = exports.cached(None, repr(recipe), write)
    return path if path.stat().st_size else None
