"""A Llama-style model in `stagec.nn`: rotary positions, grouped heads and a gated feed-forward.

The weights keep the checkpoint's dtype. Activations are float32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from examples import by_hand
from examples.decoding import LayerCache, builtin_attention, composed_attention, stage_decoder
from examples.generation import Rules, read_generation, token_list
from examples.settings import from_settings, has_own_head, read_settings
from stagec import Tensor, compilation, load_weights, nn
from stagec import functional as F

_FIXED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
}


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotations by `factor`, for a longer context. Llama 3 spares the quick ones."""

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    @staticmethod
    def read(rope: Mapping[str, Any]) -> RopeScaling | None:
        kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
        if kind is None:
            raise ValueError("rope_scaling must be None, or name its rope_type")
        if kind == "default":
            return None
        if kind == "linear" and "factor" in rope:
            return RopeScaling(rope["factor"])
        if kind == "llama3" and all(each.name in rope for each in fields(RopeScaling)):
            return from_settings(RopeScaling, rope)
        raise ValueError(
            f"rope_type must be 'default', or 'linear' or 'llama3' with its factors, not {rope}"
        )

    def apply(self, frequencies: Tensor) -> Tensor:
        low, high = self.low_freq_factor, self.high_freq_factor
        if low is None or high is None:
            return frequencies / self.factor
        turns = frequencies * self.original_max_position_embeddings / math.tau
        spared = F.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (spared + (1 - spared) / self.factor)


@dataclass(frozen=True)
class Config:
    """A model's sizes, under their names in `config.json` and with the defaults of that format."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    #: Also the length of the cache. Lower it to save memory.
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    eos_token_id: int | Sequence[int] | None = 2
    #: The dtype of the weights.
    dtype: str = "float32"
    rules: Rules = field(default_factory=Rules)

    @staticmethod
    def read(folder: Path) -> Config:
        settings = read_settings(folder / "config.json", _FIXED_SETTINGS) | read_generation(folder)
        if has_own_head(folder):
            settings["tie_word_embeddings"] = False
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        settings["rope_scaling"] = RopeScaling.read(rope)
        dtype = settings.get("dtype") or settings.get("torch_dtype") or Config.dtype
        return from_settings(Config, settings | rope | {"dtype": dtype})

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def cached_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def layer_count(self) -> int:
        return self.num_hidden_layers

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return 1, self.cached_heads, self.context_length, self.head_size

    @property
    def stop_tokens(self) -> Sequence[int]:
        return token_list(self.eos_token_id)


class Rotation(NamedTuple):
    """Rotary positions: an angle for each token, and for each pair of a head's features."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, config: Config) -> Rotation:
        exponents = F.arange(0, config.head_size, 2) / config.head_size
        frequencies = 1 / config.rope_theta**exponents
        if config.rope_scaling is not None:
            frequencies = config.rope_scaling.apply(frequencies)
        angles = positions[..., None] * frequencies
        return Rotation(F.cos(angles), F.sin(angles))

    def apply(self, x: Tensor) -> Tensor:
        """Turns each pair, made of one feature from each half of a head, by its angle."""
        half = x.shape[-1] // 2
        first, second = x[..., :half], x[..., half:]
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return F.concat(turned, axis=-1)


def _linear(config: Config, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=config.dtype)


def _norm(config: Config, composed: bool) -> nn.RMSNorm | by_hand.RMSNorm:
    norm = by_hand.RMSNorm if composed else nn.RMSNorm
    return norm(config.hidden_size, config.rms_norm_eps, dtype=config.dtype)


class SelfAttention(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.head_size = config.head_size
        self.attend = composed_attention if composed else builtin_attention
        query_width = config.num_attention_heads * config.head_size
        cached_width = config.cached_heads * config.head_size
        self.q_proj = _linear(config, config.hidden_size, query_width)
        self.k_proj = _linear(config, config.hidden_size, cached_width)
        self.v_proj = _linear(config, config.hidden_size, cached_width)
        self.o_proj = _linear(config, query_width, config.hidden_size)

    def forward(self, x: Tensor, start: Tensor, rotation: Rotation, cache: LayerCache) -> Tensor:
        queries = rotation.apply(self._split_heads(self.q_proj(x)))
        keys = rotation.apply(self._split_heads(self.k_proj(x)))
        cache.store(keys, self._split_heads(self.v_proj(x)), start)
        mixed = F.permute_dims(self.attend(queries, cache, start), (0, 2, 1, 3))
        return self.o_proj(mixed.reshape(*x.shape[:-1], -1))

    def _split_heads(self, x: Tensor) -> Tensor:
        *batch, count, _ = x.shape
        heads = x.reshape(math.prod(batch), count, -1, self.head_size)
        return F.permute_dims(heads, (0, 2, 1, 3))


class FeedForward(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.activation = by_hand.silu if composed else F.silu
        self.gate_proj = _linear(config, config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config, config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config, config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.input_layernorm = _norm(config, composed)
        self.self_attn = SelfAttention(config, composed)
        self.post_attention_layernorm = _norm(config, composed)
        self.mlp = FeedForward(config, composed)

    def forward(self, x: Tensor, start: Tensor, rotation: Rotation, cache: LayerCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), start, rotation, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, config: Config, composed: bool = False, all_logits: bool = False) -> None:
        self.config, self.all_logits = config, all_logits
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, dtype=config.dtype)
        self.layers = nn.ModuleList(Block(config, composed) for _ in range(config.layer_count))
        self.norm = _norm(config, composed)
        self.lm_head = _linear(config, config.hidden_size, config.vocab_size)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, start: Tensor, caches: Sequence[LayerCache]) -> Tensor:
        """Adds `tokens` to the caches from position `start` on, and gives logits.

        For a batch of texts, `tokens` has a row and `start` a position for each.
        """
        x = F.astype(self.embed_tokens(tokens), F.float32)
        rotation = Rotation.at(start[..., None, None] + F.arange(tokens.shape[-1]), self.config)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, start, rotation, cache)
        return self.lm_head(self.norm(x if self.all_logits else x[..., -1, :]))


def stage(
    config: Config, *, composed: bool = False, all_logits: bool = False
) -> compilation.StagedGraph:
    """The model's program, to be run by a `decoding.Session`.

    It gives the last token's logits, or with `all_logits` a row for each new token. `composed`
    builds attention, SiLU and the norms from simple operations.
    """
    return stage_decoder(Llama(config, composed, all_logits), config)


def read_weights(folder: Path) -> Mapping[str, object]:
    return load_weights(folder).renamed(lambda name: name.removeprefix("model."))
