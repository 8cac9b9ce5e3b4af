"""Times what `jit` adds to a call for watching Python's state: `python -m benchmarks.guards`."""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from stagec import Tensor, compilation, jit, nn
from stagec import functional as F

LAYERS, WIDTH = 96, 4
BOUND_MICROSECONDS = 100


class Attention(nn.Module):
    def __init__(self) -> None:
        self.scale = WIDTH**-0.5
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).T * self.scale
        return self.out(F.softmax(scores) @ self.value(x))


class Block(nn.Module):
    """Twelve modules, as in a transformer's layer."""

    def __init__(self) -> None:
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def added_microseconds(fn: Callable[..., Any], weights: dict[str, Any]) -> float:
    """The least time of a jitted call, less that of a compiled one. The two take turns."""
    x = np.ones((1, WIDTH), np.float32)
    calls = jit(fn, weights=weights), compilation.compile(fn, weights)(x)
    timers = [timeit.Timer("call(x)", globals={"call": call, "x": x}) for call in calls]
    rounds = [[timer.timeit(100) / 100 for timer in timers] for _ in range(50)]
    jitted, compiled = np.min(rounds, axis=0)
    return float(jitted - compiled) * 1e6


def main() -> int:
    model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    weights = {
        name: np.zeros(tuple(map(int, p.shape)), "f4") for name, p in model.named_parameters()
    }
    print(f"x * 2 + 1: {added_microseconds(lambda x: x * 2 + 1, {}):.1f} us")
    deep = added_microseconds(model, weights)
    print(f"{LAYERS} layers: {deep:.0f} us, against a bound of {BOUND_MICROSECONDS}")
    return int(deep > BOUND_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
