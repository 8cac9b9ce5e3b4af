"""Random programs against NumPy, shared against inlined, and one thread against two."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stagec import compilation
from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled
from tests.random_programs.checking import assert_agree, call, tolerance_of
from tests.random_programs.drawing import example_count, programs
from tests.random_programs.layers import weights_of
from tests.random_programs.program import NESTED
from tests.reference import interpret


@example_count(80)
@given(programs(), st.sampled_from(list(VECTOR_LEVELS)))
def test_random_programs(program, level):
    function, tolerance = partial(program.run, F), tolerance_of(program)
    expected = call(partial(program.run, np), program, threads=1)
    staged = compilation.stage(function)(*program.specs())
    weights = weights_of(staged)
    interpreted = call(lambda *xs: interpret(staged._program, xs, weights), program, threads=1)
    assert_agree(interpreted, expected, tolerance, "interpreted")

    run = Compiled(function, *program.specs(), level=level, weights=weights).run
    serial, parallel = (call(run, program, threads) for threads in (1, 2))
    assert_agree(serial, expected, tolerance, "compiled")
    assert [x.tobytes() for x in serial] == [x.tobytes() for x in parallel]

    if any(step.name in NESTED for step in program.steps):
        inlined = compilation.compile(function, weights, allow_subgraphs=False)(*program.specs())
        assert_agree(call(inlined, program, threads=2), serial, tolerance, "inlined")
