"""Steps whose results have sizes that depend on data. Programs have them only if they ask."""

import numpy as np

from tests.helpers import widened
from tests.random_programs.program import Step, _cond


def _cut(x, axis, key):
    return x[(slice(None),) * axis + (key,)]


def _count(xp, x, n):
    """A number from 0 to 3 that depends on the elements."""
    return (xp.count_nonzero(x > 0) + n) % 4


def _chosen(xp, y, axis, n):
    """A mask along `axis`."""
    return xp.count_nonzero(y > n, axis=tuple(a for a in range(y.ndim) if a != axis)) % 2 == 1


def _masked_write(xp, x, y, axis, n):
    result = xp.asarray(x, copy=True)
    result[y > n] = y[y > n][::-1]
    return result


def _unique(xp, x, y, axis, n):
    return xp.unique_all(x)[n]


def _grow(xp, x, y, axis, n):
    def step(state):
        return state[0] - 1, xp.concat([_cut(state[1], axis, slice(1, None)), y], axis=axis)

    state = _count(xp, x, n) % 3, x
    if xp is not np:
        return xp.while_loop(lambda state: state[0] > 0, step, state)[1]
    while state[0] > 0:
        state = step(state)
    return state[1]


def _either(xp, x, y, axis, n):
    is_odd = _count(xp, x, n) % 2 == 1
    return _cond(xp, is_odd, lambda: xp.concat([x, y], axis=axis), lambda: _cut(y, axis, slice(n)))


OPERATIONS = {
    "nonzero": lambda xp, x, y, axis, n: xp.nonzero(x > n)[axis],
    "mask": lambda xp, x, y, axis, n: x[y > n],
    "mask_axis": lambda xp, x, y, axis, n: _cut(x, axis, _chosen(xp, y, axis, n)),
    "masked_write": _masked_write,
    "unique": _unique,
    "repeat_by": lambda xp, x, y, axis, n: xp.repeat(x, _chosen(xp, y, axis, n) * 1 + n % 2, axis),
    "range": lambda xp, x, y, axis, n: xp.arange(-n, _count(xp, x, n) * 5, 1 + n),
    "head": lambda xp, x, y, axis, n: _cut(x, axis, slice(_count(xp, y, n) - 2)),
    "tail": lambda xp, x, y, axis, n: _cut(
        x, axis, slice(_count(xp, y, n), None, [1, 2, -1, 1][n])
    ),
    "stretch": lambda xp, x, y, axis, n: xp.broadcast_to(x, (_count(xp, y, n), *x.shape)),
    "grow": _grow,
    "either": _either,
}


class LateStep(Step):
    """A step of one of `OPERATIONS`."""

    def run(self, xp, values, buffer):
        x, y = values[self.x], values[self.y]
        if xp is not np:
            return OPERATIONS[self.name](xp, x, y, self.axis, self.number)
        result = OPERATIONS[self.name](np, widened(x), widened(y), self.axis, self.number)
        return np.asarray(result, x.dtype if result.dtype.kind == "f" else None)
