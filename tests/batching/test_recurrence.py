"""A recurrence under `vmap`, with lengths or weights for each example, and on lazy tensors."""

import numpy as np
import pytest

import stagec
from stagec import Tensor
from stagec.frontend.functions.recurrent import recur
from stagec.ir import ops
from tests.helpers import assert_close, sample


def layer(x, matrices, lengths):
    weights, biases, hidden = map(Tensor, [sample(1, 4, 3), sample(1, 8), sample(1, 2, 4)])
    given = ops.RecurrenceOperands(x, weights, matrices, biases, hidden, lengths=lengths)
    return recur(ops.Recurrence("rnn", "reverse"), given)[0]


@pytest.mark.parametrize(
    "axes", [(0, None, 0), pytest.param((None, 0, None), marks=pytest.mark.sweep)]
)
def test_each_example_gives_what_it_does_alone(axes):
    stacks = sample(2, 3, 2, 3), sample(2, 1, 4, 4), np.int32([[3, 1], [0, 2]])
    arrays = [stack if axis == 0 else stack[0] for stack, axis in zip(stacks, axes, strict=True)]
    results = stagec.vmap(layer, in_axes=axes)(*map(Tensor, arrays)).to_numpy()
    for i, result in enumerate(results):
        own = [Tensor(x[i] if axis == 0 else x) for x, axis in zip(arrays, axes, strict=True)]
        assert_close(result, layer(*own).to_numpy())
