"""Random programs with planted repeats: outlining changes no bit of what they compute."""

import os
import random
from dataclasses import replace

import numpy as np

from stagec import BufferType, TensorType, compilation
from stagec import functional as F
from stagec.compiler.passes.outline import outline
from stagec.compiler.passes.rewrite import simplify
from stagec.errors import OutOfRangeError
from tests.helpers import sample
from tests.outlining.harness import (
    arguments_for,
    checked_outline,
    f32,
    outcome,
    relisted,
    site_counts,
    weight,
    weights_for,
)

PROGRAMS = int(os.environ.get("STAGEC_RANDOM_REPEATS", "24"))
SIZE, MOST_SITES = 4, 6


def _store(x, y, buffer, name):
    buffer[1:] = x[1:]
    return y


@compilation.as_subgraph
def _add_into(buffer, x):
    buffer += x
    return -x


def _loop(x, y, buffer, name):
    state = F.asarray(0), x
    return F.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, F.tanh(s[1] @ y)), state)[1]


def _seed(name):
    return sum(name.encode()) % 3


# Each takes two values, a buffer, and a name that differs from site to site.
STEPS = [
    lambda x, y, buffer, name: F.tanh(x @ weight(name, SIZE, SIZE)),
    lambda x, y, buffer, name: y + F.tanh(x) @ weight(name, SIZE, SIZE).T,
    lambda x, y, buffer, name: F.sin(x @ y),
    lambda x, y, buffer, name: F.cos(x @ weight("tied", SIZE, SIZE)),
    lambda x, y, buffer, name: F.softmax(x @ y.T, axis=-1) @ y,
    lambda x, y, buffer, name: x * (weight(name, SIZE) + 1),
    lambda x, y, buffer, name: x + sample(SIZE, seed=_seed(name)),
    lambda x, y, buffer, name: x * (_seed(name) / 2) - y,
    lambda x, y, buffer, name: F.sigmoid(x) ** (1.5 + _seed(name) // 2),
    lambda x, y, buffer, name: F.layer_norm(x),
    lambda x, y, buffer, name: x.T,
    lambda x, y, buffer, name: F.where(F.arange(SIZE)[:, None] < F.arange(SIZE), x, y),
    lambda x, y, buffer, name: weight(name, SIZE, SIZE).T,
    lambda x, y, buffer, name: F.asarray(buffer, copy=True),
    lambda x, y, buffer, name: x + buffer[0],
    lambda x, y, buffer, name: F.take(x, F.argmax(y, axis=0), axis=0),
    lambda x, y, buffer, name: F.cond(F.sum(x) > 0, F.subtract, F.add, x, y),
    lambda x, y, buffer, name: _add_into(buffer, x),
    _store,
    _store,
    _loop,
]


def planted(seed):
    """Sites of a few random blocks, with stray steps, run-time indices and taps between them."""
    rng = random.Random(seed)

    def step():
        back = [rng.choice([1, 1, 1, 2, 3, 7, 0]) for _ in range(2)]
        return rng.choice(STEPS[:4] if rng.random() < 0.35 else STEPS), *back, rng.randrange(3)

    def model(x, y, buffers, index):
        blocks = [[step() for _ in range(rng.randint(5, 10))] for _ in range(rng.randint(1, 2))]
        values = [F.exp(y), x, y, x, y, x, y, x]
        for site in range(rng.randint(4, MOST_SITES)):
            strays = [step()] if rng.random() < 0.15 else []
            for number, (run, first, second, which) in enumerate(rng.choice(blocks) + strays):
                buffer = buffers[[-1, site, (site + 1) % 2][which]]
                values.append(run(values[-first], values[-second], buffer, f"{site}.{number}"))
            if seed % 3 == 0:
                values[-1] = values[-1] + F.take(values[-1], index[site : site + 1], axis=0)
        return values[-1], rng.sample(values, rng.choice([0, 1, 8]))

    buffers = [BufferType("float32", [SIZE, SIZE])] * (MOST_SITES + 1)
    specs = f32(SIZE, SIZE), f32(SIZE, SIZE), buffers, TensorType("int64", [MOST_SITES])
    return compilation.stage(model)(*specs)._program


def left_by_failure(module, weights):
    """What the buffers hold after the third site has met an index out of range."""
    arrays = arguments_for(module)
    arrays[-1][2] = SIZE
    try:
        outcome(replace(module, entry=simplify(module.entry)), weights, arrays)  # No dead nodes.
    except OutOfRangeError:
        return arrays
    return None


def test_results_stay_the_same():
    shared = [checked_outline(relisted(planted(seed), seed)) for seed in range(PROGRAMS)]
    assert sum(max(site_counts(m.entry), default=0) > 1 for m in shared) > PROGRAMS / 3


def test_a_failed_check_leaves_the_same_in_the_buffers():
    failures = 0
    for seed in range(0, PROGRAMS, 3):
        module = planted(seed)
        weights = weights_for(module)
        expected = left_by_failure(module, weights)
        actual = left_by_failure(outline(module), weights)
        np.testing.assert_equal(actual, expected, f"seed {seed}")
        failures += expected is not None
    assert failures > PROGRAMS / 10
