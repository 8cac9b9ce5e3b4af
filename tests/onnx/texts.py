"""Models written in ONNX's text format, and their comparison with ONNX Runtime."""

import os
from collections import Counter

import numpy as np
import onnx

import stagec.onnx
from tests.helpers import assert_close

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def parsed(text, opset=18, functions="", **weights):
    """The model of a graph's text. It may use the domain "my"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}\n{functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def ints(*entries):
    return np.array(entries, np.int64)


def by_onnx_runtime(model, feeds):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, *calls, graph=None):
    """One compiled graph must give ONNX Runtime's results for each list of inputs. Gives it."""
    graph = graph or stagec.onnx.load(model)
    graph.finalize()
    for inputs in calls:
        expected = by_onnx_runtime(model, dict(zip(graph.input_names(), inputs, strict=True)))
        for name, ours, theirs in zip(
            graph.output_names(), graph.run(inputs), expected, strict=True
        ):
            assert_close(ours, theirs, label=name)
    return graph


def op_counts(graph):
    return Counter(node.op_code.name for part in (graph, *graph.bodies()) for node in part.nodes())
