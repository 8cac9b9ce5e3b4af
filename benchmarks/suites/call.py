"""The cost of a call that has almost nothing to compute."""

from __future__ import annotations

import numpy as np

from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.timing import repeated
from stagec import Tensor, compilation

_DATA = np.arange(4, dtype=np.float32)


def on_stagec(case: str) -> Turn:
    x = Tensor(_DATA)
    run = compilation.compile(lambda x: x * 2 + 1)(x)
    return repeated(lambda: run(x))


def on_jax(case: str) -> Turn:
    import jax

    x = jax.device_put(_DATA)
    run = jax.jit(lambda x: x * 2 + 1)
    return repeated(lambda: run(x).block_until_ready())


SUITE = Suite("One call", [Case("`x*2+1` on 4 floats", 1)], {STAGEC: on_stagec}, {"JAX": on_jax})
