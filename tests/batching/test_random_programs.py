"""Random programs under `vmap`, against NumPy on each example."""

from functools import partial

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from stagec import Dim, compilation, vmap
from stagec import functional as F
from tests.kernels.harness import guarded
from tests.random_programs.batches import batch_of, looped, specs_of
from tests.random_programs.checking import assert_agree
from tests.random_programs.drawing import LARGEST_FLOAT, example_count, programs
from tests.random_programs.layers import weights_of
from tests.reference import interpret

AXES = st.sampled_from([0, 0, 1, -1])


@example_count(20)
@given(
    programs(),
    st.tuples(AXES | st.none(), AXES | st.none(), AXES),
    st.sampled_from([3, 2, 1]),
    st.booleans(),
)
def test_random_programs(program, axes, size, symbolic):
    expected, largest = looped(program, batch_of(program, axes, size), axes, size)
    assume(largest <= LARGEST_FLOAT)
    specs = specs_of(program, axes, Dim("batch") if symbolic else size)
    staged = compilation.stage(vmap(partial(program.run, F), axes))(*specs)
    weights = weights_of(staged)
    runs = {
        "interpreted": lambda *arrays: interpret(staged._program, arrays, weights),
        "compiled": staged.compile(weights),
    }
    for label, run in runs.items():
        arrays = list(map(guarded, batch_of(program, axes, size)))
        results = [*map(np.asarray, run(*arrays)), arrays[-1]]
        assert_agree(results, expected, 2e-5 * largest, label)
