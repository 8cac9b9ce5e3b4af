"""ResNet-50, from one image to its logits."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import from_pytorch, runtimes
from benchmarks.suite import STAGEC, Case, Cost, Suite, Turn
from benchmarks.timing import repeated
from examples import resnet_model
from examples.hub import model_folder

MODEL = "microsoft/resnet-50"
_IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
#: Of direct convolution. Winograd's needs fewer, so a share of the limit can pass 100%.
_FLOPS = 2 * 4_089_184_256


def on_stagec(case: str, *, symbolic: bool = False) -> Turn:
    folder, shape = model_folder(MODEL), None if symbolic else _IMAGE.shape
    staged = resnet_model.stage(resnet_model.Config.read(folder), shape)
    return repeated(partial(staged.compile(resnet_model.read_weights(folder)), _IMAGE))


def on_jax(case: str) -> Turn:
    from benchmarks.peers import jax_models

    return repeated(jax_models.resnet(model_folder(MODEL), _IMAGE))


def _torch_module(folder: Path) -> Any:
    """With the channels last, as PyTorch advises for convolutions on a CPU."""
    import torch

    class Classifier(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.resnet = runtimes.pretrained("ResNetForImageClassification", folder)

        def forward(self, images: Any) -> Any:
            return self.resnet(images.contiguous(memory_format=torch.channels_last)).logits

    return Classifier().eval().to(memory_format=torch.channels_last)


def _describe(case: str) -> from_pytorch.Model:
    return from_pytorch.Model(model_folder(MODEL), _torch_module, [_IMAGE])


_SYMBOLIC = Cost("symbolic batch", 1.05)

SUITE = Suite(
    "ResNet-50",
    [Case("one image", 1.05, [_SYMBOLIC], _FLOPS)],
    {STAGEC: on_stagec, _SYMBOLIC.subject: partial(on_stagec, symbolic=True)},
    {**from_pytorch.peers(_describe), "JAX": on_jax},
    rounds=9,
)
