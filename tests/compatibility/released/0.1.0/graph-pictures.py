from stagec import TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import trace


def block(x):
    return x + F.gelu(x @ F.constant_external("w", TensorType("float32", [64, 64]), True))


def model(x):
    for layer in range(12):
        x = as_subgraph(block, prefix=f"layers.{layer}.")(x)
    return x


graph = trace(model, TensorType("float32", ["batch", 64]))
graph.visualize("model.html")
