"""The deep transformer on JAX. Argument: `scan` or `unrolled`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from benchmarks.first_result import model
from benchmarks.first_result.model import HEAD_SIZE, HEADS, TOKENS, WIDTH


def first_result(x: np.ndarray, weights: model.Weights) -> object:
    import jax

    def norm(x: Any, weight: Any, bias: Any) -> Any:
        return jax.nn.standardize(x, epsilon=model.EPSILON) * weight + bias

    def layer(x: Any, w: dict[str, Any]) -> Any:
        h = norm(x, w["norm1.weight"], w["norm1.bias"])
        h = (h @ w["qkv.weight"] + w["qkv.bias"]).reshape(TOKENS, 3, HEADS, HEAD_SIZE)
        h = jax.nn.dot_product_attention(h[:, 0], h[:, 1], h[:, 2], is_causal=True)
        x = x + h.reshape(TOKENS, WIDTH) @ w["out.weight"] + w["out.bias"]
        h = norm(x, w["norm2.weight"], w["norm2.bias"])
        h = jax.nn.gelu(h @ w["up.weight"] + w["up.bias"])
        return x + h @ w["down.weight"] + w["down.bias"]

    def scan(x: Any, stacked: dict[str, Any]) -> Any:
        return jax.lax.scan(lambda x, w: (layer(x, w), None), x, stacked)[0]

    def unrolled(x: Any, layers: list[dict[str, Any]]) -> Any:
        for w in layers:
            x = layer(x, w)
        return x

    if sys.argv[1] == "scan":
        return jax.jit(scan)(x, weights)
    return jax.jit(unrolled)(x, model.by_layer(weights))


if __name__ == "__main__":
    model.time_first_result(first_result)
