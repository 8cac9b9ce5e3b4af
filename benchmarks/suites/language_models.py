"""Two Llamas in 8 and in 4 bits, against llama.cpp: a prompt, a reply, and sixteen replies.

The runtimes round in ways of their own, so their logits differ. The perplexity judges them instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from benchmarks import perplexity
from benchmarks.peers import gguf_files, llama_cpp
from benchmarks.suite import STAGEC, Case, Described, Suite, Turn, Weights
from benchmarks.timing import after
from benchmarks.workloads import llamas
from stagec import Quantization

_CONTEXT = 512
_PLAIN_ATTENTION = "llama.cpp without flash attention"
_TOKENS: list[int] = np.random.default_rng(0).integers(30_000, size=_CONTEXT).tolist()
#: What stagec runs beside each of llama.cpp's formats.
_FORMATS = {
    "Q8_0": Quantization("int8", activations=True),
    "Q4_0": Quantization("int4", group_size=32, activations=True),
    "Q4_K_M": Quantization("int4", activations=True),
}
#: How many times as fast as llama.cpp each model should be in each format.
_TARGETS = {
    (llamas.SMOLLM2, "Q8_0"): 2,
    (llamas.SMOLLM2, "Q4_0"): 2,
    (llamas.SMOLLM2, "Q4_K_M"): 1,
    (llamas.RANDOM_1B, "Q8_0"): 2,
    (llamas.RANDOM_1B, "Q4_0"): 2,
}


class _Work(NamedTuple):
    """Texts with prompts of these `lengths`, to each of which `steps` tokens are added.

    Only the steps are timed. If there are none, the prompts are.
    """

    lengths: Sequence[int]
    steps: int = 0


_PROMPT, _DECODE = "a prompt of 512 tokens", "decode"
_WORKS = {
    _PROMPT: _Work([512]),
    _DECODE: _Work([128], steps=32),
    "16 conversations": _Work(range(8, 40, 2), steps=8),
}
_CASES = {
    f"{model} {format}, {work}": (model, format, work)
    for model, format in _TARGETS
    for work in _WORKS
}


class _Texts(Protocol):
    def read(self, text: int, prompt: Sequence[int]) -> None:
        """Starts the text of that number with `prompt`, and chooses its next token."""

    def step(self) -> None:
        """Feeds each text its next token, and chooses the likeliest after that."""

    def cut(self, text: int, length: int) -> None:
        """Drops all but the first `length` tokens from a text's cache."""


def _turn(texts: _Texts, work: _Work) -> Turn:
    def read_prompts() -> None:
        for text, length in enumerate(work.lengths):
            texts.read(text, _TOKENS[text : text + length])

    def cut_to_prompts() -> None:
        for text, length in enumerate(work.lengths):
            texts.cut(text, length)

    def reply() -> None:
        for _ in range(work.steps):
            texts.step()

    if not work.steps:
        return after(lambda: None, read_prompts)
    read_prompts()
    return after(cut_to_prompts, reply)


def _weights(model: str, size: int, reader: Callable[[], perplexity.Reader]) -> Weights:
    """Random weights have no perplexity that would tell anything."""
    return Weights(size, perplexity.of_text(reader()) if model == llamas.SMOLLM2 else None)


@lru_cache(maxsize=1)  # The cases of a model and a format follow each other.
def _our_model(model: str, format: str) -> tuple[llamas.Model, Weights]:
    loaded = llamas.Model(llamas.checkpoint(model), _FORMATS[format], _CONTEXT)
    return loaded, _weights(model, loaded.weight_bytes, loaded.reader)


@lru_cache(maxsize=1)
def _their_model(model: str, format: str, flash: bool) -> tuple[llama_cpp.Model, Weights]:
    loaded = llama_cpp.Model(gguf_files.quantized(llamas.checkpoint(model), format))
    return loaded, _weights(
        model, loaded.weight_bytes, lambda: llama_cpp.Texts(loaded, 1, _CONTEXT, flash).all_logits
    )


def on_stagec(case: str) -> Turn:
    model, format, work = _CASES[case]
    loaded, weights = _our_model(model, format)
    return Described(_turn(llamas.Texts(loaded, len(_WORKS[work].lengths)), _WORKS[work]), weights)


def on_llama_cpp(flash_attention: bool, case: str) -> Turn:
    model, format, work = _CASES[case]
    loaded, weights = _their_model(model, format, flash_attention)
    texts = llama_cpp.Texts(loaded, len(_WORKS[work].lengths), _CONTEXT, flash_attention)
    return Described(_turn(texts, _WORKS[work]), weights)


def _case(name: str) -> Case:
    model, format, work = _CASES[name]
    (lengths, steps), target = _WORKS[work], _TARGETS[model, format]
    if work == _DECODE:
        return Case(name, target, tokens=steps, weight_reads=steps, share_target=0.9)
    return Case(name, target, tokens=len(lengths) * steps or sum(lengths))


SUITE = Suite(
    "Language models",
    [_case(name) for name in _CASES],
    {STAGEC: on_stagec},
    {
        "llama.cpp": partial(on_llama_cpp, True),
        _PLAIN_ATTENTION: partial(on_llama_cpp, False),
    },
    on_request=[_PLAIN_ATTENTION],
    rounds=3,
)
