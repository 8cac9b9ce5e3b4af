"""Random programs against NumPy, shared against inlined, and one thread against two.

`STAGEC_RANDOM_PROGRAMS=1000` runs that many programs, and new ones each time, unless pytest is
given a `--hypothesis-seed`. `STAGEC_RANDOM_LARGE=1` gives them large shapes.
"""

import os
from functools import partial

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stagec
from stagec import compilation
from stagec import functional as F
from stagec.target import VECTOR_LEVELS
from tests.helpers import widened
from tests.kernels.harness import Compiled, guarded
from tests.random_layers import weight_values
from tests.random_programs import NESTED, programs, run_steps
from tests.reference import interpret

REQUESTED = int(os.environ.get("STAGEC_RANDOM_PROGRAMS", 0))


def call(run, program, threads):
    """The outputs, then what the buffer holds."""
    arguments, previous = [*map(guarded, program.arguments())], stagec.get_num_threads()
    stagec.set_num_threads(threads)
    try:
        return [*map(np.asarray, run(*arguments)), arguments[-1]]
    finally:
        stagec.set_num_threads(previous)


def tolerance_of(program):
    """A few float32 roundings of the largest float on the way, which may cancel later."""
    x, y, buffer = program.arguments()
    values = map(widened, run_steps(np, program.steps, [x, y], buffer))
    return 2e-5 * max([1, *(abs(v).max(initial=0) for v in values if v.dtype.kind == "f")])


def assert_agree(results, expected, tolerance, label):
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), label
        if widened(wanted).dtype.kind == "f":
            np.testing.assert_allclose(
                widened(actual), widened(wanted), 0, tolerance, err_msg=label
            )
        else:
            np.testing.assert_array_equal(actual, wanted, label)


@settings(
    max_examples=REQUESTED or 200,
    derandomize=not REQUESTED,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs(), st.sampled_from(list(VECTOR_LEVELS)))
def test_random_programs(program, level):
    function, tolerance = partial(program.run, F), tolerance_of(program)
    expected = call(partial(program.run, np), program, threads=1)
    staged = compilation.stage(function)(*program.specs())
    weights = {name: weight_values(w.dtype.dtype, w.shape) for name, w in staged.weights.items()}
    interpreted = call(lambda *xs: interpret(staged._program, xs, weights), program, threads=1)
    assert_agree(interpreted, expected, tolerance, "interpreted")

    run = Compiled(function, *program.specs(), level=level, weights=weights).run
    serial, parallel = (call(run, program, threads) for threads in (1, 2))
    assert_agree(serial, expected, tolerance, "compiled")
    assert [x.tobytes() for x in serial] == [x.tobytes() for x in parallel]

    if any(step.name in NESTED for step in program.steps):
        inlined = compilation.compile(function, weights, allow_subgraphs=False)(*program.specs())
        assert_agree(call(inlined, program, threads=2), serial, tolerance, "inlined")
