"""Running totals and scatters, which tasks share without changing what any element sees."""

import numpy as np
import pytest

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.codegen.cpu.host import module as host
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.runtime.target import host_target
from tests.kernels.harness import Compiled, assert_close, normal


def indices(below, *shape):
    return np.random.default_rng(shape).integers(-below, below, shape)


@pytest.mark.parametrize(
    ("shape", "axis", "level"),
    [
        ((3, 37), 1, "avx512"),
        ((70_001,), 0, "neon"),
        ((20_003, 5), 0, "avx2"),
        ((2, 41, 3, 35), 1, "baseline"),
        ((9, 3), 1, None),
    ],
)
def test_running_totals(shape, axis, level):
    def totals(x, whole):
        return F.cumulative_sum(x, axis=axis), emit(ops.Scan("max", axis), whole)

    x, whole = normal(*shape), indices(10**6, *shape).astype(np.int32)
    sums, peaks = Compiled(totals, shape, TensorType("int32", shape), level=level)(x, whole)
    assert_close(sums, np.cumsum(x, axis, np.float64))
    np.testing.assert_array_equal(peaks, np.maximum.accumulate(whole, axis))


def test_a_running_total_of_any_length_keeps_infinity_in_its_place():
    run = Compiled(F.cumulative_sum, (Dim("n"),))
    for length in (0, 1, 9, 16_384, 50_001):
        x = normal(length)
        x[length * 2 // 3 :: 7] = np.inf
        assert_close(run(x)[0], np.cumsum(x, dtype=np.float64))


def test_neighbors_do_not_overflow_where_the_running_total_does_not():
    x = np.float32([1e-30, 1e30, 1e30, 1e-30] * 4)
    (products,) = Compiled(F.cumulative_prod, x.shape)(x)
    np.testing.assert_allclose(products, np.cumprod(x, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [
        ((300, 150), (300, 200), 1),
        ((150, 301), (200, 301), 0),
        ((150, 301), (200, 1), 0),
        ((3, 50, 7, 33), (3, 90, 1, 1), 1),
        ((1, 40), (5, 30), 1),
    ],
)
def test_the_updates_of_a_place_apply_in_their_order(shape, picks, axis):
    def scatters(x, i, updates):
        return F.scatter(x, i, updates, axis), F.scatter(x, i, updates, axis, reduce="add")

    x, i = normal(*shape), indices(shape[axis], *picks)
    updates = normal(*np.broadcast_shapes(picks, (*shape[:axis], 1, *shape[axis + 1 :])))
    run = Compiled(scatters, shape, TensorType("int64", picks), updates.shape)
    where = list(np.indices(shape, sparse=True))
    where[axis] = i
    last, sums = x.copy(), x.copy()
    last[tuple(where)] = updates
    np.add.at(sums, tuple(where), updates)
    for result, expected in zip(run(x, i, updates), (last, sums), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("function", "shape", "heavy"),
    [
        (F.sort, (10**6,), [ops.SortBlocks, ops.MergeBlocks]),
        (lambda x: F.top_k(x, 50)[1], (3, 10**6), [ops.SortBlocks]),
        (F.cumulative_sum, (1 << 21,), [ops.ScanBlocks]),
        (lambda x: F.cumulative_sum(x, axis=0), (1000, 1024), [ops.Scan]),
        (lambda x: F.scatter(x, F.astype(x, "int32"), x, axis=1), (1000, 1000), [ops.Scatter]),
    ],
)
def test_there_are_tasks_for_64_threads(function, shape, heavy, monkeypatch):
    emit_kernel, tasks = host.emit_kernel, {}

    def recording(unit, name, graph, *rest):
        kernel = emit_kernel(unit, name, graph, *rest)
        tasks[type(graph.nodes[-1].op)] = kernel.tasks
        return kernel

    monkeypatch.setattr(host, "emit_kernel", recording)
    staged = compilation.stage(function)(TensorType("float32", shape))
    driver.lower_to(staged._program, "codegen", host_target().with_vectors_of("avx2"))
    assert min(tasks[op] for op in heavy) >= 64


@pytest.mark.parametrize(
    ("shape", "picks", "axis", "dtype"),
    [((70, 37), (70, 300), 1, "float32"), ((2, 9, 35), (2, 300, 1), 1, "float16")],
)
def test_the_wide_totals_of_short_rows_stay_in_one_kernel(shape, picks, axis, dtype):
    def summed(x, i, updates):
        return F.scatter(x, i, updates, axis, reduce="add")

    x, i = normal(*shape, dtype=dtype), indices(shape[axis], *picks)
    updates = normal(*picks[: axis + 1], *shape[axis + 1 :], dtype=dtype)
    run = Compiled(summed, *(TensorType(a.dtype, ("n", *a.shape[1:])) for a in (x, i, updates)))
    where, sums = list(np.indices(shape, sparse=True)), x.astype(np.float64)
    where[axis] = i
    np.add.at(sums, tuple(where), updates)
    np.testing.assert_array_equal(run(x, i, updates)[0], sums.astype(np.float32).astype(dtype))
    assert not run.is_on_cpu or run.executable.stats.kernels == 1
