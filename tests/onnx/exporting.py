"""Exports a function, and runs the model in ONNX Runtime."""

import ctypes
import os

import numpy as np
import onnx

from stagec import DType
from stagec.frontend.staged import StagedGraph
from stagec.graph import ModelGraph, trace
from stagec.ir.dtypes import as_dtype
from stagec.ir.graph import Module
from stagec.onnx import load, to_model
from stagec.runtime.calling.signature import Signature
from tests.helpers import assert_close, spec_of
from tests.reference import interpret

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()


def session_of(model):
    """A session for a model or its path, which the checker must accept."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_onnx(model, arrays):
    session = session_of(model)
    feeds = {x.name: _ort_value(a) for x, a in zip(session.get_inputs(), arrays, strict=True)}
    return [_array(value) for value in session.run_with_ort_values(None, feeds)]


def _ort_value(array):
    array = np.array(array, order="C")
    if as_dtype(array.dtype) is not DType.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(np.uint16)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def _array(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    array = np.empty(value.shape(), DType.bfloat16.dtype)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def model_graph_of(entry, weights=None):
    """The `ModelGraph` of a graph that was built node by node."""
    return ModelGraph.from_staged(StagedGraph(Module(entry), Signature.flat(entry)), weights)


def op_types(model):
    """The ops of the main graph and of the functions, constants aside."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return [node.op_type for node in nodes if node.op_type != "Constant"]


def interpreted(graph, arrays):
    """What stagec defines the outputs of a graph with bound weights to be."""
    weights = {name: tensor.to_numpy() for name, tensor in graph.constants().items()}
    with np.errstate(all="ignore"):
        return interpret(graph.staged()._program, arrays, weights)


def check_graph(graph, arrays, labels=None, **options):
    """The model of `graph`, which must give its values in ONNX Runtime and when loaded back."""
    model = to_model(graph, **options)
    expected = interpreted(graph, arrays)
    labels = labels or graph.output_names()
    runs = {"ONNX Runtime": run_onnx(model, arrays), "loaded": interpreted(load(model), arrays)}
    for way, results in runs.items():
        for label, actual, wanted in zip(labels, results, expected, strict=True):
            assert_close(actual, wanted, label=f"{label}, {way}, {options}")
    return model


def check_export(function, *arrays, symbolic=False, **options):
    graph = trace(function, *(spec_of(x, symbolic) for x in arrays))
    return check_graph(graph, arrays, **options)
