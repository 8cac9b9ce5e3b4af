"""Starts each peer with the benchmark's thread count, and without telemetry.

Peers are imported on use, so that a worker holds only its own.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from benchmarks import settings


def pytorch() -> Any:
    """The module `torch`, set up for inference."""
    import torch

    torch.set_num_threads(settings.threads())
    torch.set_grad_enabled(False)
    return torch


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
