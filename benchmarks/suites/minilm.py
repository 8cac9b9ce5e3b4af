"""MiniLM, from a padded batch of tokens to a unit vector for each sentence."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import from_pytorch, runtimes
from benchmarks.suite import STAGEC, Case, Cost, Suite, Turn
from benchmarks.timing import repeated
from benchmarks.workloads.padding import padding_mask
from examples import minilm_model
from examples.hub import model_folder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_LAYERS, _WIDTH = 6, 384
_SHAPES = {f"{batch}x{length} tokens": (batch, length) for batch, length in [(8, 128), (1, 32)]}


def _inputs(case: str) -> list[np.ndarray]:
    """Tokens and their mask."""
    batch, length = _SHAPES[case]
    mask = padding_mask(batch, length)
    return [np.random.default_rng(0).integers(1000, 30_000, (batch, length)) * mask, mask]


def on_stagec(case: str, *, symbolic: bool = False, composed: bool = False) -> Turn:
    folder, shape = model_folder(MODEL), None if symbolic else _SHAPES[case]
    staged = minilm_model.stage(minilm_model.Config.read(folder), shape, composed=composed)
    return repeated(partial(staged.compile(minilm_model.read_weights(folder)), *_inputs(case)))


def on_jax(case: str, *, scan: bool) -> Turn:
    from benchmarks.peers import jax_models

    return repeated(jax_models.minilm(model_folder(MODEL), _inputs(case), scan))


def _torch_module(folder: Path) -> Any:
    import torch

    class Embedder(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.bert = runtimes.pretrained("BertModel", folder, add_pooling_layer=False)

        def forward(self, tokens: Any, mask: Any) -> Any:
            states = self.bert(input_ids=tokens, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    return Embedder().eval()


def _fused(folder: Path) -> Any:
    from benchmarks.peers import minilm_onnx

    return minilm_onnx.model(folder)


def _describe(case: str) -> from_pytorch.Model:
    return from_pytorch.Model(model_folder(MODEL), _torch_module, _inputs(case), _fused)


def _flops(batch: int, length: int) -> int:
    """Of the projections and of attention."""
    return 2 * _LAYERS * batch * length * _WIDTH * (12 * _WIDTH + 2 * length)


_SYMBOLIC, _COMPOSED = Cost("symbolic dims", 1.05), Cost("composed by hand", 1.05)

SUITE = Suite(
    "MiniLM",
    [Case(name, 1.1, [_SYMBOLIC, _COMPOSED], _flops(*shape)) for name, shape in _SHAPES.items()],
    {
        STAGEC: on_stagec,
        _SYMBOLIC.subject: partial(on_stagec, symbolic=True),
        _COMPOSED.subject: partial(on_stagec, composed=True),
    },
    {
        **from_pytorch.peers(_describe),
        "JAX unrolled": partial(on_jax, scan=False),
        "JAX scan": partial(on_jax, scan=True),
    },
)
