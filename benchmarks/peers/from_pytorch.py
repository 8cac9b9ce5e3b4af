"""Runs a PyTorch module on PyTorch, and its export on ONNX Runtime and OpenVINO."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benchmarks.peers import exports, runtimes
from benchmarks.suite import Contender, Turn
from benchmarks.timing import fastest, repeated


class Model(NamedTuple):
    """`build(checkpoint)` is a module from `inputs` to one tensor.

    `fused(checkpoint)` is an ONNX model of the same, in the fused operators of ONNX Runtime.
    """

    checkpoint: Path
    build: Callable[[Path], Any]
    inputs: Sequence[np.ndarray]
    fused: Callable[[Path], Any] | None = None


Describe: TypeAlias = Callable[[str], Model]


def peers(describe: Describe) -> dict[str, Contender]:
    """The four peers, for the model that `describe` gives for the name of a case."""
    return {
        "PyTorch eager": partial(_eager, describe),
        "torch.compile": partial(_compiled, describe),
        "ONNX Runtime": partial(_onnx_runtime, describe),
        "OpenVINO": partial(_openvino, describe),
    }


def _tensors(model: Model) -> tuple[Any, ...]:
    return tuple(map(runtimes.pytorch().tensor, model.inputs))


def _eager(describe: Describe, case: str) -> Turn:
    model = describe(case)
    return repeated(partial(model.build(model.checkpoint), *_tensors(model)))


def _compiled(describe: Describe, case: str) -> Turn:
    model = describe(case)
    return repeated(
        partial(runtimes.torch_compile(model.build(model.checkpoint)), *_tensors(model))
    )


def _export(model: Model) -> Path:
    """An ONNX file for exactly the shapes of the inputs."""

    def write(path: Path) -> None:
        module, export = model.build(model.checkpoint), runtimes.pytorch().onnx.export
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        export(module, _tensors(model), path, opset_version=18, external_data=False, verbose=False)

    versions = [metadata.version(package) for package in ("torch", "transformers")]
    recipe = inspect.getsource(model.build), [array.shape for array in model.inputs], versions
    return exports.cached(model.checkpoint, repr(recipe), write)


def _onnx_runtime(describe: Describe, case: str) -> Turn:
    model = describe(case)

    def turn(file: Path | bytes) -> Turn:
        session = runtimes.onnx_session(file)
        feed = dict(zip([x.name for x in session.get_inputs()], model.inputs, strict=True))
        return repeated(lambda: session.run(None, feed)[0])

    exported = turn(_export(model))
    if model.fused is None:
        return exported
    return fastest(exported, turn(model.fused(model.checkpoint).SerializeToString()))


def _openvino(describe: Describe, case: str) -> Turn:
    model = describe(case)
    request, inputs = runtimes.openvino_request(_export(model)), list(model.inputs)
    return repeated(lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0])
