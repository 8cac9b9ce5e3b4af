"""What `realize` takes, and how many programs a long loop of small ops needs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stagec
from stagec import Tensor
from stagec import functional as F


@pytest.mark.parametrize("given", [[1, "a"], 1, "a", [1.5], object(), [Tensor(1), object()]])
def test_what_is_no_tensor_is_refused(given):
    with pytest.raises(TypeError, match="realize takes tensors"):
        stagec.realize(given)


def test_results_may_hold_none_numbers_and_arrays():
    logits = Tensor([1.0]) * 2
    stagec.realize({"logits": logits, "loss": None, "count": 3, "mask": np.ones(2)}, [])
    assert not logits.is_pending


SLOPES = {
    "lorenz": lambda xp, s: xp.stack(
        [10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]]
    ),
    "damped": lambda xp, y: -y * 0.5 + xp.sin(y),
    "pendulum": lambda xp, y: xp.stack([y[1], -xp.sin(y[0]), y[2]]),
}


@pytest.mark.parametrize("slope", SLOPES.values(), ids=SLOPES)
def test_runge_kutta_steps_share_a_few_short_programs(slope, programs):
    def solve(xp, y, h=0.001):
        for _ in range(100):
            k1 = slope(xp, y)
            k2 = slope(xp, y + h / 2 * k1)
            k3 = slope(xp, y + h / 2 * k2)
            k4 = slope(xp, y + h * k3)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y

    assert_allclose(solve(F, Tensor(np.ones(3))), solve(np, np.ones(3)), rtol=1e-12)
    assert len(programs) <= 3 and sum(len(graph.nodes) for graph in programs[1:]) < 600
