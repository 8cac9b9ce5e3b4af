"""Totals and statistics keep their digits: in narrow floats, of integers, and far from zero."""

import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stagec import TensorType, compilation, vmap
from stagec import functional as F
from stagec.ir.dtypes import as_dtype, convert
from tests.helpers import spec_of
from tests.reference import interpret


def results_of(fn, x, symbolic=False):
    """What `fn` gives when it is interpreted, and when it is compiled."""
    staged = compilation.stage(fn)(spec_of(x, symbolic))
    yield interpret(staged._program, [x])
    yield [result.to_numpy() for result in staged.compile()(x)]


def totals_of(x):
    n, places = x.shape[0], F.zeros(x.shape, F.int64)
    images = x.reshape(1, 1, 50, n // 50)
    return [
        F.scatter(F.zeros(2, x.dtype), places, x, reduce="add")[0],
        vmap(lambda row: F.scatter(row[:2] * 0, places, row, reduce="add"))(F.stack([x, x]))[1, 0],
        F.cumulative_sum(x)[-1],
        x @ (x * 0 + 1),
        F.avg_pool2d(images, (50, 100), divisor_override=1)[0, 0, 0, 0],
        F.einsum("i,j->", x * 64, F.full(1, 1 / 64, x.dtype)),
    ]


@pytest.mark.parametrize(("dtype", "term"), [("float16", 1), ("bfloat16", 1), ("float32", 0.1)])
def test_a_total_is_rounded_once(dtype, term):
    x = np.full(5000, term, as_dtype(dtype).dtype)
    expected = float(convert(np.array(5000 * float(x[0])), as_dtype(dtype)))
    for results in results_of(totals_of, x, symbolic=dtype == "float16"):
        assert all(result.dtype == x.dtype for result in results)
        assert_allclose([float(result) for result in results], expected, rtol=2e-6)


def test_a_scattered_product_does_not_overflow_on_its_way():
    def product(x):
        return [F.scatter(F.ones(1, x.dtype), [0, 0, 0], x, reduce="multiply")]

    for (result,) in results_of(product, np.float16([1024, 1024, 1 / 1024])):
        assert result == 1024


SAMPLES = {
    "milliseconds": 1_700_000_000_000 + np.arange(1000),
    "nanoseconds": 1_700_000_000_000_000_000 + np.arange(1000),
    "whole range": np.array([-(2**63), 2**63 - 1, 5]),
    "unsigned": 2**64 - 1 - np.arange(10, dtype=np.uint64),
    "int32": np.int32([2**31 - 1, 2**31 - 4]),
    "float32": np.float32(1e7 + np.arange(10)),
    "float64": 2.0**52 + np.arange(10),
    "constant": np.full(1000, 123456.7, np.float32),
}


@pytest.mark.parametrize("x", SAMPLES.values(), ids=SAMPLES)
def test_statistics_far_from_zero(x):
    numbers = x.tolist()
    expected = [statistics.pstdev(numbers), statistics.variance(numbers)]
    for results in results_of(lambda x: [F.std(x), F.var(x, correction=1)], x):
        assert_allclose(results, expected, rtol=1e-6)


def test_integers_keep_their_digits_where_they_cancel():
    def fn(x):
        return [
            F.mean(x - 2 * x[0] * (F.arange(4) % 2)),
            x - F.mean(x, keepdims=True),
            x - 1.7e12,
            F.where(x > F.mean(x), 1.0, 0.0),
            F.softmax(x),
            F.layer_norm(x, eps=0),
            F.sin(x),
        ]

    x, steps = 1_700_000_000_000 + np.arange(4), np.arange(4)
    expected = [1.5, steps - 1.5, steps, steps > 1, np.exp(steps) / np.exp(steps).sum()]
    expected += [(steps - 1.5) / steps.std(), np.sin(x)]
    for results in results_of(fn, x):
        for result, value in zip(results, expected, strict=True):
            assert result.dtype == np.float32
            assert_allclose(result, value, rtol=1e-6)


def test_a_norm_that_is_written_with_var_is_one_kernel():
    def norm(x):
        centered = x - F.mean(x, -1, keepdims=True)
        return centered / F.sqrt(F.var(x, -1, keepdims=True) + 1e-5)

    assert compilation.compile(norm)(TensorType("float32", [8, 64])).stats.kernels == 1
