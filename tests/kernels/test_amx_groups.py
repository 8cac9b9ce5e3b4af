"""Rounded activations by AMX, which must give the very bits that vectors give a few rows."""

import numpy as np
import pytest

from stagec import Quantization, TensorType, compilation
from tests.kernels.gguf_weights import in_blocks
from tests.kernels.harness import normal
from tests.kernels.test_narrow_activations import INT4, INT8, check_rows
from tests.kernels.test_small_weights import weight

pytestmark = pytest.mark.cpu_only
_SWEEP = pytest.mark.sweep


def check_many_rows_against_few(unit, w, request):
    staged = compilation.stage(lambda x: x @ weight("w", *w.shape).mT)
    run = staged(TensorType("float32", ["n", w.shape[1]])).compile({"w": w}, quantize=request)
    x = normal(67, w.shape[1])
    x[0], x[1], x[2, 5], x[40, -1] = 3, 0, np.nan, np.inf
    expected = np.concatenate([run(x[first : first + 7]) for first in range(0, len(x), 7)])
    assert not unit.counts
    for rows in (33, 67):
        np.testing.assert_array_equal(run(x[:rows]), expected[:rows])
    assert unit.counts or not unit.is_emulated


@_SWEEP
def test_int8_follows_the_reference(unit):
    check_rows(INT8, None)
    assert unit.counts["tdpbsud"] or not unit.is_emulated


@pytest.mark.parametrize(
    ("request_", "columns", "depth"),
    [
        (INT8, 40, 900),
        pytest.param(INT8, 600, 80, marks=_SWEEP),
        pytest.param(INT4, 75, 850, marks=_SWEEP),
        pytest.param(Quantization("int4", 128, activations=True), 64, 300, marks=_SWEEP),
    ],
)
def test_quantized_weights(unit, request_, columns, depth):
    check_many_rows_against_few(unit, normal(columns, depth), request_)


@_SWEEP
@pytest.mark.parametrize("format", ["Q4_0", "Q8_0", "Q5_K"])
def test_weights_of_gguf(unit, format):
    check_many_rows_against_few(unit, in_blocks(format, 40, 1024), INT8)
