"""Starts each peer with the benchmark's thread count, and without telemetry.

Peers are imported on use, so that a worker holds only its own.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks import settings
from benchmarks.peers import exports


def pytorch() -> Any:
    """The module `torch`, set up for inference."""
    import torch

    torch.set_num_threads(settings.threads())
    torch.set_grad_enabled(False)
    return torch


def torch_compile(module: Any) -> Any:
    """`module` compiled for fixed shapes. Freezing lets the compiler fold and pack its weights."""
    torch = pytorch()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(exports.cache_folder() / "inductor")
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    return torch.compile(module, dynamic=False)


def pretrained(architecture: str, folder: Path, **options: Any) -> Any:
    """A model of `transformers` in float32, by the name of its class."""
    torch = pytorch()
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    load = getattr(transformers, architecture).from_pretrained
    return load(folder, dtype=torch.float32, **options).eval()


def onnx_session(model: Path | bytes) -> Any:
    """A session of ONNX Runtime, which applies all of its optimizations by default."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino() -> Any:
    """The module `openvino`. It falls back to a stub if its telemetry cannot be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def openvino_request(model: Any) -> Any:
    """An inference request of OpenVINO, tuned for latency, with float32 throughout."""
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "INFERENCE_NUM_THREADS": settings.threads(),
        # Otherwise it takes one thread where the two processors are siblings on one core.
        "ENABLE_HYPER_THREADING": True,
    }
    return openvino().Core().compile_model(model, "CPU", properties).create_infer_request()


def llama_cpp() -> Any:
    """llama.cpp's C interface, with its log switched off."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp
