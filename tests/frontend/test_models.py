"""Small models as their users would write them, against NumPy, shared and inlined."""

import math
from typing import NamedTuple

import numpy as np
import pytest

from stagec import BufferType, Dim, TensorType, compilation
from stagec import functional as F
from stagec.compilation import as_subgraph
from tests.frontend.helpers import both_ways, spec
from tests.helpers import assert_close, sample


def weight(name, *shape):
    return F.constant_external(name, spec(*shape), is_placeholder=True)


def weights_for(fn, *specs):
    declared = compilation.stage(fn)(*specs).weights
    return {name: sample(*t.shape, seed=i) / 4 for i, (name, t) in enumerate(declared.items())}


def rotate(xp, x, positions):
    angles = positions[:, None] * 10000.0 ** (-xp.arange(0, 8, 2) / 8)
    first, second = xp.split(x, 2, axis=-1)
    cos, sin = xp.cos(angles), xp.sin(angles)
    return xp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def heads(x):
    return x.reshape(*x.shape[:2], -1, 8).swapaxes(1, 2)


class Cache(NamedTuple):
    keys: object
    values: object


def decoder_layer(x, cache, start):
    end, positions = start + x.shape[1], start + F.arange(x.shape[1])
    q, k, v = map(heads, F.split(F.rms_norm(x) @ weight("qkv", 32, 64), [32, 48], axis=-1))
    cache.keys[:, :, start:end] = rotate(F, k, positions)
    F.buffer_store_slice(cache.values, v, (0, 0, start, 0))
    mixed = F.attention(rotate(F, q, positions), *cache, causal=True, kv_length=end)
    return x + F.silu(mixed.transpose(1, 2).flatten(2))


def decoder(x, caches, start):
    for i, cache in enumerate(caches):
        x = as_subgraph(decoder_layer, prefix=f"{i}.")(x, cache, start)
    return x


def numpy_decoder_layer(x, qkv):
    positions = np.arange(x.shape[1])
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    q, k, v = map(heads, np.split(normed @ qkv, [32, 48], axis=-1))
    scores = rotate(np, q, positions) @ rotate(np, k, positions).repeat(2, 1).mT / math.sqrt(8)
    shares = np.tril(np.exp(scores))
    mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(2, 1)
    mixed = mixed.swapaxes(1, 2).reshape(x.shape)
    return x + mixed / (1 + np.exp(-mixed))


def test_a_decoder_with_rotary_positions_grouped_heads_and_a_cache():
    cache = BufferType("float32", ["batch", 2, 9, 8])
    specs = spec("batch", Dim("seq", 1, 9), 32), [Cache(cache, cache)] * 2, TensorType("int32", [])
    weights, x = weights_for(decoder, *specs), sample(2, 7, 32)
    expected = x.astype(np.float64)
    for qkv in weights.values():
        expected = numpy_decoder_layer(expected, qkv)
    for run in both_ways(decoder, *specs, weights=weights):
        caches = [Cache(*np.full((2, 2, 2, 9, 8), np.nan, np.float32)) for _ in range(2)]
        steps = [run(x[:, a:b], caches, np.int32(a)) for a, b in [(0, 4), (4, 5), (5, 7)]]
        assert_close(np.concat(steps, axis=1), expected, "float32")


def lstm_step(xp, x, h, c, matrix):
    i, f, g, o = xp.split(xp.concat([x, h], axis=-1) @ matrix, 4, axis=-1)
    c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
    return xp.tanh(c) / (1 + xp.exp(-o)), c


def lstm(xs):
    @as_subgraph(prefix="cell.")
    def step(state):
        t, (h, c), seen = state
        h, c = lstm_step(F, xs[t], h, c, weight("w", 8, 20))
        return t + 1, (h, c), F.where(F.arange(xs.shape[0])[:, None, None] == t, h, seen)

    zeros = F.zeros((xs.shape[1], 5))
    start = 0, (zeros, zeros), F.zeros((*xs.shape[:2], 5))
    return F.while_loop(lambda state: state[0] < xs.shape[0], step, start)[2]


def test_a_recurrent_layer_over_any_number_of_steps():
    weights, xs = weights_for(lstm, spec("time", "batch", 3)), sample(4, 2, 3)
    h, c, expected = np.zeros((2, 5)), np.zeros((2, 5)), []
    for x in xs:
        h, c = lstm_step(np, x, h, c, weights["cell.w"])
        expected.append(h)
    for run in both_ways(lstm, spec("time", "batch", 3), weights=weights):
        for steps in (1, 4):
            assert_close(run(xs[:steps]), np.stack(expected)[:steps], "float32")


def mixture(x):
    choice = (x @ weight("router", 6, 3)).argmax(-1)
    total, used = F.zeros_like(x), 0
    for i in range(3):
        expert = as_subgraph(lambda x: F.relu(x @ weight("w", 6, 6)), prefix=f"experts.{i}.")
        chosen = (choice == i)[:, None]
        total += F.cond(chosen.any(), expert, F.zeros_like, x) * chosen
        used += F.cond(chosen.any(), lambda one: one, lambda _: 0, F.ones((), dtype="int32"))
    return total, used


@pytest.mark.parametrize("rows", [1, 9])
def test_experts_that_run_only_when_chosen(rows):
    weights, x = weights_for(mixture, spec("n", 6)), sample(rows, 6)
    choice = (x @ weights["router"]).argmax(-1)
    outputs = [row @ weights[f"experts.{i}.w"] for row, i in zip(x, choice, strict=True)]
    for run in both_ways(mixture, spec("n", 6), weights=weights):
        total, used = run(x)
        assert_close(total, np.maximum(outputs, 0))
        assert_close(used, np.int32(len(set(choice))))
