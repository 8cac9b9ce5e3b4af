"""A small GPT-2, Llama and ResNet on a GPU, against the CPU."""

import dataclasses

import numpy as np
import pytest

from examples import decoding, gpt2_model, llama_model, resnet_model
from examples.decoding import Session, composed_attention
from stagec import Dim
from tests.examples.checkpoints import random_weights
from tests.examples.configs import WIDE_GPT2, WIDE_LLAMA, WIDE_RESNET
from tests.gpu.harness import GPU, assert_same
from tests.helpers import sample

TEXT = np.random.default_rng(0).integers(301, size=96).tolist()
TOLERANCE = 2e-5


def compare_decoding(gpu, config, staged, weights, **options):
    """A prompt, single tokens, and more text up to the end of the context."""
    on_cpu, on_gpu = (
        Session(config, graph.compile(weights, **options)) for graph in (staged, staged.to(GPU))
    )
    for gpu.backwards in (False, True):
        on_cpu.length = on_gpu.length = 0
        for end in (70, 71, 72, 73, 78, 95, 96):
            tokens = TEXT[on_cpu.length : end]
            assert_same(on_gpu.feed(tokens), on_cpu.feed(tokens), TOLERANCE, f"{end} tokens")
    assert gpu.counts["replay"], "decoding replays no graph"


@pytest.mark.parametrize(
    ("attend", "quantize"),
    [
        pytest.param(decoding.builtin_attention, None, marks=pytest.mark.quick),
        (composed_attention, "int8"),
    ],
)
def test_gpt2(gpus, attend, quantize):
    weights = random_weights(gpt2_model.GPT2(WIDE_GPT2), spread=0.1)
    compare_decoding(
        gpus[0], WIDE_GPT2, gpt2_model.stage(WIDE_GPT2, attend), weights, quantize=quantize
    )


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("float32", "int4")])
def test_llama(gpus, dtype, quantize):
    config = dataclasses.replace(WIDE_LLAMA, dtype=dtype)
    weights = random_weights(llama_model.Llama(config))
    compare_decoding(gpus[0], config, llama_model.stage(config), weights, quantize=quantize)


def test_resnet(gpus):
    weights = random_weights(resnet_model.ResNet(WIDE_RESNET))
    weights = {name: w**2 + 0.1 if "running_var" in name else w for name, w in weights.items()}
    staged = resnet_model.stage(WIDE_RESNET, (Dim("batch"), 3, 37, 30))
    on_cpu, on_gpu = staged.compile(weights), staged.to(GPU).compile(weights)
    for batch, gpus[0].backwards in ((1, False), (3, True), (3, False)):
        images = sample(batch, 3, 37, 30)
        assert_same(on_gpu(images).to_numpy(), on_cpu(images).to_numpy(), TOLERANCE)
