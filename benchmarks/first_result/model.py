"""The sizes and the data of the deep transformer, and the clock that its programs share.

A layer is pre-norm: causal attention, then a feed-forward block with the tanh form of GELU.
Nothing here imports a runtime, since that is part of what is timed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

import numpy as np

LAYERS, WIDTH, HEADS, TOKENS = 96, 256, 4, 64
HEAD_SIZE = WIDTH // HEADS
EPSILON = 1e-5

_PROJECTIONS = {
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
#: The weights of one layer.
SHAPES: dict[str, tuple[int, ...]] = {
    **{f"{norm}.{part}": (WIDTH,) for norm in ("norm1", "norm2") for part in ("weight", "bias")},
    **{f"{name}.weight": shape for name, shape in _PROJECTIONS.items()},
    **{f"{name}.bias": shape[1:] for name, shape in _PROJECTIONS.items()},
}

#: Each weight of all layers, stacked along a first axis.
Weights: TypeAlias = dict[str, np.ndarray]


def by_layer(weights: Weights) -> list[dict[str, np.ndarray]]:
    """Views of each layer's weights."""
    return [{name: stacked[index] for name, stacked in weights.items()} for index in range(LAYERS)]


def by_name(weights: Weights) -> dict[str, np.ndarray]:
    """The same views, each under the number of its layer and its name."""
    layers = enumerate(by_layer(weights))
    return {f"{index}.{name}": view for index, layer in layers for name, view in layer.items()}


def make_data() -> tuple[np.ndarray, Weights]:
    """The input and the weights."""
    random = np.random.default_rng(0)
    weights = {name: random.random((LAYERS, *shape), np.float32) for name, shape in SHAPES.items()}
    for name, weight in weights.items():
        weight -= 0.5
        weight *= 0.1
        if name in ("norm1.weight", "norm2.weight"):
            weight += 1
    return random.standard_normal((TOKENS, WIDTH), np.float32), weights


def time_first_result(program: Callable[[np.ndarray, Weights], object]) -> None:
    """Makes the data, and then times `program`, which imports its runtime."""
    x, weights = make_data()
    started = perf_counter()
    output = np.asarray(program(x, weights))
    save(perf_counter() - started, output=output)


def save(seconds: float, **arrays: np.ndarray) -> None:
    """Writes a measurement to the file that the last argument of the command names."""
    np.savez(sys.argv[-1], allow_pickle=False, seconds=seconds, **arrays)
