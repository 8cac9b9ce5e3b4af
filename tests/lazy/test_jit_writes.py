"""A jitted function writes its arguments as the plain function does."""

import jax.numpy as jnp
import numpy as np
import pytest

from stagec import StagecError, Tensor, TensorType, jit, vmap
from stagec import functional as F


def bump(b):
    b += 1


def bump_row(b):
    row = b[0]
    row += 1


def bump_each(b):
    for row in b:
        row -= 1


def set_column(b):
    b.T[1] = 7


@pytest.mark.parametrize("write", [bump, bump_row, bump_each, set_column, vmap(bump)])
@pytest.mark.parametrize("make", [np.array, Tensor, lambda a: Tensor(np.stack([a, a]))[1]])
def test_a_write_to_an_argument_lands(write, make, programs):
    start = np.float32([[1, 2], [3, 4]])
    plain, given, fast = Tensor(start), make(start), jit(write)
    for _ in range(3):
        write(plain), fast(given)
    assert given.tolist() == plain.tolist() != start.tolist()
    assert fast.why_recompiled() == "it is the first call"


def test_a_list_of_parameters_is_updated():
    @jit
    def step(params, rate):
        for p in params:
            p -= rate

    params = [Tensor.ones([2]), np.ones(1, np.float32)]
    step(params, 0.25), step(params, 0.5)
    assert [p.tolist() for p in params] == [[0.25, 0.25], [0.25]]


def test_what_python_would_rebind_is_not_written():
    @jit
    def bumped(x):
        x += 1
        return x

    for x in (jnp.zeros(()), Tensor.zeros([2]).sum(), np.float32(0)):
        assert [float(bumped(x)), float(bumped(x)), float(x)] == [1, 1, 0]
    x = Tensor.zeros([1]).reshape(())
    assert [float(bumped(x)), float(bumped(x)), float(x)] == [1, 2, 2]


@pytest.mark.parametrize("make", [np.array, Tensor])
def test_a_written_argument_that_is_also_captured_is_refused(make):
    captured = make([1.0, 2.0])

    @jit
    def f(b):
        b += 1
        return b * captured

    assert f(make([1.0, 1.0])).tolist() == [2, 4]
    with pytest.raises(StagecError, match="also reaches it as captured"):
        f(captured[:])
    assert captured.tolist() == [1, 2]


def test_a_read_only_array_is_refused():
    with pytest.raises(StagecError, match="read-only"):
        jit(bump)(np.broadcast_to(np.float32(1), [2]))


def test_a_function_that_counts_its_calls_runs_once_for_each():
    calls = [0]

    @jit
    def add_count(b):
        calls[0] += 1
        b += calls[0]

    b = np.zeros(2, np.float32)
    add_count(b), add_count(b)
    assert (b.tolist(), calls) == ([3, 3], [2])


def test_a_function_with_its_own_weights_writes_in_a_capture():
    @jit(weights={"w": np.float32([5])})
    def add_weight(b):
        b += F.constant_external("w", TensorType("float32", [1]))

    @jit
    def outer(x):
        y = x * 2
        add_weight(y), add_weight(x)
        return y

    x = np.float32([1, 2])
    assert (outer(x).tolist(), x.tolist()) == ([7, 9], [6, 7])
