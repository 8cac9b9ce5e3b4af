"""Random programs that write through views, in each way that `tests/views/programs.py` has."""

import pytest

from stagec import Accelerator
from tests.gpu.harness import gpus_under_test
from tests.views.programs import WAYS, check

PROGRAMS, ON_A_GPU = 1000, 100


@pytest.mark.parametrize("way", WAYS)
def test_on_the_cpu(way, share_of):
    for seed in range(share_of(PROGRAMS)):
        check(way, seed)


@pytest.mark.parametrize("way", ["eagerly", "in_buffers"])
def test_on_a_gpu(way, share_of):
    with gpus_under_test():
        for seed in range(share_of(ON_A_GPU)):
            check(way, seed, device=Accelerator())
