"""Numbers keep their digits through branches and shared bodies, for a float64 tensor."""

import math

import numpy as np
import pytest

from stagec import Tensor, compilation, jit, vmap
from stagec import functional as F

X = np.ones(1)


def chosen(x):
    number = F.cond(x[0] > 0, lambda: 0.1, lambda: 2)
    assert number.dtype is F.float32
    return x * number


@compilation.as_subgraph
def scaled(x, factor):
    assert factor.dtype is F.float32
    return x * factor, factor


@pytest.mark.parametrize("way", [lambda fn: fn, jit, lambda fn: lambda x: vmap(fn)(x[None])])
def test_a_choice_between_python_floats(way):
    assert way(chosen)(Tensor(X)).item() == 0.1


def test_a_computed_number_as_the_argument_of_a_body():
    def fn(x, dt):
        return scaled(x, F.sqrt(dt)), scaled(x, F.sqrt(dt).astype("float16").astype("float32"))

    (exact, factor), (coarse, _) = jit(fn)(X, 0.1)
    assert exact.item() == math.sqrt(0.1) and factor.dtype is F.float32
    assert coarse.item() == float(np.float16(math.sqrt(0.1)))
