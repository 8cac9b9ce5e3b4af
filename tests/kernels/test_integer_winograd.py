"""3x3 convolutions of 8-bit integers by Winograd's method, which must stay exact."""

import numpy as np
import pytest

from stagec import TensorType
from stagec.compiler import driver
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import Compiled, is_the_same_with_any_threads
from tests.kernels.test_contractions import weight
from tests.kernels.test_dots import extremes

pytestmark = pytest.mark.cpu_only
CONVOLUTION = ops.IntegerConv2d((1, 1), (1, 1), (1, 2), (1, 0), 1)


@pytest.fixture
def chosen(monkeypatch):
    """The nodes that get the method, on a CPU that seems to have only `pmaddwd`."""
    emulate(monkeypatch, "pmaddwd")
    nodes, choose = [], driver.choose_winograd

    def noting(*arguments):
        graph = choose(*arguments)
        nodes.extend(x for x in graph.nodes if isinstance(x.op, ops.IntegerWinogradConv))
        return graph

    monkeypatch.setattr(driver, "choose_winograd", noting)
    return nodes


def compiled(dtype, w, level=None):
    types = TensorType(dtype, ["n", w.shape[1], "h", "w"]), TensorType(dtype, [])
    return Compiled(
        lambda x, zero: emit(CONVOLUTION, x, weight("w", w), zero),
        *types, level=level, weights={"w": w},
    )  # fmt: skip


def expected(x, w, zero):
    padded = np.pad(x.astype(float) - zero, [(0, 0), (0, 0), (1, 1), (2, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, w.astype(float), optimize=True)


@pytest.mark.parametrize(
    ("dtype", "channels", "filters", "level"),
    [
        ("uint8", 37, 41, None),
        pytest.param("int8", 64, 150, "avx512", marks=pytest.mark.sweep),
        pytest.param("int8", 34, 33, "baseline", marks=pytest.mark.sweep),
    ],
)
def test_sums_are_exact(chosen, dtype, channels, filters, level):
    w, zero = extremes("int8", filters, channels, 3, 3), np.array(101, dtype)
    run = compiled(dtype, w, level)
    assert len(chosen) == 1
    for batch, height, width in [(0, 3, 3), (1, 1, 1), (2, 13, 10)]:
        x = extremes(dtype, batch, channels, height, width)
        np.testing.assert_array_equal(run(x, zero)[0], expected(x, w, zero))
    assert is_the_same_with_any_threads(run, x, zero)


@pytest.mark.sweep
@pytest.mark.parametrize("extra", [0, 1])
def test_the_largest_sums_do_not_overflow(chosen, extra):
    channels, zero = ops.IntegerWinogradConv.most_channels + extra, np.array(255, np.uint8)
    x, w = np.full((1, channels, 4, 4), 255, np.uint8), np.full((32, channels, 3, 3), -128, np.int8)
    np.testing.assert_array_equal(compiled("uint8", w)(x, zero)[0], 0)
    assert len(chosen) == 1 - extra


def test_the_op_means_a_convolution():
    x, w = extremes("uint8", 1, 3, 5, 6), extremes("int8", 20, 3, 3, 3)
    padded = np.pad(w, [(0, 12), (0, 1), (0, 0), (0, 0)]).reshape(2, 16, 2, 2, 9)
    taps = padded.transpose(4, 0, 2, 1, 3).reshape(9, 2, 2, 32)
    images = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 0)]).transpose(0, 2, 3, 1)
    result = ops.IntegerWinogradConv(20).evaluate(images, taps)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result.transpose(0, 3, 1, 2), expected(x, w, 0))
