"""A program's arguments, specs and results for a batch of examples."""

import numpy as np

from tests.batching.helpers import example_of
from tests.helpers import widened
from tests.random_programs.program import run_steps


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
