"""GPT-2 in `stagec.nn`: one compiled function serves any prompt and every later token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from examples.decoding import (
    Attend,
    LayerCache,
    builtin_attention,
    stage_decoder,
)
from examples.generation import Rules, read_generation, token_list
from examples.settings import from_settings, has_own_head, read_settings
from stagec import Tensor, compilation, load_weights, nn
from stagec import functional as F

_FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


@dataclass(frozen=True)
class Config:
    """A model's sizes, under their names in `config.json`."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    eos_token_id: int | Sequence[int] | None = 50256
    rules: Rules = field(default_factory=Rules)

    @staticmethod
    def read(folder: Path) -> Config:
        settings = read_settings(folder / "config.json", _FIXED_SETTINGS) | read_generation(folder)
        if has_own_head(folder):
            settings["tie_word_embeddings"] = False
        return from_settings(Config, settings)

    @property
    def layer_count(self) -> int:
        return self.n_layer

    @property
    def context_length(self) -> int:
        return self.n_positions

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return 1, self.n_head, self.n_positions, self.n_embd // self.n_head

    @property
    def stop_tokens(self) -> Sequence[int]:
        return token_list(self.eos_token_id)


class Projection(nn.Module):
    """A linear layer as GPT-2's checkpoints store it, with a weight of `[inputs, outputs]`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = nn.Parameter([inputs, outputs])
        self.bias = nn.Parameter([outputs])

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class SelfAttention(nn.Module):
    def __init__(self, config: Config, attend: Attend) -> None:
        self.heads, self.width, self.attend = config.n_head, config.n_embd, attend
        self.c_attn = Projection(self.width, 3 * self.width)
        self.c_proj = Projection(self.width, self.width)

    def forward(self, x: Tensor, start: Tensor, cache: LayerCache) -> Tensor:
        count = x.shape[0]
        projected = self.c_attn(x).reshape(1, count, 3, self.heads, self.width // self.heads)
        queries, keys, values = F.permute_dims(projected, (2, 0, 3, 1, 4))
        cache.store(keys, values, start)
        mixed = F.permute_dims(self.attend(queries, cache, start), (0, 2, 1, 3))
        return self.c_proj(mixed.reshape(count, self.width))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = Projection(config.n_embd, inner)
        self.c_proj = Projection(inner, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: Config, attend: Attend) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = SelfAttention(config, attend)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, start: Tensor, cache: LayerCache) -> Tensor:
        x = x + self.attn(self.ln_1(x), start, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, config: Config, attend: Attend = builtin_attention) -> None:
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config, attend) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.wte.weight

    def forward(self, tokens: Tensor, start: Tensor, caches: Sequence[LayerCache]) -> Tensor:
        """Adds `tokens` to the caches from position `start` on. Gives the last one's logits."""
        x = self.wte(tokens) + self.wpe(start + F.arange(tokens.shape[0]))
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, start, cache)
        return self.lm_head(self.ln_f(x[-1:]))[0]


def stage(config: Config, attend: Attend = builtin_attention) -> compilation.StagedGraph:
    """The model's program, to be run by a `Session`."""
    return stage_decoder(GPT2(config, attend), config)


def read_weights(folder: Path) -> Mapping[str, object]:
    """A checkpoint's weights, whether it was saved with the language-model head or without."""
    return load_weights(folder).renamed(lambda name: name.removeprefix("transformer."))
