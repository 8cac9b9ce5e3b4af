"""Whole models with random weights, and the programs that are timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.gpu.case import Case, case
from benchmarks.gpu.data import Input
from benchmarks.gpu.kernel_cases import f32, of
from benchmarks.gpu.workloads import WORKLOADS
from examples import gpt2_model, llama_model, resnet_model
from examples.decoding import DecoderConfig
from stagec import BufferType, Dim, compilation
from stagec import functional as F

_SIZES = [{"m": 5, "n": 9}] * 2


def _decoder(
    name: str,
    stage: Callable[[], compilation.StagedGraph],
    config: DecoderConfig,
    quantize: str | None = None,
) -> Case:
    """A prompt, single tokens, and among them one that the vocabulary lacks."""
    caches: list[Input] = [{"shape": config.cache_shape}] * (2 * config.layer_count)
    calls, start = [], 0
    for tokens in (list(range(3, 22)), [7], [90], [10**6], [41], [5]):
        calls.append([{"values": tokens}, {"values": start}, *caches])
        caches, start = [None] * len(caches), start + len(tokens)
    return Case(name, stage, calls, quantize=quantize)


def small_models() -> Iterator[Case]:
    gpt2 = gpt2_model.Config(vocab_size=300, n_positions=48, n_embd=128, n_layer=2, n_head=2)
    yield _decoder("gpt2", partial(gpt2_model.stage, gpt2), gpt2)
    yield _decoder("gpt2-int8", partial(gpt2_model.stage, gpt2), gpt2, "int8")
    llama = llama_model.Config(256, 128, 192, 2, 4, 2, max_position_embeddings=48, dtype="bfloat16")
    yield _decoder("llama", partial(llama_model.stage, llama), llama)
    yield _decoder("llama-composed", partial(llama_model.stage, llama, composed=True), llama)
    resnet = resnet_model.Config(embedding_size=16, hidden_sizes=(32, 64), depths=(2, 1))
    stage = partial(resnet_model.stage, resnet, (Dim("batch", min=1), 3, 32, 32))
    yield Case("resnet", stage, [[{"shape": (batch, 3, 32, 32)}] for batch in (2, 2, 2, 1)])


def timed_programs() -> Iterator[Case]:
    """`timings.py` has the same work in PyTorch, and checks against that."""
    gpt2 = gpt2_model.Config()
    yield Case("time-decode-gpt2", partial(gpt2_model.stage, gpt2), is_timed=True)
    llama = llama_model.Config(
        128256, 2048, 8192, 16, 32, 8, max_position_embeddings=512, dtype="bfloat16"
    )
    yield Case("time-decode-llama", partial(llama_model.stage, llama), is_timed=True)
    for name, workload in WORKLOADS.items():
        yield Case(name, workload.stage, is_timed=True)


def interchange() -> Iterator[Case]:
    """The programs that `interchange.py` calls on other libraries' arrays."""
    for dtype in ("float32", "bfloat16", "bool"):
        x = of(dtype, "m", "n")
        yield case(f"sum-{dtype}", F.logical_xor if dtype == "bool" else F.add, x, x, sizes=_SIZES)
    buffer = BufferType("float32", ["m", "n"])
    yield case(
        "accumulate", lambda b, x: F.buffer_store(b, b + x), buffer, f32("m", "n"), sizes=_SIZES
    )


def model_cases() -> list[Case]:
    return [*interchange(), *small_models(), *timed_programs()]
