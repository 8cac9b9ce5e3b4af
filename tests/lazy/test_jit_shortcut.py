"""A jitted function tries its latest program first, which must not hide any change."""

import numpy as np
import pytest

import stagec
from stagec import Tensor
from stagec.runtime.cpu.shortcut import calls_before_a_shortcut

pytestmark = pytest.mark.cpu_only


def test_other_types_state_and_a_cleared_cache_are_all_noticed():
    state, x = {"scale": 2}, np.arange(3, dtype=np.float32)
    scaled = stagec.jit(lambda x: (x * state["scale"], x.shape[0]))
    doubled = stagec.jit(lambda x: x * state["scale"])
    for _ in range(calls_before_a_shortcut() + 2):
        doubled(x)
        assert scaled(x)[1] == 3
    assert doubled._fast.latest is not None
    assert doubled(Tensor(x)).tolist() == [0, 2, 4]
    state["scale"] = 3
    assert doubled(x).tolist() == [0, 3, 6]
    state["scale"] = 2
    for other in (x[:2], x.astype(np.int32), x[::-1]):
        doubled(x), doubled(x)
        np.testing.assert_array_equal(np.asarray(doubled(other)), other * 2, strict=True)
    doubled(x), doubled(x)
    stagec.cache.clear()
    assert doubled._fast.latest is None
