"""Sorts of every dtype and of many kinds of row, with the vectors of each kind of CPU."""

import numpy as np
import pytest

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.ir.dtypes import DType
from stagec.runtime.target import VECTOR_LEVELS, named_target
from tests.kernels.assembly import inner_loops
from tests.kernels.harness import Compiled
from tests.kernels.test_sorting import check_every_length, check_orders, orders_of


@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_dtype_at_every_level(dtype, level):
    check_every_length(dtype.dtype, descending=level in ("neon", "avx2"), level=level)


def test_rows_of_sorted_stretches_with_many_ties(share_of):
    run = Compiled(orders_of(False, few=300), TensorType("int32", (Dim("m"), Dim("n"))))
    for seed in range(share_of(300)):
        random = np.random.default_rng(seed)
        length, distinct, stretches = (int(2 ** random.uniform(0, top)) for top in (19, 20, 8))
        row = random.integers(0, distinct, length, np.int32)
        for stretch in np.split(row, np.sort(random.integers(0, length, stretches))):
            stretch[:] = np.sort(stretch)[:: random.choice([-1, 1])]
        check_orders(run, row[None], False, few=300)


@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("function", [F.sort, F.argsort])
def test_the_networks_stay_in_registers(function, level):
    staged = compilation.stage(function)(TensorType("float32", (64, 1000)))
    assembly = driver.lower_to(staged._program, "assembly", named_target(level))
    networks = ("sort_", "merge_rising_", "merge_falling_")
    loops = [loop for loop in inner_loops(assembly) if loop.function.startswith(networks)]
    assert len(loops) >= len(networks)
    assert [line for loop in loops for line in loop.stack_accesses] == []
