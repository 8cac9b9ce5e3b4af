"""GPT-2 with a cache of keys and values, and with the last position's logits only."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Cost, Suite
from benchmarks.workloads import decoding
from benchmarks.workloads.decoding import DECODE_STEPS, PROMPT_LENGTH, Feed, contender
from examples import gpt2_model
from examples.decoding import Attend, Session, builtin_attention, composed_attention
from examples.hub import model_folder
from stagec import Quantization

MODEL = "openai-community/gpt2"


def on_stagec(attend: Attend, quantize: Quantization | None = None) -> Feed:
    folder = model_folder(MODEL)
    config = gpt2_model.Config.read(folder)
    run = gpt2_model.stage(config, attend).compile(
        gpt2_model.read_weights(folder), quantize=quantize
    )
    return decoding.feed_of(Session(config, run))


def on_pytorch(is_compiled: bool) -> Feed:
    """The model of `transformers`. Compiled, it has a static cache that just fits the text."""
    torch, model = runtimes.pytorch(), runtimes.pretrained("GPT2LMHeadModel", model_folder(MODEL))
    import transformers

    if is_compiled:
        cache = transformers.StaticCache(model.config, max_cache_len=decoding.TEXT_LENGTH)
        model(torch.tensor([[0]]), cache=cache)  # Allocates the cache, which is not to be traced.
        model = runtimes.torch_compile(model)

    def feed(tokens: Sequence[int], start: int) -> object:
        nonlocal cache
        if start == 0 and is_compiled:
            cache.reset()
        elif start == 0:
            cache = transformers.DynamicCache()
        return model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits[0, 0]

    return feed


def on_jax(scan: bool) -> Feed:
    from benchmarks.peers import jax_models

    return jax_models.gpt2(model_folder(MODEL), scan)


def on_onnx_runtime() -> Feed:
    """A graph of ONNX Runtime's fused operators, whose cache is updated in place."""
    import onnxruntime

    from benchmarks.peers.gpt2_onnx import cache_names, cached_export

    folder = model_folder(MODEL)
    session, config = runtimes.onnx_session(cached_export(folder)), gpt2_model.Config.read(folder)
    binding = session.io_binding()
    binding.bind_output("logits")
    for name in cache_names(config):
        cache = onnxruntime.OrtValue.ortvalue_from_shape_and_type(config.cache_shape, np.float32)
        cache.update_inplace(np.zeros(config.cache_shape, np.float32))
        binding.bind_ortvalue_input(f"past.{name}", cache)
        binding.bind_ortvalue_output(f"present.{name}", cache)

    def feed(tokens: Sequence[int], start: int) -> object:
        end = start + len(tokens)
        inputs = {
            "tokens": np.array([tokens], np.int64),
            "positions": np.arange(start, end, dtype=np.int64)[None],
            "last_position": np.array([end - 1], np.int32),
            "length": np.array(end, np.int32),
        }
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return np.array(binding.get_outputs()[0].numpy()[0])

    return feed


def on_openvino() -> Feed:
    from benchmarks.peers import gpt2_openvino

    request = runtimes.openvino_request(gpt2_openvino.model(model_folder(MODEL)))
    causal = np.triu(np.full((1, 1, *[decoding.TEXT_LENGTH] * 2), -np.inf, np.float32), 1)

    def feed(tokens: Sequence[int], start: int) -> object:
        if start == 0:
            request.reset_state()
        end = start + len(tokens)
        positions, mask = np.arange(start, end)[None], causal[:, :, start:end, :end]
        inputs = [np.array([tokens]), positions, mask, np.zeros(1, np.int32)]
        return request.infer(inputs, share_outputs=True)[0][0, 0]

    return feed


_SIZES = gpt2_model.Config()
_IN_LAYERS, _IN_HEAD = 12 * _SIZES.n_layer * _SIZES.n_embd**2, _SIZES.vocab_size * _SIZES.n_embd
_WEIGHT_BYTES = 4 * (_IN_LAYERS + _IN_HEAD)
_COMPOSED = Cost("composed attention", 1.05)

SUITE = Suite(
    "GPT-2",
    [
        Case(decoding.PREFILL, 1.1, [_COMPOSED], flops=2 * (PROMPT_LENGTH * _IN_LAYERS + _IN_HEAD)),
        Case(
            decoding.DECODE,
            1.15,
            [_COMPOSED],
            bytes_read=DECODE_STEPS * _WEIGHT_BYTES,
            tokens=DECODE_STEPS,
        ),
    ],
    {
        STAGEC: contender(on_stagec, builtin_attention),
        _COMPOSED.subject: contender(on_stagec, composed_attention),
    },
    {
        "PyTorch eager": contender(on_pytorch, False),
        "torch.compile": contender(on_pytorch, True),
        "ONNX Runtime": contender(on_onnx_runtime),
        "OpenVINO": contender(on_openvino),
        "JAX unrolled": contender(on_jax, False),
        "JAX scan": contender(on_jax, True),
    },
    rounds=5,
    memory_limit=int(1.5 * _WEIGHT_BYTES) + 300 * 10**6,
)
