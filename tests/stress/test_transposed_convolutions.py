"""Random transposed convolutions of small whole numbers, whose sums are exact."""

import random

import ml_dtypes
import numpy as np

from stagec import TensorType
from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from tests.functional.convolutions import transposed
from tests.kernels.harness import Compiled
from tests.kernels.test_contractions import weight

DTYPES = [np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def check(seed):
    choose, numbers = random.Random(seed).choice, np.random.default_rng(seed)
    axes, dtype, groups = choose([1, 2, 3]), choose(DTYPES), choose([1, 1, 1, 2, 9, 70])
    depth, filters = (1, 1) if groups > 2 else (choose([1, 3, 16]), choose([1, 3, 8, 20, 70, 150]))
    window, stride = numbers.integers(1, 1 + 12 // axes, (2, axes))
    dilation = numbers.integers(1, choose([2, 2, 2, 4]), axes)
    extents = [*numbers.integers(1, 5, axes - 1), choose([1, 3, 8, 33, 330 // axes**2])]
    whole = (np.array(extents) - 1) * stride + (window - 1) * dilation + 1
    padding = numbers.integers(0, np.minimum((whole + 1) // 2, 8))
    settings = stride, padding, numbers.integers(0, np.maximum(stride, dilation)), groups, dilation

    def with_an_infinity(*shape):
        array = numbers.integers(-2, 3, shape).astype(dtype)
        array.flat[numbers.integers(array.size)] = choose([1, 1, np.inf])
        return array

    x = with_an_infinity(2, groups * depth, *extents)
    w = with_an_infinity(groups * depth, filters, *window)
    function = getattr(F, f"conv_transpose{axes}d")
    shape = choose([x.shape, ("n", len(w), *"abc"[:axes])])
    run = Compiled(
        lambda x: function(x, weight("w", w), None, *settings),
        TensorType(x.dtype, shape), level=choose(list(VECTOR_LEVELS)), weights={"w": w},
    )  # fmt: skip
    expected = transposed(x, w, None, *settings).astype(dtype)
    np.testing.assert_array_equal(run(x)[0].astype(float), expected.astype(float), f"seed {seed}")


def test_random_layers(share_of):
    for seed in range(share_of(200)):
        check(seed)
