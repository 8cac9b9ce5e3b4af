"""Random programs on simulated GPUs, against NumPy and the CPU."""

from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings

from stagec import CPU, compilation
from stagec import functional as F
from tests.gpu.harness import GPU, gpus_under_test, run_on
from tests.random_programs.checking import assert_agree, call, tolerance_of
from tests.random_programs.drawing import REQUESTED, programs
from tests.random_programs.layers import weights_of


@pytest.mark.parametrize(
    ("arch", "count"),
    [("sm_90", 8), ("sm_80", 40), ("sm_89", 20)],
)
def test_random_programs(arch, count):
    @settings(
        max_examples=REQUESTED or count,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def agree(program):
        function, specs = partial(program.run, F), program.specs()
        weights = weights_of(compilation.stage(function)(*specs))
        with gpus_under_test(arch=arch):
            on_gpu, on_cpu = (
                run_on(device, function, *program.arguments(), specs=specs, weights=weights)
                for device in (GPU, CPU())
            )
        expected = call(partial(program.run, np), program, threads=1)
        assert_agree(on_gpu, expected, tolerance_of(program), "against NumPy")
        assert_agree(on_gpu, on_cpu, tolerance_of(program), "against the CPU")

    (agree if REQUESTED else seed(arch)(agree))()
