"""The decoding of GPT-2 and Llama in plain PyTorch, with caches that are written in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional


class Decoder:
    """`step` adds one token at a position, both in tensors, so that its shapes are static."""

    def __init__(self, weights: Mapping[str, Any], layers: int, cache_shape: tuple[int, ...]):
        self.weights, self.layers = weights, layers
        like = next(iter(weights.values()))
        self.keys = [like.new_zeros(cache_shape) for _ in range(layers)]
        self.values = [like.new_zeros(cache_shape) for _ in range(layers)]
        self.positions = torch.arange(cache_shape[2], device=like.device)
        self.head_size = cache_shape[3]
        for tensor in (*self.weights.values(), *self.keys, *self.values, self.positions):
            torch._dynamo.mark_static_address(tensor)

    def step(self, token: Any, position: Any) -> Any:
        raise NotImplementedError

    def _attend(self, query: Any, key: Any, value: Any, layer: int, position: Any) -> Any:
        """The heads that share keys go in as the queries of one head."""
        keys, values = self.keys[layer], self.values[layer]
        shape = 1, keys.shape[1], -1, self.head_size
        keys.index_copy_(2, position, key.view(shape))
        values.index_copy_(2, position, value.view(shape))
        mask = (self.positions <= position).view(1, 1, 1, -1)
        mixed = functional.scaled_dot_product_attention(query.view(shape), keys, values, mask)
        return mixed.reshape(1, -1)


class Gpt2(Decoder):
    def step(self, token: Any, position: Any) -> Any:
        x = self.weights["wte.weight"][token] + self.weights["wpe.weight"][position]
        for layer in range(self.layers):
            name = f"h.{layer}."
            projected = self._linear(self._norm(x, name + "ln_1"), name + "attn.c_attn")
            query, key, value = projected.view(3, -1)
            mixed = self._attend(query, key, value, layer, position)
            x = x + self._linear(mixed, name + "attn.c_proj")
            inner = self._linear(self._norm(x, name + "ln_2"), name + "mlp.c_fc")
            x = x + self._linear(functional.gelu(inner, approximate="tanh"), name + "mlp.c_proj")
        return functional.linear(self._norm(x, "ln_f"), self.weights["wte.weight"])[0]

    def _linear(self, x: Any, name: str) -> Any:
        return torch.addmm(self.weights[name + ".bias"], x, self.weights[name + ".weight"])

    def _norm(self, x: Any, name: str) -> Any:
        gain, bias = self.weights[name + ".weight"], self.weights[name + ".bias"]
        return functional.layer_norm(x, gain.shape, gain, bias)


class Llama(Decoder):
    def step(self, token: Any, position: Any) -> Any:
        x = self.weights["embed_tokens.weight"][token]
        angles = position / 10000 ** (self.positions[: self.head_size : 2] / self.head_size)
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in range(self.layers):
            name = f"layers.{layer}."
            y = self._norm(x, name + "input_layernorm")
            query, key, value = (self._linear(y, f"{name}self_attn.{n}_proj") for n in "qkv")
            query, key = self._rotate(query, *rotation), self._rotate(key, *rotation)
            mixed = self._attend(query, key, value, layer, position)
            x = x + self._linear(mixed, name + "self_attn.o_proj")
            y = self._norm(x, name + "post_attention_layernorm")
            gate, up = (self._linear(y, f"{name}mlp.{n}_proj") for n in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, name + "mlp.down_proj")
        return self._linear(self._norm(x, "norm"), "lm_head")[0].float()

    def _rotate(self, x: Any, cos: Any, sin: Any) -> Any:
        first, second = x.view(-1, self.head_size).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _linear(self, x: Any, name: str) -> Any:
        return functional.linear(x, self.weights[name + ".weight"])

    def _norm(self, x: Any, name: str) -> Any:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name + ".weight"], 1e-6)
