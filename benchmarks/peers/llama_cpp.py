"""Drives llama.cpp through its C interface, with one call for each step of a batch."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import settings
from benchmarks.peers import runtimes


class Model:
    """A GGUF file in memory, repacked as llama.cpp prefers for this CPU."""

    def __init__(self, file: Path) -> None:
        self.api = api = runtimes.llama_cpp()
        self.handle = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not load {file}")
        weakref.finalize(self, api.llama_model_free, self.handle)
        self.vocab_size: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))
        self.weight_bytes: int = api.llama_model_size(self.handle)


class Texts:
    """`count` texts of up to `length` tokens, each with a float16 cache of its own."""

    def __init__(self, model: Model, count: int, length: int, flash_attention: bool) -> None:
        self._model, self._api = model, model.api
        api, options = model.api, model.api.llama_context_default_params()
        options.n_seq_max, options.n_ctx = count, count * length
        options.n_batch = options.n_ubatch = length
        options.n_threads = options.n_threads_batch = settings.threads()
        options.flash_attn_type, options.no_perf = int(flash_attention), True
        self._context = api.llama_init_from_model(model.handle, options)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")
        self._batch = batch = api.llama_batch_init(length, 0, 1)
        weakref.finalize(self, api.llama_free, self._context)
        weakref.finalize(self, api.llama_batch_free, batch)
        self._tokens, self._positions, self._wants_logits, owner_counts = (
            np.ctypeslib.as_array(pointer, (length,))
            for pointer in (batch.token, batch.pos, batch.logits, batch.n_seq_id)
        )
        owner_counts[:] = 1
        self._owners: list[int] = []
        self._lengths, self._next_tokens = np.zeros((2, count), np.int32)

    def read(self, text: int, prompt: Sequence[int]) -> None:
        """Starts the text of that number with `prompt`, and chooses its next token."""
        self._next_tokens[text] = self._start(text, prompt, 1).argmax()

    def step(self) -> None:
        """Feeds each text its next token, and chooses the likeliest after that."""
        count = len(self._lengths)
        logits = self._decode(list(range(count)), self._next_tokens, self._lengths, count)
        self._next_tokens[:] = logits.argmax(1)
        self._lengths += 1

    @property
    def next_tokens(self) -> list[int]:
        return list(self._next_tokens.tolist())

    def cut(self, text: int, length: int) -> None:
        """Drops all but the first `length` tokens from a text's cache."""
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), text, length, -1)
        self._lengths[text] = length

    def all_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after each token of a new text."""
        return self._start(0, tokens, len(tokens)).copy()

    def _start(self, text: int, tokens: Sequence[int], outputs: int) -> np.ndarray:
        self.cut(text, 0)
        self._lengths[text] = count = len(tokens)
        return self._decode([text] * count, np.array(tokens), np.arange(count), outputs)

    def _decode(
        self, owners: list[int], tokens: np.ndarray, positions: np.ndarray, outputs: int
    ) -> np.ndarray:
        """Adds each token to the text that owns it. Gives a view of the last `outputs` logits."""
        self._batch.n_tokens = count = len(tokens)
        self._tokens[:count], self._positions[:count] = tokens, positions
        self._wants_logits[: count - outputs] = False
        self._wants_logits[count - outputs : count] = True
        if owners != self._owners:
            self._owners = owners
            for row, text in enumerate(owners):
                self._batch.seq_id[row][0] = text
        if status := self._api.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode failed with the status {status}")
        logits = self._api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (outputs, self._model.vocab_size))
