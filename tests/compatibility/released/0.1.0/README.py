import numpy as np

from stagec import TensorType, compilation
from stagec import functional as F


def block(x):
    w = F.constant_external("w", TensorType("float32", [64, 64]), is_placeholder=True)
    return x + F.gelu(F.layer_norm(x) @ w)


def model(x):
    for layer in range(96):
        x = compilation.as_subgraph(block, prefix=f"layers.{layer}.")(x)
    return x


rng = np.random.default_rng(0)
weights = {f"layers.{i}.w": rng.standard_normal((64, 64), np.float32) / 64 for i in range(96)}
run = compilation.compile(model, weights=weights)(TensorType("float32", ["tokens", 64]))

assert run.stats.kernels == 2  # For all 96 layers, and any number of tokens.
assert run(np.ones((10, 64), np.float32)).shape == (10, 64)
