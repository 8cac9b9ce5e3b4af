"""Random programs on simulated GPUs, against NumPy and the CPU.

The settings are those of `tests/test_random_programs.py`.
"""

from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings

from stagec import CPU, compilation
from stagec import functional as F
from tests.gpu.harness import GPU, run_on, simulated_gpus
from tests.random_layers import weight_values
from tests.random_programs import programs
from tests.test_random_programs import REQUESTED, assert_agree, call, tolerance_of


@pytest.mark.parametrize(
    ("arch", "count"),
    [pytest.param("sm_90", 8, marks=pytest.mark.quick), ("sm_80", 40), ("sm_89", 20)],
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
        declared = compilation.stage(function)(*specs).weights
        weights = {name: weight_values(w.dtype.dtype, w.shape) for name, w in declared.items()}
        with simulated_gpus(arch=arch):
            on_gpu, on_cpu = (
                run_on(device, function, *program.arguments(), specs=specs, weights=weights)
                for device in (GPU, CPU())
            )
        expected = call(partial(program.run, np), program, threads=1)
        assert_agree(on_gpu, expected, tolerance_of(program), "against NumPy")
        assert_agree(on_gpu, on_cpu, tolerance_of(program), "against the CPU")

    (agree if REQUESTED else seed(arch)(agree))()
