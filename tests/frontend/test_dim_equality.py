"""`==` between a dim and a number is never taken for False while the call could make it True."""

import numpy as np
import pytest

import stagec
from stagec import Dim, TensorType, compilation
from stagec import functional as F

SPEC = TensorType("float32", [Dim("n", min=1)])


@pytest.mark.parametrize("test", [lambda s: s[0] == 1, lambda s: s[0] != 2.0, lambda s: s == (3,)])
def test_an_open_equality_is_no_bool(test):
    with pytest.raises(stagec.CaptureError, match="known only at the call"):
        compilation.stage(lambda x: x if test(x.shape) else -x)(SPEC)


def test_an_open_equality_is_a_scalar():
    def scaled(x):
        assert x.shape[0] != 0
        assert x.shape == ("n",)
        return x * (x.shape[0] == 3), F.where(x.shape[0] != 3, x, 7.0)

    run = compilation.compile(scaled)(SPEC)
    assert [y.tolist() for y in run(np.ones(3, np.float32))] == [[1, 1, 1], [7, 7, 7]]
    assert [y.tolist() for y in run(np.ones(2, np.float32))] == [[0, 0], [1, 1]]
