"""GPT-2, MiniLM and ResNet in JAX. A transformer's layers are unrolled, or stacked for `scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.decoding import TEXT_LENGTH, Feed
from examples import gpt2_model, minilm_model, resnet_model

Weights: TypeAlias = Mapping[str, Any]


def _under(prefix: str, weights: Weights) -> dict[str, np.ndarray]:
    names = [name for name in weights if name.startswith(prefix)]
    return {name.removeprefix(prefix): np.asarray(weights[name]) for name in names}


def _arrange(layers: list[Any], scan: bool) -> Any:
    return jax.tree.map(lambda *parts: np.stack(parts), *layers) if scan else layers


def _through_layers(layer: Callable[[Any, Weights, Any], Any], state: Any, layers: Any) -> Any:
    """Applies `layer(state, weights, index)` for each of the layers that `_arrange` gave."""
    if isinstance(layers, list):
        for index, weights in enumerate(layers):
            state = layer(state, weights, index)
        return state
    indices = jnp.arange(len(jax.tree.leaves(layers)[0]))
    return jax.lax.scan(lambda state, own: (layer(state, *own), None), state, (layers, indices))[0]


def _linear(x: Any, w: Weights, name: str) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def _layer_norm(x: Any, w: Weights, name: str, epsilon: float) -> Any:
    normalized = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
    return normalized * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attention(queries: Any, keys: Any, values: Any, mask: Any) -> Any:
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)) @ values


def gpt2(folder: Path, scan: bool) -> Feed:
    """Its caches are donated, so they are updated in place, and hold no more than the text."""
    config, weights = gpt2_model.Config.read(folder), gpt2_model.read_weights(folder)
    norm = partial(_layer_norm, epsilon=config.layer_norm_epsilon)
    blocks = [_under(f"h.{index}.", weights) for index in range(config.n_layer)]
    outer = {name: np.asarray(weights[name]) for name in weights if not name.startswith("h.")}
    parameters = jax.device_put((outer, _arrange(blocks, scan)))

    @partial(jax.jit, donate_argnums=0)
    def forward(caches: Any, outer: Weights, layers: Any, tokens: Any, start: Any) -> Any:
        positions = start + jnp.arange(len(tokens))
        is_visible = jnp.arange(TEXT_LENGTH) <= positions[:, None]

        def layer(state: Any, w: Weights, index: Any) -> Any:
            x, caches = state
            h = _linear(norm(x, w, "ln_1"), w, "attn.c_attn")
            queries, *new = h.reshape(len(x), 3, config.n_head, -1).transpose(1, 2, 0, 3)
            update = jax.lax.dynamic_update_slice
            if scan:
                own = [update(c[index], n, (0, start, 0)) for c, n in zip(caches, new, strict=True)]
                caches = [c.at[index].set(n) for c, n in zip(caches, own, strict=True)]
            else:
                own = [update(c, n, (0, start, 0)) for c, n in zip(caches[index], new, strict=True)]
                caches[index] = own
            h = _attention(queries, own[0], own[1], is_visible).swapaxes(0, 1).reshape(x.shape)
            x = x + _linear(h, w, "attn.c_proj")
            h = jax.nn.gelu(_linear(norm(x, w, "ln_2"), w, "mlp.c_fc"))
            return x + _linear(h, w, "mlp.c_proj"), caches

        x = outer["wte.weight"][tokens] + outer["wpe.weight"][positions]
        x, caches = _through_layers(layer, (x, caches), layers)
        return outer["wte.weight"] @ norm(x[-1], outer, "ln_f"), caches

    empty = np.zeros((config.n_head, TEXT_LENGTH, config.cache_shape[-1]), np.float32)
    caches = jax.tree.map(jnp.array, _arrange([[empty, empty]] * config.n_layer, scan))

    def feed(tokens: Sequence[int], start: int) -> object:
        nonlocal caches
        logits, caches = forward(caches, *parameters, np.array(tokens, np.int32), start)
        return logits.block_until_ready()

    return feed


def minilm(folder: Path, inputs: Sequence[np.ndarray], scan: bool) -> Callable[[], object]:
    config, weights = minilm_model.Config.read(folder), minilm_model.read_weights(folder)
    norm = partial(_layer_norm, epsilon=config.layer_norm_eps)
    blocks = [_under(f"layer.{index}.", weights) for index in range(config.num_hidden_layers)]
    blocks = jax.tree.map(np.transpose, blocks)

    @jax.jit
    def forward(tables: Weights, layers: Any, tokens: Any, mask: Any) -> Any:
        def layer(x: Any, w: Weights, _: Any) -> Any:
            by_head = *tokens.shape, config.num_attention_heads, -1
            queries, keys, values = (
                _linear(x, w, f"attention.self.{name}").reshape(by_head).swapaxes(1, 2)
                for name in ("query", "key", "value")
            )
            h = _attention(queries, keys, values, mask[:, None, None] != 0)
            h = _linear(h.swapaxes(1, 2).reshape(x.shape), w, "attention.output.dense")
            x = norm(x + h, w, "attention.output.LayerNorm")
            h = jax.nn.gelu(_linear(x, w, "intermediate.dense"), approximate=False)
            return norm(x + _linear(h, w, "output.dense"), w, "output.LayerNorm")

        x = tables["word_embeddings.weight"][tokens] + tables["token_type_embeddings.weight"][0]
        x = norm(x + tables["position_embeddings.weight"][: tokens.shape[1]], tables, "LayerNorm")
        total = (_through_layers(layer, x, layers) * mask[..., None]).sum(1)
        return total / jnp.linalg.norm(total, axis=-1, keepdims=True)

    arguments = jax.device_put([_under("embeddings.", weights), _arrange(blocks, scan), *inputs])
    return lambda: forward(*arguments).block_until_ready()


def resnet(folder: Path, images: np.ndarray) -> Callable[[], object]:
    """With the channels last, which is the layout that XLA convolves in on a CPU."""
    config, weights = (
        resnet_model.Config.read(folder),
        _under("", resnet_model.read_weights(folder)),
    )
    weights = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in weights.items()}

    @jax.jit
    def forward(w: Weights, images: Any) -> Any:
        def convolve(x: Any, name: str, stride: int = 1) -> Any:
            kernel, layouts = w[f"{name}.convolution.weight"], ("NHWC", "HWIO", "NHWC")
            padding = [(len(kernel) // 2, len(kernel) // 2)] * 2
            x = jax.lax.conv_general_dilated(x, kernel, [stride] * 2, padding, None, None, layouts)
            mean, variance, scale, bias = (
                w[f"{name}.normalization.{part}"]
                for part in ("running_mean", "running_var", "weight", "bias")
            )
            return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias

        x = jax.nn.relu(convolve(images.transpose(0, 2, 3, 1), "embedder", 2))
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for stage, depth in enumerate(config.depths):
            for index in range(depth):
                name, stride = f"stages.{stage}.layers.{index}", 2 if stage and not index else 1
                h = jax.nn.relu(convolve(x, f"{name}.layer.0"))
                h = jax.nn.relu(convolve(h, f"{name}.layer.1", stride))
                residual = x if index else convolve(x, f"{name}.shortcut", stride)
                x = jax.nn.relu(convolve(h, f"{name}.layer.2") + residual)
        return x.mean((1, 2)) @ w["classifier.1.weight"].T + w["classifier.1.bias"]

    arguments = jax.device_put([weights, images])
    return lambda: forward(*arguments).block_until_ready()
