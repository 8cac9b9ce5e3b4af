"""The cost of a call that has almost nothing to compute."""

from __future__ import annotations

from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.suite import STAGEC, Case, Cost, Suite, Turn
from benchmarks.timing import repeated
from stagec import Tensor, TensorType, compilation

_DATA = np.arange(4, dtype=np.float32)


def on_stagec(case: str) -> Turn:
    x = Tensor(_DATA)
    run = compilation.compile(lambda x: x * 2 + 1)(x)
    return repeated(lambda: run(x))


def with_lengths(lengths: list[int], case: str) -> Turn:
    """A program remembers only the shapes of its last call, so any other shape is new to it."""
    run = compilation.compile(lambda x: x * 2 + 1)(TensorType("float32", ["n"]))
    arguments = cycle([np.ones(length, np.float32) for length in lengths])

    def call() -> None:
        run(next(arguments))

    return repeated(call)


def on_jax(case: str) -> Turn:
    import jax

    x = jax.device_put(_DATA)
    run = jax.jit(lambda x: x * 2 + 1)
    return repeated(lambda: run(x).block_until_ready())


_NEW_SHAPES = Cost("a new length at each call", 8, "one length")
SUITE = Suite(
    "One call",
    [Case("`x*2+1` on 4 floats", 1), Case("`x*2+1` with a dim", costs=[_NEW_SHAPES])],
    {
        STAGEC: on_stagec,
        _NEW_SHAPES.baseline: partial(with_lengths, [32]),
        _NEW_SHAPES.subject: partial(with_lengths, [*range(1, 64)]),
    },
    {"JAX": on_jax},
)
