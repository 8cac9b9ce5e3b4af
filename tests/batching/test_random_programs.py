"""Random programs under `vmap`, against NumPy on each example.

`STAGEC_RANDOM_PROGRAMS=1000` runs that many programs, and new ones each time.
"""

from functools import partial

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from stagec import Dim, compilation, vmap
from stagec import functional as F
from tests.batching.helpers import example_of
from tests.helpers import widened
from tests.kernels.harness import guarded
from tests.random_layers import weight_values
from tests.random_programs import LARGEST_FLOAT, programs, run_steps
from tests.reference import interpret
from tests.test_random_programs import REQUESTED, assert_agree

AXES = st.sampled_from([0, 0, 1, -1])


def batch_of(program, axes, size):
    """Each example has the program's own arguments, rolled by its number."""
    return [
        x if axis is None else np.stack([np.roll(x, i) for i in range(size)], axis)
        for x, axis in zip(program.arguments(), axes, strict=True)
    ]


def specs_of(program, axes, size):
    specs = []
    for spec, axis in zip(program.specs(), axes, strict=True):
        shape = list(spec.shape)
        if axis is not None:
            shape.insert(axis % (spec.rank + 1), size)
        specs.append(type(spec)(spec.dtype, shape))
    return specs


def looped(program, arrays, axes, size):
    """The stacked outputs and then the buffer, and the largest float on the way."""
    outputs, largest = [], 1
    for number in range(size):
        x, y, buffer = example_of(arrays, axes, number)
        values = run_steps(np, program.steps, [x, y], buffer)
        outputs.append([values[position] for position in program.outputs])
        floats = [wide for wide in map(widened, values) if wide.dtype.kind == "f"]
        largest = max([largest, *(abs(wide).max(initial=0) for wide in floats)])
    return [*map(np.stack, zip(*outputs, strict=True)), arrays[-1]], largest


@settings(
    max_examples=REQUESTED or 40,
    derandomize=not REQUESTED,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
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
    weights = {name: weight_values(w.dtype.dtype, w.shape) for name, w in staged.weights.items()}
    runs = {
        "interpreted": lambda *arrays: interpret(staged._program, arrays, weights),
        "compiled": staged.compile(weights),
    }
    for label, run in runs.items():
        arrays = list(map(guarded, batch_of(program, axes, size)))
        results = [*map(np.asarray, run(*arrays)), arrays[-1]]
        assert_agree(results, expected, 2e-5 * largest, label)
