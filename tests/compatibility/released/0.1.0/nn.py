import numpy as np
from safetensors.numpy import save_file

import stagec
from stagec import TensorType, compilation, nn
from stagec import functional as F


class Block(nn.Module):
    def __init__(self, width):
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)
        self.gain = nn.Parameter([width])

    def forward(self, x):
        return x + self.gain * F.gelu(self.linear(self.norm(x)))


class Model(nn.Module):
    def __init__(self, width, depth):
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


model = Model(width=8, depth=4)
staged = compilation.stage(model)(TensorType("float32", ["batch", 8]))
assert str(staged.weights["layers.3.linear.weight"]) == "float32[8, 8]"
assert str(staged).count("func.func") == 2  # The entry, and one body for the four layers.

tied = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100, bias=False))
tied[1].weight = tied[0].weight
assert list(compilation.stage(tied)(TensorType("int64", ["count"])).weights) == ["0.weight"]

arrays = {f"net.{name}": np.ones(p.shape, np.float32) for name, p in model.named_parameters()}
save_file(arrays, "model.safetensors")

weights = stagec.load_weights("model.safetensors").renamed(lambda name: name.removeprefix("net."))
assert weights.stored["layers.0.gain"].shape == (8,)  # Known without reading the data.
run = staged.compile(weights)
assert run(np.zeros((2, 8), np.float32)).shape == (2, 8)
