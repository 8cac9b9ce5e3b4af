"""What language models share: a cache of keys and values, and a session that generates with it.

A model is a function of new tokens, the position of the first of them, and one cache a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from examples import by_hand
from examples.generation import Rules
from stagec import CPU, BufferType, Dim, DType, Tensor, TensorType, compilation, nn
from stagec import functional as F


class DecoderConfig(Protocol):
    """What a session must know about its model."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def layer_count(self) -> int: ...

    @property
    def context_length(self) -> int:
        """The most tokens that a text may have."""

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """The shape of one layer's keys, and of its values: `[1, heads, context, head size]`."""

    @property
    def stop_tokens(self) -> Collection[int]:
        """The tokens that end a text."""

    @property
    def rules(self) -> Rules:
        """What else decides the next token."""


class LayerCache(NamedTuple):
    """The keys and values of the tokens so far, in buffers that are updated in place."""

    keys: Tensor
    values: Tensor

    def store(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        """Writes the keys and values of new tokens, the first of which is at `start`."""
        end = start + keys.shape[2]
        self.keys[:, :, start:end] = keys
        self.values[:, :, start:end] = values


#: Attends from queries, the first of which is at a given position, to what a cache holds.
Attend: TypeAlias = Callable[[Tensor, LayerCache, Tensor], Tensor]


def builtin_attention(queries: Tensor, cache: LayerCache, start: Tensor) -> Tensor:
    """Attention by `F.attention`, which reads only the filled part of the cache."""
    filled = start + queries.shape[2]
    return F.attention(queries, cache.keys, cache.values, causal=True, kv_length=filled)


def composed_attention(queries: Tensor, cache: LayerCache, start: Tensor) -> Tensor:
    """The same from matmul, where and softmax, with a mask over the whole cache."""
    query_positions = start[..., None] + F.arange(queries.shape[2])
    is_visible = F.arange(cache.keys.shape[2]) <= query_positions[..., None, :, None]
    return by_hand.attention(queries, cache.keys, cache.values, is_visible)


def stage_decoder(model: nn.Module, config: DecoderConfig) -> compilation.StagedGraph:
    """A model's program, for any number of new tokens that fits the context."""
    tokens = TensorType(DType.int64, [Dim("count", min=1, max=config.context_length)])
    start = TensorType(DType.int64, [])
    buffer = BufferType(DType.float32, config.cache_shape)
    caches = [LayerCache._make([buffer, buffer])] * config.layer_count
    return compilation.stage(model)(tokens, start, caches)


class Session:
    """A compiled model with the cache of one text."""

    def __init__(self, config: DecoderConfig, run: Callable[..., Tensor]) -> None:
        self.config, self._run = config, run
        #: How many tokens the cache holds. Lower it to go back to an earlier point of the text.
        self.length = 0
        self._text: list[int] = []
        new_buffer = partial(empty_buffer, run, DType.float32, config.cache_shape)
        self._caches = [LayerCache(new_buffer(), new_buffer()) for _ in range(config.layer_count)]

    def feed(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """Appends tokens to the text, and gives the model's logits."""
        check_length(self.config, self.length + len(tokens))
        logits = self._run(np.array(tokens, np.int64), np.array(self.length), self._caches)
        self._text[self.length :] = tokens
        self.length += len(tokens)
        return logits.to_numpy()

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Starts a text, and gives its likeliest next token until it ends or fills the context."""
        self.length = 0
        yield from self.resume(prompt)

    def resume(self, prompt: Sequence[int]) -> Generator[int, None, None]:
        """Like `generate`, but keeps as much of the cached text as the prompt begins with."""
        self.length = shared_length(self._text[: self.length], prompt[:-1])
        token = self._likeliest_after(prompt[self.length :], len(prompt))
        while token not in self.config.stop_tokens:
            yield token
            if self.length == self.config.context_length:
                return
            token = self._likeliest_after([token], len(prompt))

    def _likeliest_after(self, tokens: Sequence[int], prompt_length: int) -> int:
        logits = np.atleast_2d(self.feed(tokens))[-1]
        return self.config.rules.choose(logits, self._text, prompt_length, self.config.stop_tokens)


def empty_buffer(run: object, dtype: DType, shape: Sequence[int]) -> Any:
    """Zeros on the device of `run`. On the CPU an array, whose pages are free until written."""
    zeros, device = np.zeros(shape, dtype.dtype), getattr(run, "device", CPU())
    return zeros if device == CPU() else Tensor(zeros, device=device)


def check_length(config: DecoderConfig, length: int) -> None:
    """Refuses a text that the model cannot continue."""
    if length == 0:
        raise ValueError("the prompt is empty; give at least one token")
    if length > config.context_length:
        raise ValueError(
            f"the text has {length} tokens, but the model's context holds {config.context_length}"
        )


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two texts begin with in common."""
    for position, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return position
    return min(len(first), len(second))
