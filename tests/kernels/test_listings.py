"""The CPU's kernels that list the positions of a mask, and the runs of a repeat."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops

LENGTHS = 0, 1, 31, 33, 64, 4095, 4097, 100_003


def test_masks_and_repeats_of_any_length_and_density():
    def fn(counts):
        return *F.nonzero(counts), F.repeat(F.arange(counts.size), counts)

    run, rng = compilation.compile(fn)(TensorType("uint8", ["n"])), np.random.default_rng(0)
    for length in LENGTHS:
        for share in (0, 0.001, 0.5, 1):
            counts = (rng.integers(1, 11, length) * (rng.random(length) < share)).astype(np.uint8)
            positions, runs = run(counts)
            np.testing.assert_array_equal(positions, np.flatnonzero(counts))
            np.testing.assert_array_equal(runs, np.repeat(np.arange(length), counts))


@pytest.mark.sweep
def test_a_count_that_does_not_suit_the_mask_is_cut_or_filled():
    def fn(mask):
        return [emit(ops.TruePositions(count), mask) for count in (1, 4)]

    results = compilation.compile(fn)(TensorType("bool", [6]))(np.isin(range(6), [1, 3]))
    assert [x.tolist() for x in results] == [[1], [1, 3, 5, 5]]
