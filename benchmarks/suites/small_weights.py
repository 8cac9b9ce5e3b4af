"""Decode and prefill with weights of 16, 8 and 4 bits, against float32.

The forms give different logits by design, so `benchmarks.perplexity` judges what they compute.
"""

from __future__ import annotations

from functools import cache, partial

from benchmarks.suite import Case, Cost, Sample, Suite, Turn
from benchmarks.suites import gpt2
from benchmarks.workloads import decoding, smollm2
from benchmarks.workloads.decoding import DECODE, DECODE_STEPS, PREFILL, Feed
from examples.decoding import builtin_attention

_BASELINE = "float32"
_DECODE_SPEED_UPS = {"bfloat16": 1.7, "float16": 1.7, "int8": 2.8, "int4": 4}
_PREFILL_COST = 1.15


def _gpt2(quantize: str | None) -> Feed:
    return gpt2.on_stagec(builtin_attention, quantize)


def _smollm2(quantize: str | None) -> Feed:
    return decoding.feed_of(smollm2.session(quantize, context=1024))


_MODELS = {"GPT-2": _gpt2, "SmolLM2": _smollm2}
_contender = cache(decoding.contender)


def _set_up(quantize: str | None, case: str) -> Turn:
    model, work = case.split(" ", 1)
    turn = _contender(_MODELS[model], quantize)(work)
    return lambda: Sample(turn().seconds)


def _cases(model: str) -> list[Case]:
    decode = [Cost(format, 1 / gain, _BASELINE) for format, gain in _DECODE_SPEED_UPS.items()]
    prefill = [Cost(format, _PREFILL_COST, _BASELINE) for format in _DECODE_SPEED_UPS]
    return [
        Case(f"{model} {DECODE}", costs=decode, tokens=DECODE_STEPS),
        Case(f"{model} {PREFILL}", costs=prefill),
    ]


SUITE = Suite(
    "Smaller weights",
    [case for model in _MODELS for case in _cases(model)],
    {
        _BASELINE: partial(_set_up, None),
        **{format: partial(_set_up, format) for format in _DECODE_SPEED_UPS},
    },
    rounds=5,
)
