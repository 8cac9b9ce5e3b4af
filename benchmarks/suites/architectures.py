"""Architectures of many families, loaded from ONNX, against ONNX Runtime and OpenVINO."""

from benchmarks.surveys import architecture_suite
from benchmarks.workloads.architectures import TUNED

SUITE = architecture_suite("Architectures", TUNED)
