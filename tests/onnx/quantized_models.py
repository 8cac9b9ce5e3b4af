"""Small quantized models for tests, and their inputs."""

import numpy as np
import onnx

import stagec.onnx
from tests.onnx.texts import parsed

RANDOM = np.random.default_rng(0)


def model_of(nodes, inputs, outputs=("y",), **weights):
    """A model whose inputs are like these arrays, but with any size in their first axis."""
    model = parsed(f"g () => ({', '.join(outputs)}) {{ {nodes} }}", 21, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for name, x in inputs.items():
        shape = ["n", *x.shape[1:]] if name == "x" and x.ndim > 1 else x.shape
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    return model


def run(model, inputs):
    graph = stagec.onnx.load(model)
    graph.finalize()
    return graph, [np.asarray(y) for y in graph.run(inputs)]


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)
