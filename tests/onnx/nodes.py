"""Models of one node, for comparisons with ONNX Runtime."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import stagec.onnx
from tests.helpers import assert_close
from tests.onnx.texts import by_onnx_runtime


def model_with(nodes, inputs, outputs=("y",), opset=21, ml_opset=3, **weights):
    """`inputs` are arrays, or pairs of an array and its declared shape."""
    declared = []
    for name, x in inputs.items():
        x, shape = x if isinstance(x, tuple) else (x, x.shape)
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        declared.append(helper.make_tensor_value_info(name, code, shape))
    stored = [
        x if isinstance(x, TensorProto) else numpy_helper.from_array(x, name)
        for name, x in weights.items()
    ]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    versions = {"": opset, "com.microsoft": 1, "ai.onnx.ml": ml_opset}
    return helper.make_model(
        helper.make_graph(nodes, "g", declared, results, stored),
        opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
        ir_version=11,
    )


def node(op, inputs, outputs="y", **attributes):
    """`op` may begin with its domain, and the names are separated by commas."""
    domain, _, op_type = op.rpartition(".")
    return helper.make_node(
        op_type, inputs.split(","), outputs.split(","), domain=domain, **attributes
    )


def compare(model, *feeds):
    """One compiled graph must give ONNX Runtime's results for all the `feeds`. Gives it."""
    graph = stagec.onnx.load(model)
    graph.finalize()
    for given in feeds:
        for ours, theirs in zip(graph.run(given), by_onnx_runtime(model, given), strict=True):
            assert_close(np.asarray(ours), theirs)
    return graph


def compare_node(op, inputs, outputs="y", opset=21, **attributes):
    """Compares one node, whose inputs are the arrays in `inputs`, in their order."""
    only = node(op, ",".join(inputs), outputs, **attributes)
    return compare(model_with([only], inputs, outputs.split(","), opset), inputs)
