"""Scans, updates and random numbers for random programs, on F and on NumPy.

Each operation takes the namespace, two tensors of one shape, an axis and a number from 0 to 3.
"""

import numpy as np

from stagec import random
from stagec.ir.ops.random import threefry


def scan(xp, step, carry, xs, reverse=False):
    """`F.scan` of one tensor, or the same in NumPy for at least one turn."""
    if xp is not np:
        return xp.scan(step, carry, xs, reverse=reverse)
    ys = [None] * len(xs)
    for turn in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[turn] = step(carry, xs[turn])
    return carry, np.stack(ys)


def scan_body(xp, reverse, body, x, y):
    """Runs `body` on each of both tensors, with the one before it as the other operand."""
    shape = body(x, y).shape  # A size that the body reads from data must hold for every turn.

    def step(last, row):
        return row, xp.reshape(body(row, last), shape)

    return scan(xp, step, y, xp.stack([x, y]), reverse)[1]


def scan_rows(xp, x, y, axis, n):
    def step(peak, row):
        return xp.maximum(peak, row), xp.minimum(peak, row)

    return scan(xp, step, xp.moveaxis(y, axis, 0)[0], xp.moveaxis(x, axis, 0), n % 2 == 1)[1]


def _updated(xp, x, key, method, values):
    if xp is not np:
        return getattr(x.at[key], method)(values)
    x = x.copy()
    if method == "set":
        x[key] = values
    else:
        {"add": np.add, "min": np.minimum, "max": np.maximum}[method].at(x, key, values)
    return x


def update_places(xp, x, y, axis, n):
    if xp is np and not x.size:
        raise IndexError("NumPy checks no index of an empty array")
    before = (slice(None),) * axis
    values, method = y[(*before, [0, -1, -1])], ("set", "max", "min", "max")[n]
    return _updated(xp, x, (*before, [-1, 0, -1]), method, values)


def update_window(xp, x, y, axis, n):
    key = (*[slice(None)] * axis, slice(n // 2, None, 1 + n % 2))
    return _updated(xp, x, key, "add" if n else "set", y[key])


def update_in_loop(xp, x, y, axis, n):
    """Each turn moves one row to the next, and gives the row that it has replaced."""

    def step(rows, i):
        return _updated(xp, rows, i, "max" if n % 2 else "set", rows[i - 1]), rows[i]

    rows = xp.moveaxis(x, axis, 0)
    return xp.stack(scan(xp, step, rows, xp.arange(rows.shape[0]), n > 1))


def draw(xp, x, y, axis, n):
    """Chooses between the tensors by chance, with a seed that depends on the data."""
    seed = xp.count_nonzero(x) + n
    if xp is not np:
        return xp.where(random.bernoulli(random.key(seed), 0.5, x.shape), x, y)
    positions = np.arange(x.size, dtype=np.uint32)
    first, second = threefry(np.uint32([0]), np.uint32([seed]), positions * 0, positions)
    return np.where((first ^ second).reshape(x.shape) < 2**31, x, y)


CONTINUOUS = {x.__name__: x for x in (scan_rows, update_places, update_window, update_in_loop)}
DISCONTINUOUS = {"draw": draw}
