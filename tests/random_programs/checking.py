"""Runs a program, and compares what two paths have made of it."""

import numpy as np

import stagec
from tests.helpers import widened
from tests.kernels.harness import guarded
from tests.random_programs.program import run_steps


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
