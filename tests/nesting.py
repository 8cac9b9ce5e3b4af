"""Programs, arguments and sizes that nest to any depth. Each program adds 1 to `X`."""

import numpy as np

import stagec
from stagec import functional as F
from stagec import nn
from stagec.compilation import as_subgraph

X = np.ones(2, np.float32)


def _nest(enclose):
    def level(x, depth):
        return enclose(lambda y: level(y, depth - 1), x) if depth else x + 1

    return lambda depth: lambda x: level(x, depth)


NESTS = {
    "bodies": _nest(lambda inner, x: as_subgraph(inner, key=None)(x)),
    "branches": _nest(lambda inner, x: F.cond(x[0] > 0, inner, F.negative, x)),
    "loops": _nest(lambda inner, x: F.while_loop(lambda y: y[0] < 2, inner, x)),
    "vmaps": _nest(lambda inner, x: stagec.vmap(lambda _: inner(x))(X)[0]),
}


def in_lists(depth, leaf=X):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


class _Holder(nn.Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def in_modules(depth):
    module = nn.Linear(2, 2, bias=False)
    for _ in range(depth - 1):
        module = _Holder(module)
    return module


def deep_size(size, depth):
    for level in range(depth):
        size = (2 * size + 1) % (101 + 2 * level)
    return size
