"""A size that leaves int64 gives what a fixed one does."""

import numpy as np
import pytest

from stagec import StagecError, TensorType, compilation
from stagec import functional as F

SPEC = TensorType("float64", ["n"])


def test_a_power_of_a_dim_meets_floats_with_its_true_value():
    def fn(x):
        n = x.shape[0]
        return F.stack([x[0] * n**7, x[0] / (n * (n**6 - 1)), x[0] * (5 - n * 10**17)])

    run = compilation.compile(fn)(SPEC)
    for n in (3, 1000):
        x = np.ones(n)
        np.testing.assert_allclose(run(x).to_numpy(), fn(x).to_numpy(), rtol=1e-15)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.astype("int64") + x.shape[0] ** 7,
        lambda x: x * (x.shape[0] ** 7 // 11),
        lambda x: F.where(x.shape[0] ** 7 > 5, x, 0),
    ],
)
def test_an_integer_that_would_wrap_around_raises(fn):
    run = compilation.compile(fn)(SPEC)
    assert run(np.ones(3)).tolist() == fn(F.ones(3, "float64")).tolist()
    with pytest.raises(StagecError, match="does not fit in int64"):
        run(np.ones(1000))
