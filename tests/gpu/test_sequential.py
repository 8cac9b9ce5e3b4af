"""Scans, sorts and scatters on a simulated GPU, against the CPU."""

import numpy as np
import pytest

from stagec import BufferType, DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler.codegen.gpu import sort
from stagec.errors import StagecError
from tests.gpu.harness import GPU, compare
from tests.helpers import sample, spec_of

DTYPES = ["bool", "int8", "uint32", "uint64", "bfloat16", "float32", "float64"]


def on_gpu(function, *types):
    return compilation.compile(function)(*(TensorType(*type, GPU) for type in types))


def with_extremes(*shape, dtype):
    x, kind = sample(*shape, dtype=dtype), DType[dtype]
    extremes = (
        [np.nan, -0.0, 0.0, np.inf, -np.inf] if kind.is_float else [kind.lowest, kind.highest]
    )
    for offset, extreme in enumerate(extremes):
        x.reshape(-1)[offset::11] = extreme
    return x


@pytest.mark.quick
def test_one_scan_serves_every_length():
    run = on_gpu(lambda x: F.cumulative_sum(x, axis=1), ("int64", ["rows", "n"]))
    for shape in [(3, 1), (2, 1025), (2, 13001), (0, 5), (2, 0)]:
        x = sample(*shape, dtype="int64")
        np.testing.assert_array_equal(run(x).to_numpy(), np.cumsum(x, 1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scans_of_each_kind_of_dtype(dtype):
    def scans(x):
        return [scan(x, axis=i) for scan in (F.cumulative_sum, F.cumulative_prod) for i in (0, 1)]

    compare(scans, sample(5, 1100, dtype=dtype))


@pytest.mark.parametrize(("shape", "axis"), [((50257,), 0), ((9000, 3), 0), ((2, 35, 2050), 1)])
def test_long_sums_do_not_drift(shape, axis):
    compare(lambda x: F.cumulative_sum(x + 1, axis=axis), sample(*shape), tolerance=2e-7)


def test_a_product_that_is_zero_stays_zero():
    x = np.float32([0, *[1e30] * 99])
    assert not compare(F.cumulative_prod, x)[0].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts_are_stable(dtype):
    def sorts(x):
        return F.argsort(x), F.argsort(x, axis=0, descending=True)

    compare(sorts, with_extremes(5, 1100, dtype=dtype))


@pytest.mark.parametrize("length", [1, 2, 100, 1024, 8193])
def test_sorts_and_top_k_of_any_length(length):
    def sorts(x):
        return F.sort(x), F.top_k(x, min(length, 50)), F.top_k(x, min(length, 1500))

    compare(sorts, np.round(sample(1 + (length < 2000), length), 2), tolerance=0)


def test_top_k_of_a_vocabulary():
    compare(lambda x: F.top_k(x, 40), sample(50257, dtype="float16"), tolerance=0)


@pytest.mark.parametrize("merges", [2, 5])
def test_one_sort_serves_every_length(merges, monkeypatch):
    monkeypatch.setattr(sort, "_MOST_MERGES", merges)
    monkeypatch.setattr(sort, "_LONGEST_RUN", 16)
    run = on_gpu(
        lambda x, like: (F.argsort(x), F.top_k(x, like.shape[0])[1]),
        ("int32", [merges, "n"]),
        ("int32", ["k"]),
    )
    for length, k in [(0, 0), (1, 1), (16, 3), (17, 17), (129, 0), (1025, 20), (3000, 200)]:
        x = sample(merges, length, dtype="int32")
        ascending, top = run(x, np.zeros(k, np.int32))
        np.testing.assert_array_equal(ascending.to_numpy(), np.argsort(x, kind="stable"))
        np.testing.assert_array_equal(top.to_numpy(), np.argsort(-x, kind="stable")[:, :k])


@pytest.mark.quick
def test_repeated_indices_combine_in_their_order():
    def scatters(x, indices, updates):
        return [F.scatter(x, indices, updates, reduce=mode) for mode in (None, "add")]

    compare(scatters, sample(10, 3), sample(400, 3, dtype="int32"), sample(400, 3), tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scatters_of_each_kind_of_dtype(dtype):
    modes = [None, "max", "min", *([] if dtype == "bool" else ["add", "multiply"])]

    def scatters(x, indices, updates):
        return [F.scatter(x, indices, updates, axis=1, reduce=mode) for mode in modes]

    x, updates = with_extremes(3, 11, dtype=dtype), sample(3, 20, dtype=dtype)
    compare(scatters, x, sample(3, 20, dtype="int8"), updates, tolerance=0)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("picks", [0, 1, 30])
def test_assigning_rows_through_two_index_tensors(picks, symbolic):
    def assign(x, i, j, rows):
        x[:, i, j] = rows

    i, j = (sample(picks, dtype="int64", seed=seed) for seed in range(2))
    arrays = sample(2, 10, 11, 5), i, j, sample(2, picks, 5)
    buffer, *others = (spec_of(x, symbolic) for x in arrays)
    compare(assign, *arrays, specs=[BufferType(buffer.dtype, buffer.shape), *others])


def test_a_scatter_out_of_range_is_refused():
    run = on_gpu(F.scatter, ("float32", [4]), ("int32", [2]), ("float32", [2]))
    with pytest.raises(StagecError, match="400"):
        run(sample(4), np.int32([1, 400]), sample(2))
