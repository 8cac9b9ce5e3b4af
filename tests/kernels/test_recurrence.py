"""The kernel of recurrent layers: both ways of cutting it into tasks, and small weights."""

import numpy as np
import pytest

from stagec import nn
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, is_the_same_with_any_threads, normal
from tests.nn.recurrent_oracle import expected, flat, weights_for

SWEEP = pytest.mark.sweep


def levels(quick):
    """Every level of vectors. Only the `quick` one runs outside the sweeps."""
    return [pytest.param(level, marks=[] if level == quick else SWEEP) for level in VECTOR_LEVELS]


def check(layer, sizes, tolerance=2e-6, **options):
    """Runs one program for each `(time, batch)` of `sizes`."""
    weights = weights_for(layer)
    run = Compiled(flat(layer), ["time", "batch", layer.input_size], weights=weights, **options)
    for size in sizes:
        x = normal(*size, layer.input_size)
        for result, wanted in zip(run(x), expected(layer, weights, x), strict=True):
            assert_close(result, wanted, tolerance)
    return run


@pytest.mark.parametrize("level", levels("avx512"))
def test_a_small_matrix(level):
    check(nn.GRU(3, 37, bidirectional=True), [(3, 1), (2, 11)], level=level)


@pytest.mark.parametrize("level", levels("avx2"))
def test_a_large_matrix(level):
    check(nn.LSTM(3, 391, bidirectional=True), [(3, 1), (2, 31), (0, 2)], level=level)


def test_a_sequence_of_several_rounds():
    check(nn.RNN(2, 3), [(255, 1), (256, 2), (513, 1)])


@pytest.mark.parametrize(
    ("format", "tolerance"),
    [
        ("int8", 2e-2),
        pytest.param("int4", 2e-1, marks=SWEEP),
        pytest.param("float16", 1e-3, marks=SWEEP),
        pytest.param("bfloat16", 1e-2, marks=SWEEP),
    ],
)
@pytest.mark.parametrize("units", [40, pytest.param(530, marks=SWEEP)])
def test_quantized_matrices(format, tolerance, units):
    layer = nn.GRU(3, units)
    run = check(layer, [(4, 1), (3, 7)], tolerance, quantize=format)
    stored = sum(item.nbytes for item in run.executable.program.stored)
    assert stored < layer.weight_hh_l0.type.nbytes


@pytest.mark.cpu_only
@pytest.mark.parametrize("units", [pytest.param(50, marks=SWEEP), 300])
def test_the_thread_count_changes_no_bit(units):
    layer = nn.GRU(3, units, bidirectional=True)
    run = Compiled(flat(layer), [3, "batch", 3], weights=weights_for(layer))
    for batch in (1, 7, 30):
        assert is_the_same_with_any_threads(run, normal(3, batch, 3))


def test_a_nan_stays_in_its_row_and_spreads_forward():
    layer, x = nn.LSTM(3, 20), normal(4, 3, 3)
    x[2, 1, 0], x[1, 2, 0] = np.nan, np.inf
    (y, *_) = Compiled(flat(layer), x.shape, weights=weights_for(layer))(x)
    is_nan = np.zeros(y.shape, bool)
    is_nan[2:, 1] = True
    np.testing.assert_array_equal(np.isnan(y), is_nan)


@pytest.mark.cpu_only
def test_a_layer_is_its_product_its_steps_and_a_copy():
    layer = nn.LSTM(3, 20, bidirectional=True)
    run = Compiled(lambda x: layer(x)[0], ["time", 2, 3], weights=weights_for(layer))
    assert run.executable.stats.kernels == 3


@SWEEP
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("units", [1, 8, 24, 100, 192, 600])
def test_sizes(level, kind, units):
    check(kind(5, units), [(2, batch) for batch in (1, 2, 3, 5, 13, 50)], level=level)
