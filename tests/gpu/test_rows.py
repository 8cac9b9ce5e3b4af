"""Reductions, softmax, norms and pooling on a simulated GPU."""

import numpy as np
import pytest

from stagec import Dim, Tensor, TensorType, compilation
from stagec import functional as F
from tests.gpu import ptxas
from tests.gpu.harness import GPU, assert_same, compare, on_gpu, run_on
from tests.gpu.test_loops import global_accesses, ptx_of
from tests.helpers import sample


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((37, 3), 1, "float32"),
        ((5, 77), 1, "float16"),
        ((3, 768), 1, "bfloat16"),
        ((2, 17_001), 1, "float32"),
        ((70, 24), 0, "float64"),
        ((2, 300, 3), 1, "float32"),
        ((2100, 136), 0, "float32"),
    ],
)
def test_softmax(shape, axis, dtype):
    x = sample(*shape, dtype=dtype)
    compare(lambda x: F.softmax(x, axis) * shape[axis], x)


@pytest.mark.parametrize("symbolic", [False, True])
def test_norms(symbolic):
    def norms(x, y, weight):
        return F.layer_norm(x + y, weight, weight), F.rms_norm(x, weight)

    compare(norms, sample(5, 200), sample(5, 200, seed=1), sample(200), symbolic=symbolic)


@pytest.mark.parametrize("axes", [(0, 2), (1, 3), (0, 1), None])
def test_any_axes(axes):
    compare(lambda x: F.var(x, axis=axes), sample(6, 5, 7, 12))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float64"])
def test_every_width_is_shuffled(dtype):
    compare(lambda x: (F.max(x, axis=1), F.min(x, axis=0)), sample(40, 304, dtype=dtype))


def test_nan_wins_and_the_first_extreme_is_found():
    x = sample(4, 1000)
    x[0, 777] = x[0, 901] = np.nan
    x[1, 20] = x[1, 640] = 9
    x[2] = -np.inf
    _, found = compare(lambda x: (F.max(x, axis=1), F.argmax(x, axis=1)), x)
    assert found[:3].tolist() == [777, 20, 0]


def test_one_binary_serves_empty_short_long_and_split_rows():
    spec = on_gpu(TensorType("float32", [Dim("rows"), Dim("length")]))
    center = compilation.compile(lambda x: x - F.mean(x, axis=1, keepdims=True))(spec)
    for shape in [(0, 5), (9, 1), (3, 2047), (3, 2048), (2, 65_535), (2, 70_001)]:
        x = sample(*shape) + 3
        actual = center(Tensor(x, device=GPU)).to_numpy()
        assert_same(actual, x - x.mean(axis=1, keepdims=True), label=str(shape))


def test_empty_reductions_give_the_identity():
    x = np.zeros((3, 0), np.float32)
    for symbolic in (False, True):
        compare(lambda x: (F.sum(x, axis=1), F.prod(x.T, axis=0)), x, symbolic=symbolic)


def test_a_long_sum_does_not_drift():
    x = np.full(1 << 21, 0.1, np.float32)
    (total,) = run_on(GPU, F.sum, x)
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=2e-7)


def test_a_product_overflows_only_where_its_result_does():
    x = np.tile(np.float32([2.0**100, 2.0**100, 2.0**-100, 2.0**-100]), 2)
    assert run_on(GPU, F.prod, x) == [1]


def test_pooling():
    def pools(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.mean(x, axis=(2, 3))

    compare(pools, sample(2, 8, 13, 10))


def test_a_norm_reads_its_row_once_in_16_byte_pieces():
    ptx = ptx_of(F.layer_norm, TensorType("bfloat16", [Dim("rows"), 4096]))
    assert global_accesses(ptx) == {("ld", "v4.b32"), ("st", "v4.b32")}
    assert ptx.count("ld.global") == ptx.count("st.global") == 4


@pytest.mark.parametrize("length", [4096, 16384])
def test_costly_functions_in_a_row_spill_no_registers(length):
    def total(x, y):
        return F.sum(F.logaddexp(x, y), axis=1), F.softmax(F.sin(x))

    ptxas.assert_accepted(ptx_of(total, *[TensorType("bfloat16", [Dim("rows"), length])] * 2))
