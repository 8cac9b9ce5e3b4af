"""Decodes many conversations in one batch, which they join and leave between steps.

One program serves every call: it reads a prompt as a batch of one, and then takes a token of each
conversation that is replying. A conversation gets the same tokens as it would alone. Only a near
tie can turn, where few rows are summed in another order than many: with int4 or GGUF weights and
float activations, and with bfloat16 on AMX.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from examples.decoding import DecoderConfig, check_length, empty_buffer, shared_length
from examples.generation import Rules
from examples.sampling import Draws, Sampling, sample
from examples.slots import SlotCache, Store
from stagec import BufferType, Dim, Tensor, TensorType, compilation, nn
from stagec import functional as F


def stage_batch(
    model: nn.Module, config: DecoderConfig, cache_dtype: str = "float32"
) -> compilation.StagedGraph:
    """The program of a `Batch`, for a model that takes tokens and a start for each text."""

    def step(
        tokens: Tensor,
        starts: Tensor,
        slots: Tensor,
        stores: Sequence[tuple[Store, Store]],
        marks: Sequence[Tensor],
        draws: Draws,
    ) -> Tensor:
        logits = model(tokens, starts, [SlotCache(*layer, slots) for layer in stores])
        if marks:
            (is_seen, is_forbidden), penalty = marks, config.rules.repetition_penalty
            penalized = F.where(logits < 0, logits * penalty, logits / penalty)
            logits = F.where(is_forbidden, -F.inf, F.where(is_seen, penalized, logits))
        return sample(logits, draws)

    batch, count = Dim("batch", min=1), Dim("count", min=1, max=config.context_length)
    tokens, rows = TensorType("int64", [batch, count]), TensorType("int64", [batch])
    store = Store.new(BufferType, cache_dtype, ["slots", *config.cache_shape[1:]])
    stores = [(store, store)] * config.layer_count
    marks = [TensorType("bool", [batch, config.vocab_size])] * 2 if _has_rules(config) else []
    draws = Draws.types(batch, config.vocab_size)
    return compilation.stage(step)(tokens, rows, rows, stores, marks, draws)


def _has_rules(config: DecoderConfig) -> bool:
    """Whether the program takes marks, which are two flags for each token of the vocabulary."""
    return config.rules != Rules()


class Batch:
    """A compiled `stage_batch`, with caches for up to `size` conversations."""

    def __init__(
        self,
        config: DecoderConfig,
        run: Callable[..., Tensor],
        size: int,
        cache_dtype: str = "float32",
    ) -> None:
        self.config, self._run, self._has_rules = config, run, _has_rules(config)
        self._slots: list[Conversation | None] = [None] * size
        shape = size, *config.cache_shape[1:]
        new_store = partial(Store.new, partial(empty_buffer, run), cache_dtype, shape)
        self._stores = [(new_store(), new_store()) for _ in range(config.layer_count)]

    def join(self, sampling: Sampling | None = None) -> Conversation:
        """A new conversation, which has a slot of the cache until it leaves."""
        if None not in self._slots:
            raise ValueError(f"the batch is full; it has room for {len(self._slots)} conversations")
        conversation = Conversation(self, sampling or Sampling())
        self._slots[self._slots.index(None)] = conversation
        return conversation

    def leave(self, conversation: Conversation) -> None:
        self._slots[self._slot_of(conversation)] = None

    def step(self, asking: Conversation) -> None:
        """Adds a token to `asking`, and to each other conversation that is replying."""
        others = [each for each in self._slots if each and each is not asking and each.goes_on]
        self.extend([asking, *others])

    def extend(self, rows: Sequence[Conversation]) -> None:
        """Adds a token to each of `rows`, all of whose caches lack the same number of tokens."""
        lengths = [len(row.text) for row in rows]
        tokens = self._run(
            np.array([row.text[row.cached :] for row in rows], np.int64),
            np.array([row.cached for row in rows]),
            np.array([self._slot_of(row) for row in rows]),
            self._stores,
            self._marks(rows) if self._has_rules else [],
            Draws.of([row.sampling for row in rows], lengths, self.config.vocab_size),
        )
        for row, token in zip(rows, tokens.to_numpy().tolist(), strict=True):
            row.cached = len(row.text)
            row.text.append(token)

    def _marks(self, rows: Sequence[Conversation]) -> list[np.ndarray]:
        """The tokens that are penalized for each of `rows`, and those that are forbidden."""
        config = self.config
        is_seen, is_forbidden = np.zeros((2, len(rows), config.vocab_size), bool)
        for row, seen, forbidden in zip(rows, is_seen, is_forbidden, strict=True):
            config.rules.mark(seen, forbidden, row.text, row.prompt_length, config.stop_tokens)
        return [is_seen, is_forbidden]

    def _slot_of(self, conversation: Conversation) -> int:
        if conversation not in self._slots:
            raise ValueError("the conversation has left the batch")
        return self._slots.index(conversation)


@dataclass(eq=False)
class Conversation:
    """One text of a batch. It can stand in for a `decoding.Session` in a chat."""

    batch: Batch
    sampling: Sampling
    text: list[int] = field(default_factory=list)
    prompt_length: int = 0
    #: How many tokens of the text the cache holds.
    cached: int = 0
    is_replying: bool = False

    @property
    def config(self) -> DecoderConfig:
        return self.batch.config

    @property
    def goes_on(self) -> bool:
        """Whether the batch's next step adds a token."""
        has_room = len(self.text) <= self.config.context_length
        return self.is_replying and has_room and self.text[-1] not in self.config.stop_tokens

    def resume(self, prompt: Sequence[int]) -> Generator[int, None, None]:
        """The tokens after `prompt`, of which the cache keeps as much as it has.

        Asking for a token makes one for every other open reply too, which gives it when asked.
        """
        check_length(self.config, len(prompt))
        if self.is_replying:
            raise ValueError("the conversation is still replying; close that reply first")
        self.cached = shared_length(self.text[: self.cached], prompt[:-1])
        self.text, self.prompt_length = list(prompt), len(prompt)
        self.batch.extend([self])
        self.is_replying, position = True, len(prompt)
        try:
            for position in range(len(prompt), self.config.context_length + 1):
                if position == len(self.text):
                    self.batch.step(self)
                if self.text[position] in self.config.stop_tokens:
                    return
                yield self.text[position]
        finally:
            # What was made ahead is dropped, so that the others leave no trace in this text.
            self.is_replying, self.cached = False, min(self.cached, position)
