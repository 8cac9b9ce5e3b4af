import numpy as np

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.graph import OpCode, Transform, trace


def block(x):
    return x + F.relu(x @ F.constant_external("w", TensorType("float32", [8, 8]), True))


def model(x):
    for layer in range(96):
        x = compilation.as_subgraph(block, prefix=f"{layer}.")(x)
    return {"y": x * 1}


weights = {f"{layer}.w": np.zeros((8, 8), np.float32) for layer in range(96)}
graph = trace(model, TensorType("float32", [Dim("rows", max=64), 8]), weights=weights)

body = graph.find_nodes(OpCode.Call)[0].body
(relu,) = body.find_nodes(OpCode.Relu)
body.replace([relu.output()], F.cos, [relu.input()])  # All 96 layers change.

def cos_to_sin(part):
    for node in part.find_nodes(OpCode.Cos):
        part.replace(node.outputs, F.sin, node.inputs)


mine = Transform(cos_to_sin, after=["fold_constants"], each_body=True)
report = graph.optimize([*graph.default_transforms(), mine])
assert report.converged and report.nodes_after == report.nodes_before - 1
assert [entry.name for entry in report.transforms if entry.changed] == [
    "fold_constants",
    "cos_to_sin",
]

graph.finalize()
(y,) = graph.run({"x": np.ones((4, 8), np.float32)})
assert y.to_numpy()[0, 0] == 1

graph.validate_shapes([[64, 8]])
assert graph.input_shape_domain("x").dims[0].max == 64
print(graph.bench({"x": [64, 8]}))
