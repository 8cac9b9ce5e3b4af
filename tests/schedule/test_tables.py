"""Work on weights alone that moves to binding."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from tests.kernels.harness import assert_close, normal

X = normal(20, 20)


def compiled(function, **weights):
    def with_weights(x):
        types = {name: TensorType(w.dtype, w.shape) for name, w in weights.items()}
        return function(x, **{name: F.constant_external(name, types[name]) for name in types})

    return compilation.compile(with_weights, weights)(X)


def launches(run):
    return [event.name for event in run.profile(X).events]


def test_a_product_of_weights_is_made_at_binding():
    w, a, b = normal(20, 30), normal(20, 2), normal(2, 30)
    run = compiled(lambda x, w, a, b: x @ (w + a @ b), w=w, a=a, b=b)
    assert launches(run) == ["matmul"]
    assert_close(np.asarray(run(X)), X.astype(float) @ (w + a @ b))


def test_a_bias_that_is_looked_up_by_position_is_made_at_binding():
    def biased(x, table):
        return x + F.tanh(table[F.arange(20)[:, None] - F.arange(20)])

    table = normal(39)
    run = compiled(biased, table=table)
    assert launches(run) == ["add"]
    assert_close(np.asarray(run(X)), X + np.tanh(table[np.arange(20)[:, None] - np.arange(20)]))


@pytest.mark.parametrize("bad", [39, -40, 1 << 40])
def test_a_bad_index_in_a_weight_fails_the_run_and_not_the_binding(bad):
    indices = np.zeros((20, 20), np.int64)
    indices[3, 4] = bad
    run = compiled(lambda x, table, indices: x + table[indices], table=normal(39), indices=indices)
    with pytest.raises(IndexError, match=str(bad)):
        run(X)


def test_cheap_tables_and_expanded_matrices_are_not_stored():
    def model(x, row, codes, levels):
        return (x + (row[:, None] - row)) @ levels[codes]

    codes = np.arange(400, dtype=np.uint8).reshape(20, 20) % 16
    run = compiled(model, row=normal(20), codes=codes, levels=normal(16))
    assert max(item.nbytes for item in run._program.executable.program.stored) < X.nbytes
