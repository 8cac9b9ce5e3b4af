"""The distributions of seeded draws. Each bound is one that chance passes 999 times in 1,000."""

import math
from statistics import NormalDist

import numpy as np
import pytest

from stagec import compilation, random, vmap
from stagec import functional as F
from stagec.frontend.tracing.emit import emit
from stagec.ir.ops import ToNormal

COUNT = 200_000
KEY = random.key(2024)
#: The bound on a normal score.
SCORE = 3.3


def assert_frequencies(positions, probabilities):
    """Pearson's test, with the statistic turned into a normal score by its cube root."""
    counts = np.bincount(np.asarray(positions, np.int64).ravel(), minlength=len(probabilities))
    expected = counts.sum() * np.asarray(probabilities, np.float64)
    assert not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    ratio, variance = np.sum((counts - expected) ** 2 / expected) / freedom, 2 / (9 * freedom)
    assert (ratio ** (1 / 3) - 1 + variance) / math.sqrt(variance) < SCORE


def assert_even(positions, count):
    assert_frequencies(positions, np.full(count, 1 / count))


def test_uniform_numbers_are_even_and_independent():
    first, second = (np.asarray(random.uniform(key, COUNT)) for key in random.split(KEY))
    of_next_seed = np.asarray(random.uniform(random.key(2025), COUNT))
    of_seed = np.asarray(random.uniform(KEY, COUNT))
    assert_even(first * 1024, 1024)
    for x, y in [(first[::2], first[1::2]), (first, second), (of_seed, of_next_seed)]:
        assert_even(np.floor(x * 32) * 32 + np.floor(y * 32), 1024)


def test_normal_numbers_have_the_right_tails():
    x = np.asarray(random.normal(KEY, COUNT), np.float64)
    edges = np.linspace(-3.5, 3.5, 57)
    assert_frequencies(np.digitize(x, edges), np.diff([0, *map(NormalDist().cdf, edges), 1]))
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(x**power) - mean) < SCORE * math.sqrt(variance / COUNT)


@pytest.mark.sweep
def test_bernoulli_and_categorical():
    p = np.float16([0, 1e-3, 0.3, 1])
    means = np.asarray(random.bernoulli(KEY, p, (COUNT, 4))).mean(0)
    assert np.all(abs(means - p) <= SCORE * np.sqrt(np.float64(p) * (1 - p) / COUNT))
    logits = np.float16([1, -np.inf, -6, 0, 2.5])
    weights = np.exp(np.float64(logits))
    assert_frequencies(random.categorical(KEY, logits, shape=COUNT), weights / weights.sum())


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-6), ("float64", 1e-14)])
def test_the_normal_quantile_is_accurate_out_to_the_last_number(dtype, limit):
    tails = np.geomspace(np.finfo(dtype).epsneg, 0.999, 3000)
    x = (tails - 1).astype(dtype)
    expected = [NormalDist().inv_cdf((1 + value) / 2) for value in x.tolist()]
    run = compilation.compile(lambda x: emit(ToNormal(), x))(x)
    np.testing.assert_allclose(run(x), expected, limit, 1e-15)
    np.testing.assert_array_equal(run(-x), -run(x))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F.bfloat16, F.float16, F.float32, F.float64])
def test_uniform_numbers_stay_within_their_bounds(dtype):
    largest = 2.0 ** math.floor(math.log2(F.finfo(dtype).max / 1.5))  # Twice that overflows.
    low, high = [1000, -largest, 2, 3], [1008, largest, 2, 1]
    x = np.asarray(random.uniform(KEY, (COUNT, 4), dtype, np.array(low), np.array(high)), float)
    assert np.all(x >= low) and np.all(x[:, :2] < high[:2]) and np.all(x[:, 2:] == low[2:])
    assert_even(x[:, 1] / largest * 4 + 4, 8)
    assert random.normal(KEY, 3, dtype).dtype is dtype


@pytest.mark.sweep
def test_integers():
    assert_even(random.randint(KEY, COUNT, -3, 7) + 3, 10)
    assert_even(random.randint(KEY, COUNT, 0, 256, "uint8"), 256)
    assert_even(random.randint(KEY, COUNT, 0, 1500 << 20, "int32") >> 20, 1500)
    assert_even((random.randint(KEY, COUNT, -(2**63), 2**63) >> 60) + 8, 16)
    bounded = random.randint(KEY, (COUNT, 3), [5, 5, -900], [5, 2, 900], "int8")
    assert (bounded.min(0).tolist(), bounded.max(0).tolist()) == ([5, 5, -128], [5, 5, 127])
    ones = np.unpackbits(np.asarray(random.bits(KEY, (COUNT, 1), "uint64")).view(np.uint8), 1)
    assert_even(np.nonzero(ones)[1], 64)


@pytest.mark.sweep
def test_every_permutation_is_as_likely():
    orders = np.asarray(vmap(lambda key: random.permutation(key, 4))(random.split(KEY, 24_000)))
    assert np.all(np.sort(orders) == np.arange(4))
    assert_even(np.unique(orders, axis=0, return_inverse=True)[1], 24)
    x = np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(random.permutation(KEY, x, 1), x[:, random.permutation(KEY, 4)])
