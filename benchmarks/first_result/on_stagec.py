"""The deep transformer on stagec.

Arguments: `run`; or `key`, `no-key` or `flat`, a number of layers, and `output` to save that too.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.first_result import model
from benchmarks.first_result.model import HEAD_SIZE, HEADS, TOKENS, WIDTH

if TYPE_CHECKING:
    from stagec import Tensor


def transformer(layers: int, is_flat: bool = False, **sharing: Any) -> Callable[[Tensor], Tensor]:
    """Imports stagec, and defines the model. `sharing` goes to `as_subgraph`, unless it is flat."""
    from stagec import DType, TensorType, compilation
    from stagec import functional as F

    def layer(x: Tensor, prefix: str = "") -> Tensor:
        w = {
            name: F.constant_external(
                prefix + name, TensorType(DType.float32, shape), is_placeholder=True
            )
            for name, shape in model.SHAPES.items()
        }
        h = F.layer_norm(x, w["norm1.weight"], w["norm1.bias"])
        h = (h @ w["qkv.weight"] + w["qkv.bias"]).reshape(1, TOKENS, 3, HEADS, HEAD_SIZE)
        queries, keys, values = F.permute_dims(h, (2, 0, 3, 1, 4))
        h = F.permute_dims(F.attention(queries, keys, values, causal=True), (0, 2, 1, 3))
        x = x + h.reshape(TOKENS, WIDTH) @ w["out.weight"] + w["out.bias"]
        h = F.layer_norm(x, w["norm2.weight"], w["norm2.bias"])
        h = F.gelu(h @ w["up.weight"] + w["up.bias"], approximate="tanh")
        return x + h @ w["down.weight"] + w["down.bias"]

    def forward(x: Tensor) -> Tensor:
        for index in range(layers):
            if is_flat:
                x = layer(x, f"{index}.")
            else:
                x = compilation.as_subgraph(layer, prefix=f"{index}.", **sharing)(x)
        return x

    return forward


def first_result(x: np.ndarray, weights: model.Weights) -> object:
    from stagec import compilation

    return compilation.compile(transformer(model.LAYERS, key="layer"), model.by_name(weights))(x)(x)


def time_compile(form: str, layers: int, saves_output: bool) -> None:
    """Times tracing and compiling, with the compiler imported already and no weights to bind."""
    from stagec import compilation

    for name in ("driver", "backend", "passes.outline"):
        importlib.import_module(f"stagec.compiler.{name}")
    sharing = {"key": "layer"} if form == "key" else {}
    forward = transformer(layers, is_flat=form == "flat", **sharing)
    x = np.zeros((TOKENS, WIDTH), np.float32)
    started = perf_counter()
    run = compilation.compile(forward)(x)
    seconds = perf_counter() - started
    if saves_output:
        x, weights = model.make_data()
        model.save(seconds, output=run.bind(model.by_name(weights))(x).to_numpy())
    else:
        model.save(seconds)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        model.time_first_result(first_result)
    else:
        time_compile(sys.argv[1], int(sys.argv[2]), saves_output=sys.argv[3] == "output")
