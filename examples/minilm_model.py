"""MiniLM in `stagec.nn`: a BERT encoder that turns each sentence of a batch into a vector."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from examples import by_hand
from examples.sentence_head import Head, HeadConfig, read_head_weights
from examples.settings import from_settings, read_settings
from stagec import Dim, DType, Tensor, TensorType, compilation, load_weights, nn
from stagec import functional as F

_FIXED_SETTINGS = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}


@dataclass(frozen=True)
class Config:
    """A model's sizes, under their names in `config.json` and with the defaults of that format."""

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    head: HeadConfig = field(default_factory=HeadConfig)

    @staticmethod
    def read(folder: Path) -> Config:
        settings = read_settings(folder / "config.json", _FIXED_SETTINGS)
        return from_settings(Config, settings | {"head": HeadConfig.read(folder)})


def _norm(config: Config, composed: bool) -> nn.LayerNorm | by_hand.LayerNorm:
    norm = by_hand.LayerNorm if composed else nn.LayerNorm
    return norm(config.hidden_size, config.layer_norm_eps)


class Embeddings(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = _norm(config, composed)

    def forward(self, tokens: Tensor) -> Tensor:
        # A row holds one sentence, never a pair, so all tokens are of the first type.
        x = self.word_embeddings(tokens) + self.token_type_embeddings.weight[0]
        return self.LayerNorm(x + self.position_embeddings(F.arange(tokens.shape[1])))


class SelfAttention(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.heads = config.num_attention_heads
        self.attend = by_hand.attention if composed else F.attention
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        batch, length, _ = x.shape
        queries, keys, values = (
            F.permute_dims(project(x).reshape(batch, length, self.heads, -1), (0, 2, 1, 3))
            for project in (self.query, self.key, self.value)
        )
        mixed = self.attend(queries, keys, values, is_token[:, None, None, :])
        return F.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape)


class Output(nn.Module):
    """Ends each half of a layer: projects its result, adds its input, and normalizes."""

    def __init__(self, config: Config, composed: bool, inputs: int) -> None:
        self.dense = nn.Linear(inputs, config.hidden_size)
        self.LayerNorm = _norm(config, composed)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.self = SelfAttention(config, composed)
        self.output = Output(config, composed, config.hidden_size)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        return self.output(self.self(x, is_token), x)


class Intermediate(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.activation = by_hand.gelu if composed else F.gelu
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.dense(x))


class Layer(nn.Module):
    def __init__(self, config: Config, composed: bool) -> None:
        self.attention = Attention(config, composed)
        self.intermediate = Intermediate(config, composed)
        self.output = Output(config, composed, config.intermediate_size)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        x = self.attention(x, is_token)
        return self.output(self.intermediate(x), x)


class MiniLM(nn.Module):
    def __init__(self, config: Config, composed: bool = False) -> None:
        self.embeddings = Embeddings(config, composed)
        self.layer = nn.ModuleList(Layer(config, composed) for _ in range(config.num_hidden_layers))
        self.head = Head(config.head)

    def encode(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """A vector for each token. `mask` is 0 where `tokens` holds padding, and otherwise 1."""
        x, is_token = self.embeddings(tokens), mask != 0
        for layer in self.layer:
            x = layer(x, is_token)
        return x

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.head(self.encode(tokens, mask), mask)


def stage(
    config: Config, shape: Sequence[int | Dim] | None = None, *, composed: bool = False
) -> compilation.StagedGraph:
    """The program from int64 tokens and mask, each of `shape`, to a vector for each row.

    `shape` is `[batch, length]`, by default any that the model allows. Each row needs at least one
    token. `composed` builds attention, GELU and the norms from simple operations.
    """
    if shape is None:
        shape = Dim("batch", min=1), Dim("length", min=1, max=config.max_position_embeddings)
    tokens = mask = TensorType(DType.int64, shape)
    return compilation.stage(MiniLM(config, composed))(tokens, mask)


def read_weights(folder: Path) -> Mapping[str, object]:
    """A checkpoint's weights, whether it was saved with a task's head or without."""
    weights = load_weights(folder)
    weights = weights.renamed(lambda name: name.removeprefix("bert.").removeprefix("encoder."))
    head = read_head_weights(folder, "head.")
    return ChainMap(head, weights) if head else weights  # type: ignore[arg-type]
