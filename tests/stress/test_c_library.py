"""500 random programs as C libraries, which must give the bits that Python gets."""

from functools import partial
from random import Random

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from tests.c_library.harness import Library, assert_same_bits
from tests.kernels.harness import guarded
from tests.random_programs.drawing import random_program
from tests.random_programs.layers import weights_of

PROGRAMS = 500


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_a_random_program(number, share_of, tmp_path):
    if number >= share_of(PROGRAMS):
        pytest.skip("it is beyond the share")
    program = random_program(Random(f"C {number}"), number % 20 == 19, 6)
    staged = compilation.stage(partial(program.run, F))(*program.specs())
    run, ours, theirs = staged.compile(weights_of(staged)), program.arguments(), program.arguments()
    ours = [guarded(np.array(array, order="C")) for array in ours]
    with Library(run, tmp_path).open() as session:
        assert_same_bits([*session(*ours), ours[-1]], [*run(*theirs), theirs[-1]])
