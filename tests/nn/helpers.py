"""Staging and running modules on random weights."""

import numpy as np

from stagec import TensorType, compilation, nn
from stagec.ir.ops import Call

ROW = TensorType("float32", [2])


class Scale(nn.Module):
    """Multiplies by its weight and adds a Python number."""

    def __init__(self, shift=0.0):
        self.w = nn.Parameter(2)
        self.shift = shift

    def forward(self, x):
        return x * self.w + self.shift

    def negated(self, x):
        return -x * self.w


class Holder(nn.Module):
    """A module with the given attributes, whose forward is `function(self, x)`."""

    def __init__(self, function=None, **attributes):
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x)


def chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def names(fn):
    """The names of the weights of `fn`, which must not depend on whether bodies are shared."""
    shared, inlined = (compilation.stage(fn, allow_subgraphs=flag)(ROW) for flag in (True, False))
    assert shared.weights == inlined.weights
    return list(shared.weights)


def bodies(staged):
    """How many graphs a program has besides its entry."""
    return len(list(staged._program.entry.reachable())) - 1


def prefixes(staged):
    return [node.op.prefix for node in staged._program.entry.nodes if isinstance(node.op, Call)]


def random_weights(staged):
    rng = np.random.default_rng(0)
    return {
        name: rng.uniform(0.5, 1.5, type.shape).astype(type.dtype.dtype)
        for name, type in staged.weights.items()
    }


def run(fn, x):
    """The result of `fn` on random weights, and those weights in float64."""
    staged = compilation.stage(fn)(x)
    weights = random_weights(staged)
    result = staged.compile(weights)(x).to_numpy()
    return result, {name: array.astype(np.float64) for name, array in weights.items()}
