"""Decode, prefill and a matmul with weights and activations of fewer bits, against float32.

The forms give different logits by design, so `benchmarks.perplexity` judges what they compute.
"""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from benchmarks.suite import Case, Cost, Sample, Suite, Turn
from benchmarks.suites import gpt2
from benchmarks.timing import repeated
from benchmarks.workloads import decoding, smollm2
from benchmarks.workloads.decoding import DECODE, DECODE_STEPS, PREFILL, Feed
from examples.decoding import builtin_attention
from stagec import DType, Quantization, compilation, nn
from stagec.compiler.passes.dots import instruction_for
from stagec.runtime.target import host_target

_BASELINE = "float32"
_DECODE_SPEED_UPS = {"bfloat16": 1.7, "float16": 1.7, "int8": 2.8, "int4": 4}
_PREFILL_COST = 1.15
_ROUNDED = {
    f"{format} activations": Quantization(format, activations=True)
    for format in ("bfloat16", "int8", "int4")
}
_ROWS, _DEPTH, _COLUMNS = 512, 768, 3072
_MATMUL = f"matmul {_ROWS}x{_DEPTH}x{_COLUMNS}"
#: How much faster than float32 rounded activations should be, by the instruction that takes them.
_ROUNDED_SPEED_UPS = {"pmaddwd": 1.3, "vpdpbusd": 2.5, "vdpbf16ps": 1.6}


def _gpt2(quantize: Quantization | None) -> Feed:
    return gpt2.on_stagec(builtin_attention, quantize)


def _smollm2(quantize: Quantization | None) -> Feed:
    return decoding.feed_of(smollm2.session(quantize, context=1024))


_MODELS = {"GPT-2": _gpt2, "SmolLM2": _smollm2}
_contender = cache(decoding.contender)


def _matmul(quantize: Quantization | None) -> Turn:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, weights = normal((_ROWS, _DEPTH)), {"weight": normal((_COLUMNS, _DEPTH))}
    staged = compilation.stage(nn.Linear(_DEPTH, _COLUMNS, bias=False))(x)
    return repeated(partial(staged.compile(weights, quantize=quantize), x))


def _set_up(quantize: Quantization | None, case: str) -> Turn:
    model, work = case.split(" ", 1)
    turn = _matmul(quantize) if case == _MATMUL else _contender(_MODELS[model], quantize)(work)
    return lambda: Sample(turn().seconds)


def _rounded_costs() -> list[Cost]:
    costs = []
    for name, request in _ROUNDED.items():
        dtype = DType.bfloat16 if request.format == "bfloat16" else DType.int8
        gain = _ROUNDED_SPEED_UPS.get(instruction_for(host_target(), dtype, dtype) or "")
        costs.append(Cost(name, 1 / gain if gain else _PREFILL_COST, _BASELINE))
    return costs


def _cases(model: str) -> list[Case]:
    decode = [Cost(format, 1 / gain, _BASELINE) for format, gain in _DECODE_SPEED_UPS.items()]
    prefill = [Cost(format, _PREFILL_COST, _BASELINE) for format in _DECODE_SPEED_UPS]
    return [
        Case(f"{model} {DECODE}", costs=decode, tokens=DECODE_STEPS),
        Case(f"{model} {PREFILL}", costs=prefill),
    ]


SUITE = Suite(
    "Smaller weights",
    [
        *(case for model in _MODELS for case in _cases(model)),
        Case(_MATMUL, costs=_rounded_costs()),
    ],
    {
        _BASELINE: partial(_set_up, None),
        **{format: partial(_set_up, Quantization(format)) for format in _DECODE_SPEED_UPS},
        **{name: partial(_set_up, request) for name, request in _ROUNDED.items()},
    },
    rounds=5,
)
