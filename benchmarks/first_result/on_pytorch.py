"""The deep transformer on PyTorch, with one `torch.compile` of the layer for all layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.first_result import model
from benchmarks.first_result.model import HEAD_SIZE, HEADS, TOKENS, WIDTH


def first_result(x: np.ndarray, weights: model.Weights) -> object:
    import torch
    from torch.nn import functional as F

    def layer(x: Any, w: dict[str, Any]) -> Any:
        h = F.layer_norm(x, [WIDTH], w["norm1.weight"], w["norm1.bias"])
        h = (h @ w["qkv.weight"] + w["qkv.bias"]).reshape(1, TOKENS, 3, HEADS, HEAD_SIZE)
        h = F.scaled_dot_product_attention(*h.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + h.transpose(1, 2).reshape(TOKENS, WIDTH) @ w["out.weight"] + w["out.bias"]
        h = F.layer_norm(x, [WIDTH], w["norm2.weight"], w["norm2.bias"])
        h = F.gelu(h @ w["up.weight"] + w["up.bias"], approximate="tanh")
        return x + h @ w["down.weight"] + w["down.bias"]

    compiled, hidden = torch.compile(layer), torch.from_numpy(x)
    with torch.no_grad():
        for w in model.by_layer(weights):
            hidden = compiled(hidden, {name: torch.from_numpy(array) for name, array in w.items()})
    return hidden


if __name__ == "__main__":
    model.time_first_result(first_result)
