"""Convolutions of so few filters that their taps become filters too."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.runtime.target import named_target
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_depthwise import reference, run

#: The shapes of the images and of the weight, and the options.
CASES = {
    "one filter": ((2, 16, 9, 13), (1, 16, 3, 3), {"padding": 1}),
    "last axis only": ((1, 24, 12, 40), (3, 24, 5, 7), {"padding": 3}),
    "dilated groups": ((1, 80, 15, 17), (4, 40, 2, 3), {"dilation": 2, "groups": 2}),
}


def is_spread(shape, weight_shape, **options):
    """Whether the program adds shares with AVX2, as it has nothing else to add."""
    types = TensorType("float32", shape), TensorType("float32", weight_shape)
    staged = compilation.stage(lambda x, weight: F.conv2d(x, weight, **options))(*types)
    return "stage.add" in driver.lower_to(staged._program, "decompose", named_target("x86-64-v3"))


@pytest.mark.parametrize("name", CASES)
def test_shares_add_up_to_the_convolution(name):
    shape, weight_shape, options = CASES[name]
    assert is_spread(shape, weight_shape, **options)
    x, weight = normal(*shape), normal(*weight_shape)
    x[0, 3, 4, 5] = np.inf
    result, _ = run(lambda x: F.conv2d(x, F.asarray(weight), **options), x, dynamic=len(x) > 1)
    assert_close(result, reference(x, weight, **options))


def test_shares_of_16_bit_floats_are_not_rounded():
    x, weight = (normal(*shape, dtype=np.float16) for shape in CASES["one filter"][:2])
    compiled = Compiled(lambda x: F.conv2d(x, F.asarray(weight)), TensorType(x.dtype, x.shape))
    np.testing.assert_allclose(compiled(x)[0], reference(x, weight), rtol=2**-11, atol=1e-5)


def test_other_convolutions_stay_whole():
    assert not is_spread((1, 64, 32, 32), (16, 64, 3, 3))
    assert not is_spread((1, 64, 32, 32), (1, 64, 3, 3), stride=2)
    assert not is_spread((1, 64, 2, 2), (3, 64, 3, 3), padding=12, dilation=12)
