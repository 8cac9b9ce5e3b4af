"""ONNX files of 8-bit integers, as stagec, ONNX Runtime and OpenVINO each load them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.peers import exports, runtimes
from benchmarks.suite import STAGEC, Case, Profiled, Suite, Turn
from benchmarks.surveys import slowest_kernels
from benchmarks.timing import repeated
from benchmarks.workloads import onnx_exports
from benchmarks.workloads.onnx_exports import FAMILIES, Feeds

#: A code that one runtime rounds the other way changes all later layers, by whole steps.
_TOLERANCE = 0.15


class _Work(NamedTuple):
    file: Callable[[], Path]
    feeds: Callable[[], Feeds]


def _feeds(family: str, batch: int, length: int = 1) -> Feeds:
    return FAMILIES[family].feeds(onnx_exports.config_of(family), batch, length)


def _minilm_file() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def _minilm_feeds(batch: int, length: int) -> Feeds:
    feeds = _feeds("BERT", batch, length)
    return feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])}


def _quantize(source: Path, form: str, path: Path) -> None:
    """The weights get 7 bits. With 8, ONNX Runtime's sums saturate on a CPU without VNNI."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    batches = [_feeds("ResNet-50", 2)]
    quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: batches.pop() if batches else None),
        quant_format=QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
    )


def _resnet_file(form: str) -> Path:
    source = onnx_exports.exported("ResNet-50", "torchscript")
    recipe = f"{source.name} {form} {inspect.getsource(_quantize)}"
    return exports.cached(None, recipe, partial(_quantize, source, form))


_WORK = {
    f"MiniLM as published, {batch}x{length} tokens": _Work(
        _minilm_file, partial(_minilm_feeds, batch, length)
    )
    for batch, length in [(8, 128), (1, 16)]
} | {
    f"ResNet-50 as {form}, one image": _Work(
        partial(_resnet_file, form), partial(_feeds, "ResNet-50", 1)
    )
    for form in ("QDQ", "QOperator")
}


def on_stagec(case: str) -> Turn:
    import stagec.onnx

    graph, feeds = stagec.onnx.load(_WORK[case].file()), _WORK[case].feeds()
    graph.finalize()
    profile = partial(slowest_kernels, graph.compiled, *map(feeds.get, graph.input_names()))
    return Profiled(repeated(lambda: graph.run(feeds)[0]), profile)


def on_onnx_runtime(case: str) -> Turn:
    session, feeds = runtimes.onnx_session(_WORK[case].file()), _WORK[case].feeds()
    return repeated(lambda: session.run(None, feeds)[0])


def on_openvino(case: str) -> Turn:
    request, feeds = runtimes.openvino_request(_WORK[case].file()), _WORK[case].feeds()
    return repeated(lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0])


SUITE = Suite(
    "Quantized ONNX models",
    # OpenVINO cannot load the ops that the QOperator form takes from ONNX Runtime's own domain.
    [Case(name, 0.95, lacking=["OpenVINO"] if "QOperator" in name else []) for name in _WORK],
    {STAGEC: on_stagec},
    {"ONNX Runtime": on_onnx_runtime, "OpenVINO": on_openvino},
    tolerance=_TOLERANCE,
    mean_target=1.2,
)
