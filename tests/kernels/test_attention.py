"""The keys that attention leaves out, and the layouts that it reads."""

import numpy as np
import pytest

from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, is_the_same_with_any_threads, normal

LOWEST = np.finfo(np.float32).min


def by_hand(q, k, v, added):
    with np.errstate(invalid="ignore"):
        scores = (q.astype(float) @ k.mT * 0.25 + added).astype(np.float32).astype(float)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v


@pytest.fixture(scope="module")
def masked():
    def attend(q, k, v, added):
        return F.softmax(q @ k.mT * 0.25 + added) @ v

    return Compiled(attend, ["n", 12], ["m", 12], ["m", 20], ["n", "m"])


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9])
@pytest.mark.parametrize(("n", "m"), [(2, 300), (61, 70), (290, 290)])
def test_an_added_mask_counts_as_it_would_by_hand(masked, n, m, fill):
    q, k, v = normal(n, 12), normal(m, 12), normal(m, 20)
    causal, keys = np.tri(n, m, dtype=bool), np.arange(m)
    window = causal & ~np.tri(n, m, -9, dtype=bool)
    # Left padding hides every key from the first queries. In the last, an early query sees most.
    for keep in (causal, window, causal & (keys >= 30), keys < 17, causal[::-1]):
        added = np.where(np.broadcast_to(keep, (n, m)), 0, fill).astype(np.float32)
        assert_close(masked(q, k, v, added)[0], by_hand(q, k, v, added))


@pytest.mark.parametrize(("operand", "number"), [(1, np.nan), (1, 1e12), (2, np.inf), (3, np.nan)])
def test_a_hidden_key_still_counts_if_it_is_extreme(masked, operand, number):
    added = np.where(np.tri(50, 280), 0, -1e9).astype(np.float32)
    arrays = normal(50, 12), normal(280, 12), normal(280, 20), added
    arrays[operand][(7, 200) if operand == 3 else (200, 7)] = number
    assert_close(masked(*arrays)[0], by_hand(*arrays))


@pytest.mark.parametrize("level", VECTOR_LEVELS)
def test_keys_are_read_in_any_layout(level):
    def attend(q, k, transposed, v):
        return [F.softmax(q @ keys * 0.25) @ v for keys in (k.mT, transposed, (k * 2 - k).mT)]

    q, k, v = normal(29, 11), normal(275, 11), normal(275, 5)
    run = Compiled(attend, q.shape, k.shape, k.T.shape, v.shape, level=level)
    for actual in run(q, k, k.T.copy(), v):
        assert_close(actual, by_hand(q, k, v, 0))


@pytest.mark.cpu_only
def test_the_thread_count_changes_no_bit():
    q, k, v = normal(1, 1, 300, 8), -normal(1, 1, 300, 8), normal(1, 1, 300, 4)
    v[0, 0, 280, 1] = np.nan
    run = Compiled(lambda q, k, v: F.attention(q, k, v, causal=True), q.shape, k.shape, v.shape)
    assert is_the_same_with_any_threads(run, q, k, v)
