"""GPT-2's decoding in plain PyTorch, with a cache that is written in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional


class Decoder:
    """`step` adds one token. With an int position it attends to the filled part of the cache.

    With a tensor it masks the whole cache, so that `torch.compile` has static shapes.
    """

    def __init__(self, weights: Mapping[str, Any], cache_shape: tuple[int, ...], device: str):
        self.weights = {name: torch.from_numpy(w).to(device) for name, w in weights.items()}
        layers = sum(name.endswith("ln_1.weight") for name in weights)
        self.keys = [torch.zeros(cache_shape, device=device) for _ in range(layers)]
        self.values = [torch.zeros(cache_shape, device=device) for _ in range(layers)]
        self.positions = torch.arange(cache_shape[2], device=device)
        for tensor in (*self.weights.values(), *self.keys, *self.values, self.positions):
            torch._dynamo.mark_static_address(tensor)

    def step(self, token: Any, position: Any) -> Any:
        x = self.weights["wte.weight"][token] + self.weights["wpe.weight"][position]
        for layer in range(len(self.keys)):
            name = f"h.{layer}."
            projected = self._linear(self._norm(x, name + "ln_1"), name + "attn.c_attn")
            x = x + self._linear(self._attend(projected, layer, position), name + "attn.c_proj")
            inner = self._linear(self._norm(x, name + "ln_2"), name + "mlp.c_fc")
            x = x + self._linear(functional.gelu(inner, approximate="tanh"), name + "mlp.c_proj")
        return functional.linear(self._norm(x, "ln_f"), self.weights["wte.weight"])[0]

    def _attend(self, projected: Any, layer: int, position: Any) -> Any:
        keys, values, mask = self.keys[layer], self.values[layer], None
        query, key, value = projected.view(3, 1, keys.shape[1], 1, -1)
        if isinstance(position, int):
            keys, values = keys[:, :, : position + 1], values[:, :, : position + 1]
            keys[:, :, position:], values[:, :, position:] = key, value
        else:
            keys.index_copy_(2, position, key)
            values.index_copy_(2, position, value)
            mask = (self.positions <= position).view(1, 1, 1, -1)
        return functional.scaled_dot_product_attention(query, keys, values, mask).reshape(1, -1)

    def _linear(self, x: Any, name: str) -> Any:
        return torch.addmm(self.weights[name + ".bias"], x, self.weights[name + ".weight"])

    def _norm(self, x: Any, name: str) -> Any:
        gain, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return functional.layer_norm(x, gain.shape, gain, bias)
