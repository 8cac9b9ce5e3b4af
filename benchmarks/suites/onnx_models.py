"""ONNX files with dynamic sizes, as stagec and ONNX Runtime each load them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.timing import repeated
from benchmarks.workloads import onnx_exports
from benchmarks.workloads.onnx_exports import EXPORTERS, FAMILIES, Feeds


class _Work(NamedTuple):
    file: Callable[[], Path]
    feeds: Callable[[], Feeds]


def _published_file() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _published_feeds(batch: int, length: int) -> Feeds:
    feeds = _feeds("BERT", batch, length)
    return feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])}


def _feeds(name: str, *sizes: int) -> Feeds:
    return FAMILIES[name].feeds(onnx_exports.config_of(name), *sizes)


#: The family, and its batch, length and past.
_EXPORTED = {
    "ResNet-50, one image": ("ResNet-50", [1, 1]),
    "BERT, 2x128 tokens": ("BERT", [2, 128]),
    "ViT, one image": ("ViT", [1, 1]),
    "Whisper-tiny encoder": ("Whisper encoder", [1, 1]),
    "GPT-2 prefill of 128": ("GPT-2", [1, 128, 0]),
    "GPT-2 step after 128": ("GPT-2", [1, 1, 128]),
}
_WORK = {
    f"MiniLM as published, {batch}x{length} tokens": _Work(
        _published_file, partial(_published_feeds, batch, length)
    )
    for batch, length in [(8, 128), (1, 32)]
} | {
    f"{case}, {exporter}": _Work(
        partial(onnx_exports.exported, family, exporter), partial(_feeds, family, *sizes)
    )
    for case, (family, sizes) in _EXPORTED.items()
    for exporter in EXPORTERS
}


def on_stagec(case: str) -> Turn:
    import stagec.onnx

    graph, feeds = stagec.onnx.load(_WORK[case].file()), _WORK[case].feeds()
    graph.finalize()
    return repeated(lambda: graph.run(feeds)[0])


def on_onnx_runtime(case: str) -> Turn:
    session, feeds = runtimes.onnx_session(_WORK[case].file()), _WORK[case].feeds()
    return repeated(lambda: session.run(None, feeds)[0])


SUITE = Suite(
    "ONNX models",
    [Case(name, 0.9) for name in _WORK],
    {STAGEC: on_stagec},
    {"ONNX Runtime": on_onnx_runtime},
    mean_target=1.0,
)
