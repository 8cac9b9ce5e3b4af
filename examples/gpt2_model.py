"""GPT-2 in `stagec.nn`: one compiled function serves any prompt and every later token."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from stagec import BufferType, Dim, DType, Tensor, TensorType, compilation, load_weights, nn
from stagec import functional as F

#: Settings of `config.json` for which only the usual value is implemented.
_FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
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
    eos_token_id: int | None = 50256

    @staticmethod
    def read(folder: Path) -> Config:
        settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        for name, usual in _FIXED_SETTINGS.items():
            if settings.get(name, usual) != usual:
                raise ValueError(f"{name} must be {usual!r} for GPT-2, not {settings[name]!r}")
        names = {field.name for field in fields(Config)}
        return Config(**{name: value for name, value in settings.items() if name in names})

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """The shape of one layer's keys, and of its values."""
        return 1, self.n_head, self.n_positions, self.n_embd // self.n_head


class LayerCache(NamedTuple):
    """The keys and values of the tokens so far, in buffers that are updated in place."""

    keys: Tensor
    values: Tensor


#: Attends from queries, the first of which is at a given position, to what a cache holds.
Attend: TypeAlias = Callable[[Tensor, LayerCache, Tensor], Tensor]


def builtin_attention(queries: Tensor, cache: LayerCache, start: Tensor) -> Tensor:
    """Attention by `F.attention`, which reads only the filled part of the cache."""
    filled = start + queries.shape[2]
    return F.attention(queries, cache.keys, cache.values, causal=True, kv_length=filled)


def composed_attention(queries: Tensor, cache: LayerCache, start: Tensor) -> Tensor:
    """The same from matmul, where and softmax, with a mask over the whole cache."""
    _, _, count, head_size = queries.shape
    query_positions = start + F.arange(count)
    is_visible = F.arange(cache.keys.shape[2]) <= query_positions[:, None]
    scores = queries @ cache.keys.mT / math.sqrt(head_size)
    return F.softmax(F.where(is_visible, scores, -math.inf)) @ cache.values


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
        cache.keys[:, :, start : start + count] = keys
        cache.values[:, :, start : start + count] = values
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

    def forward(self, tokens: Tensor, start: Tensor, caches: Sequence[LayerCache]) -> Tensor:
        """Adds `tokens` to the caches from position `start` on. Gives the last one's logits."""
        x = self.wte(tokens) + self.wpe(start + F.arange(tokens.shape[0]))
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, start, cache)
        return (self.ln_f(x[-1:]) @ self.wte.weight.T)[0]


def stage(config: Config, attend: Attend = builtin_attention) -> compilation.StagedGraph:
    """The model's program, for any number of new tokens that fits the context."""
    tokens = TensorType(DType.int64, [Dim("count", min=1, max=config.n_positions)])
    start = TensorType(DType.int64, [])
    buffer = BufferType(DType.float32, config.cache_shape)
    caches = [LayerCache._make([buffer, buffer])] * config.n_layer
    return compilation.stage(GPT2(config, attend))(tokens, start, caches)


def read_weights(folder: Path) -> Mapping[str, object]:
    """A checkpoint's weights, whether it was saved with the language-model head or without."""
    return load_weights(folder).renamed(lambda name: name.removeprefix("transformer."))


class Session:
    """A compiled model with the cache of one text."""

    def __init__(self, config: Config, run: Callable[..., Tensor]) -> None:
        self.config, self._run = config, run
        #: How many tokens the cache holds. Lower it to go back to an earlier point of the text.
        self.length = 0
        self._caches = [
            LayerCache._make(np.zeros((2, *config.cache_shape), np.float32))
            for _ in range(config.n_layer)
        ]

    def feed(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """Appends tokens to the text. Gives the logits of the token that follows them."""
        check_length(self.config, self.length + len(tokens))
        logits = self._run(np.array(tokens, np.int64), np.array(self.length), self._caches)
        self.length += len(tokens)
        return logits.to_numpy()

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Starts a text, and gives its likeliest next token until it ends or fills the context."""
        self.length = 0
        token = int(self.feed(prompt).argmax())
        while token != self.config.eos_token_id:
            yield token
            if self.length == self.config.n_positions:
                return
            token = int(self.feed([token]).argmax())


def check_length(config: Config, length: int) -> None:
    """Refuses a text that the model cannot continue."""
    if length == 0:
        raise ValueError("the prompt is empty; give at least one token")
    if length > config.n_positions:
        raise ValueError(
            f"the text has {length} tokens, but the model's context holds {config.n_positions}"
        )
