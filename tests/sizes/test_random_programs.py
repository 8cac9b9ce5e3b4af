"""Random programs with sizes from data, against NumPy. `tests/stress/paths.py` runs many more."""

from functools import partial
from random import Random

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from tests.random_programs.checking import assert_agree, call, tolerance_of
from tests.random_programs.drawing import REQUESTED, random_program
from tests.random_programs.layers import weights_of
from tests.reference import interpret
from tests.stress import paths


def late_program(number):
    return random_program(Random(number), most_steps=6, has_late_sizes=True)


@pytest.mark.parametrize("number", range(REQUESTED or 12))
def test_the_graph_means_what_numpy_does(number):
    program = late_program(number)
    staged = compilation.stage(partial(program.run, F))(*program.specs())
    results = call(lambda *xs: interpret(staged._program, xs, weights_of(staged)), program, 1)
    expected = call(partial(program.run, np), program, 1)
    assert_agree(results, expected, tolerance_of(program), "interpreted")


@pytest.mark.sweep
@pytest.mark.cpu_only
@pytest.mark.parametrize("path", paths.LATE_PATHS)
@pytest.mark.parametrize("number", range(2))
def test_each_path(number, path):
    path(late_program(number), Random(number))
