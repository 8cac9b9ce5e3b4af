"""Inputs on which tensor compilers have gone wrong."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from tests.helpers import assert_close, case, check_all, sample

NAN = np.nan


def gives(expected, function, *inputs, dtype="float32"):
    arrays = [np.asarray(values, dtype) for values in inputs]
    return case(lambda xp, *xs: function(*xs), *arrays, oracle=lambda *_: expected)


def test_known_values():
    division = [-(2**31), 7, -7], [-1, 0, 3]
    large, normalized = [40000, 40001, 40002, 40003], np.array([-3, -1, 1, 3]) / 5**0.5
    check_all(
        [
            gives([NAN, NAN], F.maximum, [NAN, 1], [1, NAN]),
            gives([NAN, 0], F.relu, [NAN, -2]),
            gives(NAN, F.max, [2, NAN]),
            gives(2, F.argmax, [4, 5.5, NAN]),
            gives(1, F.argmax, [1, 3, 3]),
            gives([10.5, 15.5, 0], lambda x: F.gelu(x, "tanh"), [10.5, 15.5, -13.25]),
            gives([True], lambda x: F.signbit(F.gelu(x, "tanh")), [-13.25]),
            gives([1.0, -1.0], F.tanh, [100, -100]),
            gives(normalized, F.layer_norm, large),
            gives(1.25, F.var, large),
            gives(np.int32([-(2**31), 0, -3]), F.floor_divide, *division, dtype="int32"),
            gives(np.int32([0, 0, 2]), F.remainder, *division, dtype="int32"),
        ]
    )


def test_long_sums():
    tenths = np.full((10**6, 2), 0.1, np.float32)
    check_all(
        [
            case(lambda xp, x: xp.sum(x, axis=0), tenths),
            case(lambda xp, x: xp.sum(x, axis=1), tenths.T),
            case(lambda xp, x: xp.mean(x), tenths),
            case(lambda xp, x: xp.cumulative_sum(x)[-1], tenths[:, 0]),
            case(lambda xp, x: xp.sum(x), np.ones(5000, np.float16)),
        ]
    )


def test_indices():
    x = np.float32([1, 2, 3, 4, 5])
    run = compilation.compile(lambda x, i: x[i])(x, TensorType("int64", ["n"]))
    with pytest.raises(IndexError):
        run(x, np.array([5]))
    assert_close(run(x, np.array([-1, -3, 0])), np.float32([5, 3, 1]))


def test_one_program_serves_sizes_0_and_1():
    def program(xp, x):
        totals = xp.sum(x, axis=0), xp.prod(x, axis=0), xp.all(x, axis=0), x.T @ x
        return *totals, x[-1:], xp.sort(x, axis=0), xp.cumulative_sum(x, axis=0)

    run = compilation.compile(lambda x: program(F, x))(TensorType("float32", ["n", 3]))
    for rows in (0, 1, 2):
        x = sample(rows, 3)
        for actual, expected in zip(run(x), program(np, x), strict=True):
            assert_close(actual, expected)
