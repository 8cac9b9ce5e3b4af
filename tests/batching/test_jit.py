"""`vmap` with `jit` in both orders, and with pending tensors."""

import numpy as np
import pytest

import stagec
from stagec import Tensor, TensorType, jit, vmap
from stagec import functional as F
from tests.helpers import assert_close, sample

X, W = sample(3, 4), sample(4, 4)
ORDERS = {
    "jit outside": lambda fn, axes=0, **options: jit(vmap(fn, axes), **options),
    "jit inside": lambda fn, axes=0, **options: vmap(jit(fn, **options), axes),
    "both": lambda fn, axes=0, **options: jit(vmap(jit(fn, **options), axes)),
}
each_order = pytest.mark.parametrize("compose", ORDERS.values(), ids=ORDERS)


@each_order
def test_arrays_and_changing_numbers(compose):
    mapped = compose(lambda x, w, scale: F.relu(x @ w) * scale, (0, None, None))
    for scale in (0.5, 3.0):
        assert_close(mapped(X, W, scale), np.maximum(X @ W, 0) * scale)


@each_order
def test_weights(compose):
    def layer(x):
        return x @ F.constant_external("w", TensorType("float32", [4, 4]))

    assert_close(compose(layer, weights={"w": W})(X), X @ W)


def test_one_trace_serves_every_batch_size_and_writes_in_place():
    traces = []

    def append(cache, i, value):
        traces.append(cache.shape)
        cache[i] = value

    run = jit(vmap(append, (0, 0, None)), buffers="cache", dims={"cache": {0: "n"}, "i": {0: "n"}})
    for size, value in [(3, 1.5), (1, 2.5), (0, 3.5)]:
        cache = np.zeros((size, 4), np.float32)
        run(cache, np.arange(size), value)
        assert_close(cache, np.eye(size, 4, dtype=np.float32) * value)
    assert traces == [(4,)]


def test_an_axis_may_be_an_argument():
    totals = jit(lambda x, axis: vmap(F.sum, axis)(x))
    assert_close(totals(X, 0), X.sum(1))
    assert_close(totals(X, 1), X.sum(0))


def test_pending_tensors_stay_pending():
    doubled = Tensor(X) * 2
    result = vmap(lambda x: x @ W + 1)(doubled)
    assert doubled.is_pending and result.is_pending
    stagec.realize(result)
    assert_close(result, X * 2 @ W + 1)
