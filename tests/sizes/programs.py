"""Programs with sizes from data, each written once for NumPy and for `F`.

Each takes a float32 matrix of 3 columns, and an int64 vector with a count for each of its rows.
"""

from types import SimpleNamespace

import numpy as np
import pytest

import stagec
from stagec import Dim, TensorType, compilation
from stagec import functional as F


def _while_loop(test, step, state):
    while test(state):
        state = step(state)
    return state


def _vmap(fn):
    return lambda x: np.stack([fn(row) for row in x])


NUMPY = SimpleNamespace(
    **vars(np)
    | {
        "cond": lambda holds, first, second, *operands: (first if holds else second)(*operands),
        "while_loop": _while_loop,
        "shared": lambda fn: fn,
        "vmap": _vmap,
        "unique_values": lambda x: np.unique_all(x).values,
    }
)
STAGEC = SimpleNamespace(
    **{name: getattr(F, name) for name in F.__all__},
    shared=compilation.as_subgraph,
    vmap=stagec.vmap,
)

SPECS = TensorType("float32", [Dim("n", min=1), 3]), TensorType("int64", ["n"])


def inputs():
    """Small whole numbers, so that there are repeats and sums are exact. Some select nothing."""
    rng = np.random.default_rng(0)
    for rows, low, high in [(5, -3, 4), (1, -3, 0), (70, -3, 4), (4, 1, 4)]:
        x = rng.integers(low, high, (rows, 3)).astype(np.float32)
        yield x, rng.integers(0, 1 + high, rows)


def nonzero(xp, x, counts):
    return *xp.nonzero(x > 0), *xp.nonzero(counts), *xp.nonzero(x.T[:, None])


def unique(xp, x, counts):
    return *xp.unique_all(x), *xp.unique_counts(counts), *xp.unique_inverse(x[x > 0])


def masks(xp, x, counts):
    rows = counts > 0
    return x[x > 0], x[rows], x[rows, 1], x.T[1:, rows], x[:, x[0] > 0], x[counts[0] > 1]


def masked_writes(xp, x, counts):
    y, z = x + 0, x + 0
    y[x > 0] = xp.cumulative_sum(x[x > 0])
    z[counts > 0] += x[counts > 0] * 2
    z[counts > 1, 1:] = 7
    z.T[:, counts == 0] = x[counts == 0].T[::-1]
    return y, z


def arithmetic(xp, x, counts):
    kept = x[counts > 0]
    n = kept.shape[0]
    padded = xp.concat([kept, xp.ones((n + 1, 3), dtype=x.dtype)])
    return padded[::2] @ x.T, xp.sort(kept.reshape(-1)) * n, kept.sum(axis=0), xp.arange(2 * n)


def repeat(xp, x, counts):
    return xp.repeat(x, counts, axis=0), xp.repeat(x.T, counts, 1), xp.repeat(x, counts[0])


def ranges(xp, x, counts):
    first, total = counts[0], counts.sum()
    return xp.arange(total), xp.arange(total, -2, -first - 1), xp.arange(first, 4.5, 0.5) > 1


def slices(xp, x, counts):
    a, b = counts[0], counts.sum() - 4
    return x[a:], x[:b], x[-a:b], x[b::-2], x[1:b:3, a - 2 :], x[:a:-1], x[-100:b]


def shapes(xp, x, counts):
    a = counts[0]
    filled = xp.full((a, 2), 1.5, dtype=x.dtype), xp.zeros(xp.stack([a, a + 1]), dtype=x.dtype)
    rest = xp.reshape(x, xp.stack([a * 0 - 1, xp.where(a > 1, 3, 1)]))
    return *filled, rest, xp.broadcast_to(x[0], (a, 3)), xp.tile(x, (a, 1))


def branches(xp, x, counts):
    kept = x[counts > 0]
    n = kept.shape[0]
    longer = xp.cond(counts[0] > 1, lambda: xp.concat([kept, x]), lambda: x[:1, :2])
    pair = xp.cond(n > 2, lambda v: (v[v > 0], -v[v > 0]), lambda v: (v[:, 0], v[:, 1]), kept)
    return longer, pair[0] * pair[1], xp.cond(n > 0, lambda: xp.arange(n), lambda: xp.arange(n) + 1)


def loops(xp, x, counts):
    kept = x[counts > 0]

    def step(state):
        i, keys, values, rest = state
        more = kept[kept[:, 0] > i]
        return i + 1, xp.concat([keys, more]), xp.concat([values, -more]), rest[rest > i]

    start = counts[0] * 0, x[:1], x[:1], x.reshape(-1)
    _, keys, values, rest = xp.while_loop(lambda state: state[0] <= counts[0], step, start)
    doubled = xp.while_loop(lambda v: v.shape[0] < 20, lambda v: xp.concat([v, v]), x)
    return keys * values, rest, doubled


def bodies(xp, x, counts):
    @xp.shared
    def positive(rows):
        kept = rows[rows[:, 0] > 0]
        return kept * 2, kept.shape[0], rows[: (rows > 0).sum() // 3]

    @xp.shared
    def pad(rows, n):
        return xp.concat([rows, xp.zeros((n, 3), dtype=rows.dtype)])

    first, n, head = positive(x[counts > 0])
    second, m, _ = positive(x[counts > 1] - 1)
    return pad(first, m), pad(second, n), head, positive(x)[0]


def closures(xp, x, counts):
    """At its first site, the body gets the size that it also reads from outside."""
    kept = x[counts > 0]
    n = kept.shape[0]
    scaled = xp.shared(lambda rows: rows * n + kept.sum())
    return scaled(kept), scaled(x[counts > 1]), scaled(x[counts > 2])


def batches(xp, x, counts):
    """The sizes are the same for each example."""
    keep = x[0] > 0
    pick = xp.shared(lambda row: row[keep])

    def example(row):
        grown = xp.while_loop(lambda v: v.shape[0] < counts[0], lambda v: xp.concat([v, row]), row)
        either = xp.cond(counts[0] > 1, lambda: pick(row), lambda: row)
        mixed = xp.cond(row[0] > 0, lambda: row[keep].sum(), lambda: grown.sum())
        lowered = xp.while_loop(lambda v: v[keep].sum() > 0, lambda v: v - 1, row)
        return xp.concat([grown, either, mixed[None], lowered])

    return (xp.vmap(example)(xp.concat([x[counts > 0], x[:1]])),)


PROGRAMS = [
    *(nonzero, unique, masks, masked_writes, arithmetic, repeat, ranges, slices, shapes),
    *(branches, loops, bodies, closures, batches),
]


def quick_for(*quick):
    """Parametrizes a test by `program`. All but the `quick` ones are left to the sweep."""
    marks = {program: () if program in quick else pytest.mark.sweep for program in PROGRAMS}
    return pytest.mark.parametrize("program", [pytest.param(p, marks=marks[p]) for p in PROGRAMS])


def staged(program, **options):
    return compilation.stage(lambda x, counts: program(STAGEC, x, counts), **options)(*SPECS)


def check(program, run):
    """Compares `run(x, counts)` with NumPy on each of the inputs."""
    for arrays in inputs():
        results, expected = run(*arrays), program(NUMPY, *arrays)
        for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_array_equal(
                np.asarray(result), wanted, f"result {position}", strict=True
            )
