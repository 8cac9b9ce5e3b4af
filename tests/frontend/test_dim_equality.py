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


def test_conditions_combine_and_sizes_have_a_magnitude():
    def answers(x):
        n = x.shape[0]
        assert (n > 0) | (n > 9)
        within, other = (n > 1) & (n < 5), n != 3
        conditions = [within, ~(n > 1), ~other, within | other, within ^ other, True & within]
        conditions += [(n / 2 > 1) & within, within | ~(n / 2 > 1), within & (x[0] > 0)]
        return F.asarray(conditions), F.ones(abs(n - 4))

    run = compilation.compile(answers)(SPEC)
    for n in range(1, 7):
        within, other = 1 < n < 5, n != 3
        expected = [within, n <= 1, not other, within | other, within ^ other, within]
        expected += [n > 2 and within, within or n <= 2, within]
        conditions, ones = run(np.ones(n, np.float32))
        assert (conditions.tolist(), ones.shape) == (expected, (abs(n - 4),))
