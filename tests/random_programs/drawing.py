"""Draws random programs. A change to the order of the draws changes every numbered program."""

import os
from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from stagec import DType
from stagec.ir.dtypes import as_dtype
from tests.helpers import spec_of, widened
from tests.random_programs import late_sizes
from tests.random_programs.operations import (
    DISCONTINUOUS,
    LARGE_SIZES,
    OPERATIONS,
    ROUNDING,
    SMALL_SIZES,
)
from tests.random_programs.program import AXIS_KINDS, NESTED, Program, Step

#: How many programs a test is to run, or 0 for its own few.
REQUESTED = int(os.environ.get("STAGEC_RANDOM_PROGRAMS", 0))
#: Large programs reach the kernels' blocks, tiles, bands and split reductions.
IS_LARGE = bool(os.environ.get("STAGEC_RANDOM_LARGE"))
#: The fewest elements of an input, and the most of any value.
SMALL_COUNTS, LARGE_COUNTS = (0, 150_000), (2000, 600_000)
DTYPES = [DType.float32] * 5 + list(DType)
LARGEST_FLOAT = 1000
FOR_NUMBERS = {"scale", "relu", "center", "remainder", "linear", "diff", "abs", "clip", "quotient"}
FOR_FLOAT_MATRICES = {"convolve", "max_pool", "average_pool", "attention", "composed_attention"}
QUADRATIC = {"outer", "matmul", "attention", "composed_attention"}
#: The steps to draw from. Those with kernels or control flow of their own come up more often.
STEP_NAMES = ["linear", *OPERATIONS, *NESTED, "cast", "body", *sorted(FOR_FLOAT_MATRICES)]
STEP_NAMES += ["load", "store", "weight", "matmul", "softmax"] * 2
#: Those of a program with sizes from data, which `vmap` cannot batch.
LATE_STEP_NAMES = [*STEP_NAMES, *NESTED * 3, *[*late_sizes.OPERATIONS] * 4]
#: A scan cannot stack a size that is made in its step, as it is where two dims meet in a branch.
SCANNED_NAMES = [name for name in STEP_NAMES if name not in ("cond", "while")]


def example_count(usual):
    """Settings for a test that runs `usual` programs, the same each time, unless more are asked."""
    return settings(
        max_examples=REQUESTED or usual,
        derandomize=not REQUESTED,
        suppress_health_check=list(HealthCheck),
    )


def programs():
    return st.randoms(use_true_random=False).map(random_program)


def random_program(random, large=IS_LARGE, most_steps=10, has_late_sizes=False):
    sizes, (fewest, most) = (LARGE_SIZES, LARGE_COUNTS) if large else (SMALL_SIZES, SMALL_COUNTS)
    shape = ()
    while not shape or not fewest <= np.prod(shape) <= most:
        shape = tuple(random.choice(sizes) for _ in range(random.randint(1, 4)))
    kinds = tuple(random.choice(["static", "static", *AXIS_KINDS]) for _ in shape)
    program = Program(shape, random.choice(DTYPES), kinds)
    x, y, buffer = program.arguments()
    names = LATE_STEP_NAMES if has_late_sizes else STEP_NAMES
    steps, _ = _random_steps(random, names, [x, y], [True, True], buffer, most_steps, most, depth=2)
    last = len(steps) + 1
    outputs = (last, *(random.randint(0, last) for _ in range(random.randint(0, 3))))
    return replace(program, steps=steps, outputs=outputs)


def _random_steps(random, names, values, exact, buffer, most_steps, most_elements, depth):
    """Steps that NumPy can run on `values`, and whether the last value is exact."""
    steps = []
    for _ in range(random.randint(most_steps // 2, most_steps)):
        name = random.choice(names)
        x = max(len(values) - 1 - random.choice([0, 0, 0, 1, 2, 4]), 0)
        alike = [i for i, value in enumerate(values) if spec_of(value) == spec_of(values[x])]
        y = random.choice(alike)
        axis = random.randint(0, max(values[x].ndim - 1, 0))
        kind = late_sizes.LateStep if name in late_sizes.OPERATIONS else Step
        step = kind(name, x, y, axis, random.randint(0, 3))
        is_exact = exact[x] and exact[y]
        if not _applies(name, values[x], is_exact, buffer, most_elements, depth):
            continue
        if name == "cast":
            step = replace(step, dtype=random.choice(DTYPES))
        if name == "weight":
            step = replace(step, shape=values[x].shape)
        if name in NESTED:
            operands = [values[x], values[y]]
            inner_names = SCANNED_NAMES if name == "scan_body" else names
            body, is_exact = _random_steps(
                random,
                inner_names,
                operands,
                [is_exact] * 2,
                buffer.copy(),
                4,
                most_elements,
                depth - 1,
            )
            step = replace(step, body=body)
        written = buffer.copy()
        try:
            with np.errstate(all="raise", under="ignore"):
                result = step.run(np, values, written)
        except (ValueError, IndexError, ZeroDivisionError, FloatingPointError):
            continue
        if _is_modest(result, most_elements):
            buffer[...] = written
            steps.append(step)
            values.append(result)
            exact.append(is_exact and name not in ROUNDING)
    return tuple(steps), exact[-1]


def _applies(name, x, is_exact, buffer, most_elements, depth):
    dtype = as_dtype(x.dtype)
    if name in NESTED:
        return depth > 0 and (is_exact or name != "cond")
    if name in FOR_FLOAT_MATRICES and not (dtype.is_float and x.ndim > 1 and x.size > 0):
        return False
    if name == "store":
        return is_exact and spec_of(x) == spec_of(buffer)
    if name in ROUNDING:
        return dtype in (DType.float32, DType.float64) and x.size > 0 and x.ndim > 0
    if (name in DISCONTINUOUS or name in late_sizes.OPERATIONS or name == "cast") and not is_exact:
        return False
    if name in QUADRATIC and x.size * max(x.shape, default=0) > 10 * most_elements:
        return False
    # NumPy checks no index when the result is empty.
    if name in ("gather", "along") and x.size == 0:
        return False
    if name == "linear" and dtype is DType.uint64:
        return False
    return x.ndim > 0 and not (dtype.is_bool and name in FOR_NUMBERS)


def _is_modest(value, most_elements):
    if value.size > most_elements or value.ndim > 5:
        return False
    return not as_dtype(value.dtype).is_float or bool(np.all(abs(widened(value)) <= LARGEST_FLOAT))
