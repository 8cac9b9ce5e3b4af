"""T5 in `stagec.nn`: one program encodes a padded batch, and one decodes a token of each row."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from examples.decoding import LayerCache
from examples.generation import Rules, read_generation, token_list
from examples.settings import chosen, from_settings, has_own_head, read_settings
from stagec import BufferType, Dim, DType, Tensor, TensorType, compilation, load_weights, nn
from stagec import functional as F

Tokens = npt.NDArray[np.int64]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
#: A checkpoint may keep the table of tokens under any of these names.
_TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True)
class Config:
    """A model's sizes, under their names in `config.json` and with the defaults of that format."""

    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_heads: int = 8
    num_layers: int = 6
    num_decoder_layers: int | None = None
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    #: Where it is set, it takes the place of the activation that `feed_forward_proj` names.
    dense_act_fn: str | None = None
    tie_word_embeddings: bool = True
    #: Where it is not set, a tied head scales.
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: int = 0
    pad_token_id: int = 0
    eos_token_id: int | Sequence[int] | None = 1
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        if (kind := self.feed_forward_proj) not in ("relu", "gated-gelu"):
            raise ValueError(f"feed_forward_proj must be 'relu' or 'gated-gelu', but is {kind!r}")

    @staticmethod
    def read(folder: Path) -> Config:
        settings = read_settings(folder / "config.json", {"model_type": "t5"})
        if settings.get("scale_decoder_outputs") is None:
            settings["scale_decoder_outputs"] = settings.get("tie_word_embeddings") is not False
        # Since version 5, transformers writes that every T5 is tied, and goes by the weights.
        settings["tie_word_embeddings"] = not has_own_head(folder)
        return from_settings(Config, settings | read_generation(folder))

    @property
    def output_scale(self) -> float:
        scales = self.scale_decoder_outputs
        return self.d_model**-0.5 if scales or (scales is None and self.tie_word_embeddings) else 1

    @property
    def decoder_depth(self) -> int:
        return self.num_decoder_layers or self.num_layers


class Source(NamedTuple):
    """The encoded text: where it is no padding, and its keys and values for each decoder layer."""

    is_token: Tensor
    layers: Sequence[LayerCache]


class PositionBias(nn.Module):
    """What each head adds to a score, by how far the key lies after the query."""

    def __init__(self, config: Config, looks_ahead: bool) -> None:
        self.config, self.looks_ahead = config, looks_ahead
        self.weight = nn.Parameter([config.relative_attention_num_buckets, config.num_heads])

    def forward(self, offsets: Tensor) -> Tensor:
        """Gives `[heads, *offsets.shape]`."""
        count = self.config.relative_attention_num_buckets
        if self.looks_ahead:
            buckets = self.bucket(abs(offsets), count // 2) + F.where(offsets > 0, count // 2, 0)
        else:
            buckets = self.bucket(F.maximum(-offsets, 0), count)
        return self.weight.T[:, buckets]

    def bucket(self, distance: Tensor, count: int) -> Tensor:
        """Half of the buckets hold one distance each, and the rest grow geometrically."""
        exact, farthest = count // 2, self.config.relative_attention_max_distance
        # Comparing with each bucket's first distance is exact, which a float32 logarithm is not.
        starts = np.geomspace(exact, farthest, count - exact + 1)[1:-1]
        bucket: Tensor = F.minimum(distance, exact)
        for start in starts:
            bucket += distance >= math.ceil(start - 1e-9)
        return bucket


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads, inner = config.num_heads, config.num_heads * config.d_kv
        self.q, self.k, self.v = (nn.Linear(config.d_model, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, config.d_model, bias=False)

    def split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)

    def remember(self, x: Tensor) -> LayerCache:
        return LayerCache(self.split(self.k(x)), self.split(self.v(x)))

    def forward(
        self, x: Tensor, seen: LayerCache, mask: Tensor, filled: Tensor | None = None
    ) -> Tensor:
        mixed = F.attention(self.split(self.q(x)), *seen, mask, scale=1.0, kv_length=filled)
        return self.o(mixed.swapaxes(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        self.is_gated = config.feed_forward_proj == "gated-gelu"
        activation = config.dense_act_fn or ("gelu_new" if self.is_gated else "relu")
        self.activation = chosen("dense_act_fn", activation, _ACTIVATIONS)
        if self.is_gated:
            self.wi_0 = nn.Linear(config.d_model, config.d_ff, bias=False)
            self.wi_1 = nn.Linear(config.d_model, config.d_ff, bias=False)
        else:
            self.wi = nn.Linear(config.d_model, config.d_ff, bias=False)
        self.wo = nn.Linear(config.d_ff, config.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_gated:
            return self.wo(self.activation(self.wi_0(x)) * self.wi_1(x))
        return self.wo(self.activation(self.wi(x)))


def _norm(config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(config.d_model, config.layer_norm_epsilon)


class EncoderBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        self.norms = [_norm(config) for _ in range(2)]
        self.SelfAttention = Attention(config)
        self.DenseReluDense = FeedForward(config)

    def forward(self, x: Tensor, bias: Tensor, is_token: Tensor) -> Tensor:
        normed, mask = self.norms[0](x), F.where(is_token, bias, -F.inf)
        x = x + self.SelfAttention(normed, self.SelfAttention.remember(normed), mask)
        return x + self.DenseReluDense(self.norms[1](x))


class DecoderBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        self.norms = [_norm(config) for _ in range(3)]
        self.SelfAttention = Attention(config)
        self.EncDecAttention = Attention(config)
        self.DenseReluDense = FeedForward(config)

    def remember(self, encoded: Tensor) -> LayerCache:
        return self.EncDecAttention.remember(encoded)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        bias: Tensor,
        cache: LayerCache,
        source: LayerCache,
        is_token: Tensor,
    ) -> Tensor:
        normed = self.norms[0](x)
        cache.store(*self.SelfAttention.remember(normed), position)
        x = x + self.SelfAttention(normed, cache, bias, position + 1)
        x = x + self.EncDecAttention(self.norms[1](x), source, is_token)
        return x + self.DenseReluDense(self.norms[2](x))


class Stack(nn.Module):
    def __init__(self, config: Config, blocks: Sequence[nn.Module], looks_ahead: bool) -> None:
        self.relative_attention_bias = PositionBias(config, looks_ahead)
        self.block = nn.ModuleList(blocks)
        self.final_layer_norm = _norm(config)


class T5(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.shared = nn.Embedding(config.vocab_size, config.d_model)
        encoders = [EncoderBlock(config) for _ in range(config.num_layers)]
        decoders = [DecoderBlock(config) for _ in range(config.decoder_depth)]
        self.encoder = Stack(config, encoders, looks_ahead=True)
        self.decoder = Stack(config, decoders, looks_ahead=False)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.shared.weight

    def encode(self, tokens: Tensor, mask: Tensor) -> Source:
        """`mask` is 0 where `tokens` holds padding, and otherwise 1."""
        x, is_token = self.shared(tokens), mask[:, None, None, :] != 0
        positions = F.arange(tokens.shape[1])
        bias = self.encoder.relative_attention_bias(positions - positions[:, None])
        for block in self.encoder.block:
            x = block(x, bias, is_token)
        x = self.encoder.final_layer_norm(x)
        return Source(is_token, [block.remember(x) for block in self.decoder.block])

    def decode(
        self, tokens: Tensor, position: Tensor, caches: Sequence[LayerCache], source: Source
    ) -> Tensor:
        """Adds one token of each row to the caches at `position`. Gives the logits of the next."""
        x, positions = self.shared(tokens[:, None]), F.arange(caches[0].keys.shape[2])
        bias = self.decoder.relative_attention_bias(positions[None] - position)
        for block, cache, seen in zip(self.decoder.block, caches, source.layers, strict=True):
            x = block(x, position, bias, cache, seen, source.is_token)
        return self.lm_head(self.decoder.final_layer_norm(x[:, 0]) * self.config.output_scale)


def stage_encoder(config: Config) -> compilation.StagedGraph:
    """The program from int64 tokens and mask, each of any `[batch, length]`, to a `Source`."""
    tokens = mask = TensorType(DType.int64, [Dim("batch", min=1), Dim("length", min=1)])
    return compilation.stage(T5(config).encode)(tokens, mask)


def stage_decoder(config: Config) -> compilation.StagedGraph:
    """The program of one step, for caches of any capacity."""
    batch, length, capacity = (Dim(name, min=1) for name in ("batch", "length", "capacity"))

    def layers(kind: type[TensorType | BufferType], size: Dim) -> list[LayerCache]:
        spec = kind(DType.float32, [batch, config.num_heads, size, config.d_kv])
        return [LayerCache._make([spec, spec])] * config.decoder_depth

    is_token = TensorType(DType.bool, [batch, 1, 1, length])
    source = Source._make([is_token, layers(TensorType, length)])
    tokens, position = TensorType(DType.int64, [batch]), TensorType(DType.int64, [])
    return compilation.stage(T5(config).decode)(
        tokens, position, layers(BufferType, capacity), source
    )


def read_weights(folder: Path) -> Mapping[str, object]:
    """A checkpoint's weights. It numbers the parts of a block, and keeps the bias in the first."""
    weights = load_weights(folder)
    table = next((name for name in _TABLES if name in weights), None)

    def ours(name: str) -> str:
        if name == table:
            return "shared.weight"
        name = name.replace("block.0.layer.0.SelfAttention.relative_", "relative_")
        return re.sub(r"layer\.\d\.", "", re.sub(r"layer\.(\d)\.layer_norm", r"norms.\1", name))

    return weights.renamed(ours)


class Session:
    """The two compiled programs, with the caches of one batch of texts."""

    def __init__(
        self, config: Config, encode: Callable[..., Source], decode: Callable[..., Tensor]
    ) -> None:
        self.config, self._encode, self._decode = config, encode, decode

    def start(self, tokens: Tokens, mask: Tokens, capacity: int) -> None:
        """Encodes a batch, and makes room for `capacity` tokens of each answer."""
        self._source, self._length = self._encode(tokens, mask), 0
        shape = len(tokens), self.config.num_heads, capacity, self.config.d_kv
        device = self._source.is_token.device
        self._caches = [
            LayerCache._make(Tensor.zeros(shape, device=device) for _ in LayerCache._fields)
            for _ in range(self.config.decoder_depth)
        ]

    def feed(self, tokens: Tokens) -> npt.NDArray[np.float32]:
        """Appends a token to each answer, and gives the model's logits."""
        logits = self._decode(tokens, np.array(self._length), self._caches, self._source)
        self._length += 1
        return logits.to_numpy()

    def generate(self, tokens: Tokens, mask: Tokens, limit: int) -> Iterator[Tokens]:
        """Each row's likeliest next token, or padding once it has ended, until all have."""
        self.start(tokens, mask, limit)
        config, stop_tokens = self.config, token_list(self.config.eos_token_id)
        answers = [[config.decoder_start_token_id] for _ in tokens]
        latest = np.full(len(tokens), config.decoder_start_token_id, np.int64)
        has_ended = np.zeros(len(tokens), bool)
        while self._length < limit and not has_ended.all():
            for answer, logits in zip(answers, self.feed(latest), strict=True):
                answer.append(config.rules.choose(logits, answer, 1, stop_tokens))
            latest = np.where(has_ended, config.pad_token_id, [answer[-1] for answer in answers])
            has_ended |= np.isin(latest, stop_tokens)
            yield latest
