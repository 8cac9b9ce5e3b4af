"""The checkpoints of two Llamas, and texts that the chat example's batch continues."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from benchmarks.peers import exports
from benchmarks.perplexity import Reader
from benchmarks.workloads import smollm2
from examples import llama_model
from examples.batching import Batch, stage_batch
from examples.decoding import empty_buffer
from examples.hub import model_folder
from examples.slots import SlotCache, Store
from stagec import BufferType, Quantization, Tensor, TensorType, compilation
from stagec import functional as F

SMOLLM2, RANDOM_1B = "SmolLM2", "Llama 1B"
#: The dtype of keys and values, as in llama.cpp.
_CACHE = "float16"
#: The sizes of Llama 3.2 1B.
_SETTINGS_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
_WEIGHT_DEVIATION = 0.02


def checkpoint(model: str) -> Path:
    """The folder of `SMOLLM2` or of `RANDOM_1B`."""
    if model == SMOLLM2:
        return model_folder(smollm2.MODEL)
    return exports.cached(None, repr(_SETTINGS_1B), partial(write_random, _SETTINGS_1B), suffix="")


def write_random(settings: Mapping[str, object], folder: Path) -> None:
    """Makes a checkpoint of bfloat16 weights, whose `config.json` has these `settings`."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    rng, weights = np.random.default_rng(0), {}
    for name, declared in llama_model.stage(llama_model.Config.read(folder)).weights.items():
        shape = tuple(map(int, declared.shape))
        if len(shape) == 1:  # It belongs to a norm.
            weights[name] = np.ones(shape, ml_dtypes.bfloat16)
        else:
            matrix = rng.standard_normal(shape, np.float32) * _WEIGHT_DEVIATION
            weights[name] = matrix.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


class Model:
    """A checkpoint, compiled as the chat example does it, for texts of up to `context` tokens."""

    def __init__(self, folder: Path, quantize: Quantization, context: int) -> None:
        config = llama_model.Config.read(folder)
        self.config = dataclasses.replace(config, max_position_embeddings=context)
        self._weights: Mapping[str, object] = llama_model.read_weights(folder)
        self._quantize = quantize
        staged = stage_batch(llama_model.Llama(self.config), self.config, _CACHE)
        self.run = staged.compile(self._weights, quantize=quantize)

    @property
    def weight_bytes(self) -> int:
        """What the matmuls read for one token."""
        profiles = []

        def profiled(*arguments: object) -> Any:
            profiles.append(self.run.profile(*arguments))
            return profiles[-1].result

        next(Batch(self.config, profiled, 1, _CACHE).join().resume([0]), None)
        return sum(kernel.bytes for kernel in profiles[0].kernels if "matmul" in kernel.name)

    def reader(self) -> Reader:
        """A function that gives the logits after each token of a new text."""
        config = self.config
        model = llama_model.Llama(config, all_logits=True)

        def read(tokens: Tensor, stores: Sequence[tuple[Store, Store]]) -> Tensor:
            zero = F.zeros([1], dtype=F.int64)
            return model(tokens[None], zero, [SlotCache(*layer, zero) for layer in stores])[0]

        def stores(make: Any) -> list[tuple[Store, Store]]:
            new = partial(Store.new, make, _CACHE, config.cache_shape)
            return [(new(), new()) for _ in range(config.layer_count)]

        staged = compilation.stage(read)(TensorType("int64", ["count"]), stores(BufferType))
        run = staged.compile(self._weights, quantize=self._quantize)
        buffers = stores(partial(empty_buffer, run))
        return lambda tokens: run(np.array(tokens), buffers).to_numpy()


class Texts:
    """`count` texts in one batch. Each takes its likeliest token, and none ever ends."""

    def __init__(self, model: Model, count: int) -> None:
        self._batch = Batch(model.config, model.run, count, _CACHE)
        self._rows = [self._batch.join() for _ in range(count)]

    def read(self, text: int, prompt: Sequence[int]) -> None:
        row = self._rows[text]
        row.text, row.cached, row.prompt_length = list(prompt), 0, len(prompt)
        self._batch.extend([row])

    def step(self) -> None:
        self._batch.extend(self._rows)

    @property
    def next_tokens(self) -> list[int]:
        return [row.text[-1] for row in self._rows]

    def cut(self, text: int, length: int) -> None:
        row = self._rows[text]
        row.text, row.cached = row.text[: length + 1], length
