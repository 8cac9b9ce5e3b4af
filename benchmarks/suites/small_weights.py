"""Decode, prefill and a matmul with weights and activations of fewer bits, against float32.

The forms give different logits by design, so `benchmarks.perplexity` judges what they compute.
"""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Cost, Sample, Suite, Turn
from benchmarks.suites import gpt2
from benchmarks.timing import fastest, repeated
from benchmarks.workloads import decoding
from benchmarks.workloads.decoding import DECODE, DECODE_STEPS, PREFILL
from examples.decoding import builtin_attention
from stagec import DType, Quantization, compilation, nn
from stagec.compiler.passes.dots import instruction_for
from stagec.runtime.target import enabled_features, host_target

_MODEL, _BASELINE = "GPT-2", "float32"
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
_AMX_SPEED_UPS = {"vpdpbusd": 5.0, "vdpbf16ps": 3.0}


_contender = cache(partial(decoding.contender, gpt2.on_stagec, builtin_attention))


def _operands() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((rows, _DEPTH), np.float32) for rows in (_ROWS, _COLUMNS))
    return x, weight


def _matmul(quantize: Quantization | None) -> Turn:
    x, weight = _operands()
    staged = compilation.stage(nn.Linear(_DEPTH, _COLUMNS, bias=False))(x)
    return repeated(partial(staged.compile({"weight": weight}, quantize=quantize), x))


def _without_output(turn: Turn) -> Turn:
    return lambda: Sample(turn().seconds)


def _on_stagec(quantize: Quantization | None, case: str) -> Turn:
    if case.startswith(_MATMUL):
        return _without_output(_matmul(quantize))
    return _without_output(_contender(quantize)(case.removeprefix(f"{_MODEL} ")))


def _on_pytorch(case: str) -> Turn:
    """Both operands are bfloat16 beforehand, and the weight lies in the faster order."""
    torch = runtimes.pytorch()
    x, weight = (torch.from_numpy(operand).bfloat16() for operand in _operands())
    layouts = weight.T, weight.T.contiguous()
    return _without_output(fastest(*(repeated(partial(torch.mm, x, w)) for w in layouts)))


def _rounded_costs() -> list[Cost]:
    costs = []
    for name, request in _ROUNDED.items():
        dtype = DType.bfloat16 if request.format == "bfloat16" else DType.int8
        has_amx = "amx-tile" in enabled_features(host_target().features)
        gains = _AMX_SPEED_UPS if has_amx else _ROUNDED_SPEED_UPS
        gain = gains.get(instruction_for(host_target(), dtype, dtype) or "")
        costs.append(Cost(name, 1 / gain if gain else _PREFILL_COST, _BASELINE))
    return costs


_DECODE_COSTS = [Cost(format, 1 / gain, _BASELINE) for format, gain in _DECODE_SPEED_UPS.items()]
_PREFILL_COSTS = [Cost(format, _PREFILL_COST, _BASELINE) for format in _DECODE_SPEED_UPS]

SUITE = Suite(
    "Smaller weights",
    [
        Case(f"{_MODEL} {DECODE}", costs=_DECODE_COSTS, tokens=DECODE_STEPS),
        Case(f"{_MODEL} {PREFILL}", costs=_PREFILL_COSTS),
        Case(_MATMUL, costs=_rounded_costs()),
        Case(f"{_MATMUL} in bfloat16", target=1),
    ],
    {
        STAGEC: partial(_on_stagec, Quantization("bfloat16", activations=True)),
        _BASELINE: partial(_on_stagec, None),
        **{format: partial(_on_stagec, Quantization(format)) for format in _DECODE_SPEED_UPS},
        **{name: partial(_on_stagec, request) for name, request in _ROUNDED.items()},
    },
    {"PyTorch": _on_pytorch},
    rounds=5,
)
