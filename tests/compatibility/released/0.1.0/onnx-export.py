import numpy as np
import onnx

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.graph import trace


def block(x):
    w = F.constant_external("w", TensorType("float32", [4, 4]), is_placeholder=True)
    return F.relu(x @ w)


def network(x):
    for prefix in ("first.", "second."):
        x = compilation.as_subgraph(block, prefix=prefix)(x)
    return {"y": x}


weights = {name: np.eye(4, dtype=np.float32) for name in ("first.w", "second.w")}
graph = trace(network, TensorType("float32", ["batch", 4]), weights=weights)
graph.export_onnx("network.onnx")

model = onnx.load("network.onnx")
assert [function.name for function in model.functions] == ["block"]
assert [node.input[1] for node in model.graph.node] == ["first.w", "second.w"]
assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
