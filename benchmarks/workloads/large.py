"""Programs of any size: by their layers, their nodes or their tokens. Each knows its result."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from stagec import BufferType, TensorType, compilation, nn
from stagec import functional as F
from stagec.compilation import as_subgraph

WIDTH = 16
ROW = TensorType("float32", [1, WIDTH])
MATRIX = TensorType("float32", [WIDTH, WIDTH])


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    arguments: Sequence[Any]
    #: Computes the result with NumPy, in float64.
    expected: Callable[[], Any]
    weights: Mapping[str, Any] = field(default_factory=dict)
    specs: Sequence[Any] | None = None
    allow_subgraphs: bool = True

    def stage(self) -> compilation.StagedGraph:
        stage_on = compilation.stage(self.function, "large", self.allow_subgraphs)
        return stage_on(*(self.specs or self.arguments))


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def written_once(function: Callable[..., Any], *arguments: Any) -> Workload:
    """`function(xp, ...)` is both the program and, with NumPy for `xp`, its oracle."""

    def widened(value: Any) -> Any:
        return [*map(widened, value)] if isinstance(value, list) else value.astype(np.float64)

    return Workload(partial(function, F), arguments, lambda: function(np, *map(widened, arguments)))


def _layer(x: Any, gain: float = 0.5) -> Any:
    return x * gain + F.tanh(x @ F.constant_external("weight", MATRIX, is_placeholder=True).T)


def _stack(function: Callable[..., Any], gains: Sequence[float], **options: Any) -> Workload:
    weights = {f"{i}.weight": normal(WIDTH, WIDTH, seed=i) / 16 for i in range(len(gains))}
    x = normal(1, WIDTH)

    def expected() -> Any:
        hidden = x.astype(np.float64)
        for gain, weight in zip(gains, weights.values(), strict=True):
            hidden = hidden * gain + np.tanh(hidden @ weight.T) + x
        return hidden

    return Workload(function, [x], expected, weights, **options)


def _sites(gains: Sequence[float], allow_subgraphs: bool = True, **key: Any) -> Workload:
    def model(x: Any) -> Any:
        hidden = x
        for i, gain in enumerate(gains):
            hidden = as_subgraph(_layer, prefix=f"{i}.", **key)(hidden, gain) + x
        return hidden

    return _stack(model, gains, allow_subgraphs=allow_subgraphs)


def keyed(layers: int) -> Workload:
    return _sites([0.5] * layers, key="layer")


def retraced(layers: int) -> Workload:
    return _sites([0.5] * layers, key=None)


def inlined(layers: int) -> Workload:
    return _sites([0.5] * layers, allow_subgraphs=False)


def all_different(layers: int) -> Workload:
    return _sites([0.5 - i / 8 / layers for i in range(layers)])


def flat(layers: int) -> Workload:
    """No body is marked, so the compiler finds them."""

    def model(x: Any) -> Any:
        hidden = x
        for i in range(layers):
            weight = F.constant_external(f"{i}.weight", MATRIX)
            hidden = hidden * 0.5 + F.tanh(hidden @ weight.T) + x
        return hidden

    return _stack(model, [0.5] * layers)


class _Layer(nn.Linear):
    def forward(self, x: Any) -> Any:
        return x * 0.5 + F.tanh(super().forward(x))


def _in_turn(layers: Any) -> Workload:
    def model(x: Any) -> Any:
        hidden = x
        for layer in layers:
            hidden = layer(hidden) + x
        return hidden

    return _stack(model, [0.5] * len(layers))


def modules(layers: int) -> Workload:
    return _in_turn(nn.ModuleList(_Layer(WIDTH, WIDTH, bias=False) for _ in range(layers)))


def separate_modules(layers: int) -> Workload:
    """No module holds the layers, so each is a model of its own."""
    sites = [as_subgraph(_Layer(WIDTH, WIDTH, bias=False), prefix=f"{i}.") for i in range(layers)]
    return _in_turn(sites)


def caches(layers: int) -> Workload:
    """Each layer writes two buffers of its own, and attends to their one filled place."""

    def layer(x: Any, keys: Any, values: Any) -> Any:
        head = F.reshape(_layer(x), (1, 1, 1, WIDTH))
        keys[:, :, :1], values[:, :, :1] = -head, head
        return F.reshape(F.attention(head, keys, values, kv_length=1), (1, WIDTH))

    def model(x: Any, buffers: Sequence[Any]) -> Any:
        hidden = x
        for i, pair in enumerate(buffers):
            hidden = as_subgraph(layer, prefix=f"{i}.", key="layer")(hidden, *pair) + x
        return hidden

    plain, shape = _stack(model, [0.5] * layers), (1, 1, 4, WIDTH)
    buffers = [[np.zeros(shape, np.float32) for _ in range(2)] for _ in range(layers)]
    specs = ROW, [[BufferType("float32", shape)] * 2] * layers
    return Workload(model, [*plain.arguments, buffers], plain.expected, plain.weights, specs)


def chain(nodes: int) -> Workload:
    def function(xp: Any, x: Any) -> Any:
        hidden = x
        for _ in range(nodes // 2):
            hidden = xp.tanh(hidden) + x
        return hidden

    return written_once(function, normal(WIDTH))


def diamonds(nodes: int) -> Workload:
    """Every three nodes double the paths from the argument to the result."""

    def function(xp: Any, x: Any) -> Any:
        for _ in range(nodes // 3):
            x = xp.maximum(x, -x)
            x = xp.sqrt(x)
        return x

    return written_once(function, normal(WIDTH))


def irregular(nodes: int) -> Workload:
    """No stretch repeats, and a node may read any of the eight before it."""

    def function(xp: Any, x: Any, y: Any) -> Any:
        choices, recent = random.Random(0), [x, y]
        for _ in range(nodes // 2):
            choose = choices.choice([xp.maximum, xp.minimum])
            other = choices.choice([xp.abs, xp.negative])(choices.choice([x, y, *recent]))
            recent = [*recent[-7:], choose(recent[-1], other)]
        return recent[-1]

    return written_once(function, normal(WIDTH), normal(WIDTH, seed=1))


def _states(xp: Any, x: Any, count: int) -> list[Any]:
    states = [x]
    for _ in range(count):
        states.append(xp.tanh(states[-1]) + x)
    return states[1:]


def many_results(nodes: int) -> Workload:
    return written_once(partial(_states, count=nodes // 2), normal(WIDTH))


def many_arguments(nodes: int) -> Workload:
    def function(xp: Any, parts: Sequence[Any]) -> Any:
        total = parts[0]
        for part in parts[1:]:
            total = xp.maximum(total, part)
        return total

    return written_once(function, list(normal(nodes // 2, WIDTH)))


def fan(nodes: int) -> Workload:
    """Branches that are all alive until one `stack` joins them."""

    return written_once(lambda xp, x: xp.stack(_states(xp, x, nodes // 3)), normal(WIDTH))


def attend(q: Any, k: Any, v: Any, seen: Sequence[int]) -> Any:
    """The oracle of attention for one head: query `i` sees the first `seen[i]` keys."""
    blocks = []
    for start in range(0, len(q), 512):
        is_seen = np.arange(len(k)) < np.array(seen[start : start + 512])[:, None]
        scores = np.where(is_seen, q[start : start + 512] @ k.T / np.sqrt(q.shape[1]), -np.inf)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        blocks.append(weights @ v / weights.sum(axis=1, keepdims=True))
    return np.concat(blocks)


def _attention(function: Callable[..., Any], queries: int, keys: int, seen: Any) -> Workload:
    q, k, v = (normal(1, 1, n, 64, seed=seed) for seed, n in enumerate([queries, keys, keys]))

    def expected() -> Any:
        wide_q, wide_k, wide_v = (x[0, 0].astype(np.float64) for x in (q, k, v))
        return attend(wide_q, wide_k, wide_v, seen)[None, None]

    return Workload(function, [q, k, v], expected)


def causal(tokens: int) -> Workload:
    return _attention(partial(F.attention, causal=True), tokens, tokens, range(1, tokens + 1))


def composed(tokens: int) -> Workload:
    """Causal attention, written with a matrix of scores that must never exist."""

    def function(q: Any, k: Any, v: Any) -> Any:
        visible = F.tril(F.ones((tokens, tokens), dtype="bool"))
        scores = F.where(visible, q @ F.matrix_transpose(k) / 8, -np.inf)
        weights = F.exp(scores - F.max(scores, axis=-1, keepdims=True))
        return weights / F.sum(weights, axis=-1, keepdims=True) @ v

    return _attention(function, tokens, tokens, range(1, tokens + 1))


def cached(tokens: int) -> Workload:
    """One step of decoding, over a cache that is nearly full."""
    return _attention(partial(F.attention, kv_length=tokens - 3), 1, tokens, [tokens - 3])


def generation(tokens: int) -> Workload:
    """A loop that fills one row of its result in each turn."""

    def function(x: Any) -> Any:
        def step(state: Any) -> Any:
            i, row, rows = state
            row = F.tanh(row) + x
            return i + 1, row, F.scatter(rows, F.broadcast_to(i, (1, WIDTH)), row)

        return F.while_loop(
            lambda state: state[0] < tokens, step, (0, x, F.zeros((tokens, WIDTH)))
        )[2]

    x = normal(1, WIDTH)
    return Workload(function, [x], lambda: np.concat(_states(np, x.astype(np.float64), tokens)))


def sorting(tokens: int) -> Workload:
    def function(xp: Any, x: Any) -> Any:
        return xp.cumulative_sum(xp.abs(xp.sort(x, axis=-1)), axis=-1)

    return written_once(function, normal(64, tokens))


LAYERS = keyed, retraced, modules, separate_modules, flat, inlined, all_different, caches
NODES = chain, diamonds, irregular, many_results, many_arguments, fan
TOKENS = causal, composed, cached, generation, sorting
