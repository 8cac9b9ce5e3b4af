"""2,000 random programs of scalars beside tensors, on every path and on a simulated GPU."""

from functools import partial
from random import Random

import pytest

from tests.gpu.harness import GPU, simulated_gpus
from tests.random_programs.scalars import PATHS, check, compiled, random_program

PROGRAMS, BATCH = 2000, 20
ON_GPU = {
    "fixed on a GPU": partial(compiled, is_symbolic=False, device=GPU),
    "symbolic on a GPU": partial(compiled, is_symbolic=True, device=GPU),
}


@pytest.mark.parametrize("first", range(0, PROGRAMS, BATCH))
def test_a_batch(first, share_of):
    if first >= share_of(PROGRAMS):
        pytest.skip("it is beyond the share")
    with simulated_gpus(assemble=False):
        for number in range(first, first + BATCH):
            print("program", number)
            check(*random_program(Random(number)), PATHS | ON_GPU)
