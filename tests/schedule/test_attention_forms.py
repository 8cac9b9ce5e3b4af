"""The ways of composing attention by hand that become one kernel."""

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from tests.kernels.harness import assert_close, normal, softmax


def with_joined_heads(xp, normalize, q, k, v, mask):
    q, k, v = (xp.reshape(x, (6, *x.shape[2:])) for x in (q, k, v))
    scores = xp.reshape((q * 0.5) @ (k.mT * 0.5), (2, 3, 5, 7)) + mask
    return xp.reshape(normalize(scores), (6, 5, 7)) @ v


def with_split_heads(xp, normalize, q, k, v, mask):
    scores = xp.reshape(q @ k.mT + mask, (6, 5, 7))
    return xp.reshape(normalize(scores), (2, 3, 5, 7)) @ v[:, :1]


def with_shared_keys(xp, normalize, q, k, v, mask):
    scores = xp.einsum("bhqd,bkd->bhqk", q, k[:, 0]) + mask
    return xp.einsum("bhqk,bkd->bhqd", normalize(scores), v[:, 0])


def with_channels_first(xp, normalize, q, k, v, mask):
    return v.mT @ normalize(q @ k.mT).mT


def with_a_shift(xp, normalize, q, k, v, mask):
    scores = q @ k.mT + mask
    return normalize(scores - xp.max(scores, axis=-1, keepdims=True)) @ v


@pytest.mark.parametrize(
    "attend",
    [with_joined_heads, with_split_heads, with_shared_keys, with_channels_first, with_a_shift],
)
def test_attention_is_one_kernel(attend):
    arrays = normal(2, 3, 5, 4), normal(2, 3, 7, 4), normal(2, 3, 7, 9), normal(2, 1, 5, 7)
    run = compilation.compile(lambda *xs: attend(F, F.softmax, *xs))(*arrays)
    (launch,) = run.profile(*arrays).events
    assert launch.name.endswith("attention")
    assert_close(np.asarray(run(*arrays)), attend(np, softmax, *arrays))
