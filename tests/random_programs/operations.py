"""What a step can compute, on F and on NumPy."""

import numpy as np

from stagec import Tensor
from tests.helpers import sample
from tests.random_programs import layers, loops

#: The sizes that an axis of an input may have.
SMALL_SIZES = [3, 17, 2, 1, 5, 8, 33, 64, 130, 7, 0, 4]
LARGE_SIZES = [420, 7, 257, 2, 65, 1030, 9, 1, 128, 4099, 3]


def _cut(x, axis, key):
    return x[(slice(None),) * axis + (key,)]


def _splice(xp, x, y, axis, n):
    """The first `n` of `x` and the rest of `y`, each element where it was."""
    return xp.concat([_cut(x, axis, slice(n)), _cut(y, axis, slice(n, None))], axis=axis)


def _linear(x, columns):
    """The product with a constant matrix, of which a symbolic size takes the rows it needs."""
    most = 2 * max(LARGE_SIZES)
    rows = x.shape[-1] if isinstance(x.shape[-1], int) else most
    weights = sample(most, columns, dtype="int8")[:rows] // 4
    return x @ (weights if isinstance(x, np.ndarray) else Tensor(weights)[: x.shape[-1]])


# Each operation takes the namespace, two values of one shape and dtype, an axis and a number.
CONTINUOUS = {
    "add": lambda xp, x, y, axis, n: x + y,
    "multiply": lambda xp, x, y, axis, n: x * y,
    "maximum": lambda xp, x, y, axis, n: xp.maximum(x, y),
    "scale": lambda xp, x, y, axis, n: x * 2 + n,
    "relu": lambda xp, x, y, axis, n: np.maximum(x, 0) if xp is np else xp.relu(x),
    "sum": lambda xp, x, y, axis, n: xp.sum(x, axis=axis, keepdims=n % 2 == 0),
    "total": lambda xp, x, y, axis, n: xp.sum(x),
    "max": lambda xp, x, y, axis, n: xp.max(x, axis=axis),
    "center": lambda xp, x, y, axis, n: x - xp.min(y, axis=axis, keepdims=True),
    "scan": lambda xp, x, y, axis, n: xp.cumulative_sum(x, axis=axis),
    "outer": lambda xp, x, y, axis, n: x[..., None] * y[..., None, :],
    "matmul": lambda xp, x, y, axis, n: x @ xp.matrix_transpose(y),
    "linear": lambda xp, x, y, axis, n: _linear(x, 1 + 11 * n),
    "transpose": lambda xp, x, y, axis, n: xp.moveaxis(x, axis, n % x.ndim),
    "merge": lambda xp, x, y, axis, n: xp.reshape(x, (*x.shape[:axis], -1)),
    "refold": lambda xp, x, y, axis, n: xp.reshape(x, x.shape[::-1]),
    "broadcast": lambda xp, x, y, axis, n: xp.broadcast_to(x, (n, *x.shape)),
    "repeat": lambda xp, x, y, axis, n: xp.repeat(x, 2, axis=axis),
    "flip": lambda xp, x, y, axis, n: xp.flip(x, axis=axis),
    "roll": lambda xp, x, y, axis, n: xp.roll(x, n, axis=axis),
    "slice": lambda xp, x, y, axis, n: _cut(x, axis, slice(n // 2, None, 1 + n % 2)),
    "last": lambda xp, x, y, axis, n: _cut(x, axis, -1),
    "gather": lambda xp, x, y, axis, n: xp.take(x, [-1, 0, n // 2], axis=axis),
    "concat": lambda xp, x, y, axis, n: xp.concat([x, y], axis=axis),
    "splice": _splice,
    "stack": lambda xp, x, y, axis, n: xp.stack([x, y], axis=axis),
    "pad": lambda xp, x, y, axis, n: xp.pad(x, (n % 2, n // 2), constant_values=1),
    "tril": lambda xp, x, y, axis, n: xp.tril(x[None], k=n - 1),
    "tile": lambda xp, x, y, axis, n: xp.tile(x, (1 + n % 2, 2)),
    "diff": lambda xp, x, y, axis, n: xp.diff(x, axis=axis),
    "abs": lambda xp, x, y, axis, n: xp.abs(x - y),
    "clip": lambda xp, x, y, axis, n: xp.clip(x, n, 7),
    "vecdot": lambda xp, x, y, axis, n: xp.vecdot(x, y),
    "convolve": layers.convolve,
    "max_pool": layers.max_pool,
    **loops.CONTINUOUS,
}
DISCONTINUOUS = {
    "less": lambda xp, x, y, axis, n: x < y,
    "where": lambda xp, x, y, axis, n: xp.where(x > n, x, y),
    "remainder": lambda xp, x, y, axis, n: x % (n + 2),
    "argmax": lambda xp, x, y, axis, n: xp.argmax(x, axis=axis),
    "sort": lambda xp, x, y, axis, n: xp.sort(x, axis=axis),
    "along": lambda xp, x, y, axis, n: xp.take_along_axis(
        x, xp.argsort(y, axis=axis, stable=True), axis=axis
    ),
    "any": lambda xp, x, y, axis, n: xp.any(x == y, axis=axis, keepdims=n % 2 == 0),
    "quotient": lambda xp, x, y, axis, n: x // (n + 2),
    **loops.DISCONTINUOUS,
}
ROUNDING = {
    "tanh": lambda xp, x, y, axis, n: xp.tanh(x / 8),
    "mean": lambda xp, x, y, axis, n: xp.mean(x, axis=axis),
    "softmax": lambda xp, x, y, axis, n: layers.softmax(xp, x / 8, axis),
    "layer_norm": layers.layer_norm,
    "average_pool": layers.average_pool,
    "attention": layers.attention,
    "composed_attention": layers.composed_attention,
}
OPERATIONS = CONTINUOUS | DISCONTINUOUS | ROUNDING
