"""GPT-2 on each runtime, with a KV cache and the last position's logits only.

Peers are imported on use, so that each worker process holds one runtime.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Output, Task
from examples import gpt2_model
from stagec import set_num_threads

PROMPT_LENGTH = 128
DECODE_STEPS = 32


def _tasks(folder: Path, feed: Callable[[Sequence[int], int], Output]) -> dict[str, Task]:
    """`feed(tokens, start)` puts tokens into a text from `start` on, and gives the next logits."""
    vocabulary = gpt2_model.Config.read(folder).vocab_size
    text = np.random.default_rng(0).integers(vocabulary, size=PROMPT_LENGTH + DECODE_STEPS).tolist()

    def prefill() -> Output:
        return feed(text[:PROMPT_LENGTH], 0)

    def decode() -> Output:
        for position in range(PROMPT_LENGTH, len(text)):
            logits = feed([text[position]], position)
        return logits

    return {"prefill": Task(prefill), "decode": Task(decode, prepare=prefill)}


def stagec(folder: Path, attend: gpt2_model.Attend, threads: int) -> dict[str, Task]:
    """The example's model."""
    set_num_threads(threads)
    config = gpt2_model.Config.read(folder)
    run = gpt2_model.stage(config, attend).compile(gpt2_model.read_weights(folder))
    session = gpt2_model.Session(config, run)

    def feed(tokens: Sequence[int], start: int) -> Output:
        session.length = start
        return session.feed(tokens)

    return _tasks(folder, feed)


def pytorch(folder: Path, threads: int) -> dict[str, Task]:
    """The model of `transformers`, with its default attention."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()
    cache = None

    def feed(tokens: Sequence[int], start: int) -> Output:
        nonlocal cache
        with torch.inference_mode():
            output = model(
                torch.tensor([tokens]),
                cache=cache if start else None,
                use_cache=True,
                logits_to_keep=1,
            )
        cache = output.cache
        return np.asarray(output.logits[0, 0])

    return _tasks(folder, feed)


def onnx_runtime(folder: Path, threads: int) -> dict[str, Task]:
    """A graph of ONNX Runtime's fused operators, whose cache is updated in place."""
    import onnxruntime

    from benchmarks.gpt2_onnx import cache_names, cached_export

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        cached_export(folder), options, providers=["CPUExecutionProvider"]
    )
    config = gpt2_model.Config.read(folder)
    binding = session.io_binding()
    binding.bind_output("logits")
    for name in cache_names(config):
        cache = onnxruntime.OrtValue.ortvalue_from_shape_and_type(config.cache_shape, np.float32)
        cache.update_inplace(np.zeros(config.cache_shape, np.float32))
        binding.bind_ortvalue_input(f"past.{name}", cache)
        binding.bind_ortvalue_output(f"present.{name}", cache)

    def feed(tokens: Sequence[int], start: int) -> Output:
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

    return _tasks(folder, feed)
