"""Layout chains, reductions, scans and sorts, across vector tails and task boundaries."""

import numpy as np
import pytest

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.compiler.lowering.machine import assembly_of
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, normal, softmax

levels = pytest.mark.parametrize("level", VECTOR_LEVELS)
SHAPES = [(1, 1), (3, 7), (5, 33), (260, 131), (2, 70001), (9001, 3)]


def compare(program, level, shapes=SHAPES):
    run = Compiled(lambda x: program(F, x), ["m", "n"], level=level)
    for shape in shapes:
        x = normal(*shape)
        for actual, expected in zip(run(x), program(np, x.astype(float)), strict=True):
            assert_close(actual, np.asarray(expected, float), 1e-5)


@levels
def test_layout_chains(level):
    def chains(xp, x):
        return (
            x.T + 1,
            x[::-1, ::-1],
            x[1:, ::3] * x[:-1, ::-3],
            xp.concat([x, -x[:, 1:], x[:, :1]], axis=1),
            xp.concat([x, x * 2], axis=0),
            xp.pad(x, ((1, 0), (2, 3))),
            xp.reshape(x.T, (-1,)),
        )

    compare(chains, level, [*SHAPES, (0, 4), (4, 0)])


@levels
def test_reductions_and_scans(level):
    def folds(xp, x):
        along = [f(x + 1, axis=a) for f in (xp.sum, xp.max, xp.cumulative_sum) for a in (0, 1)]
        return (*along, xp.sum(x * x), xp.argmin(x, axis=1), x - xp.mean(x, axis=0))

    compare(folds, level)


@levels
def test_row_kernels(level):
    def rows(x):
        return F.softmax(x), F.softmax(x, axis=0), F.layer_norm(F.tanh(x))

    run = Compiled(rows, ["m", "n"], level=level)
    assert run.executable.stats.kernels == 3
    for shape in SHAPES:
        x = normal(*shape)
        wide, y = x.astype(float), np.tanh(x.astype(float))
        normed = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
        for actual, expected in zip(run(x), [softmax(wide), softmax(wide, 0), normed], strict=True):
            assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(
    "part",
    [
        lambda xp, x, y: xp.pad(y[:, 1:], ((0, 0), (1, 0))),
        lambda xp, x, y: xp.concat([y[:, :32], x[:, 32:]], axis=1),
    ],
    ids=["pad", "concat"],
)
def test_a_costly_row_that_a_reduction_reads_in_part_is_whole_afterwards(part):
    def scaled(xp, x):
        y = xp.tanh(x) + xp.exp(x)
        return y * xp.sum(part(xp, x, y), axis=1, keepdims=True)

    x = normal(3, 40)
    (result,) = Compiled(lambda x: scaled(F, x), x.shape)(x)
    assert_close(result, scaled(np, x.astype(float)))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [["a", "b", "c"], (70, 9, 131)], ids=["symbolic", "fixed"])
def test_permutes_are_transposed_in_tiles(dtype, shape):
    def permutes(xp, x):
        turned = xp.permute_dims(x, (2, 0, 1))
        return turned, xp.permute_dims(x, (2, 1, 0)), turned * turned[0], -x[:, 0, 1:].T

    run = Compiled(lambda x: permutes(F, x), TensorType(dtype, shape))
    if run.is_on_cpu:
        assert f"transpose_{np.dtype(dtype).itemsize * 8}" in assembly_of(run.executable)
    symbolic = [(70, 9, 131), (1, 1, 1), (3, 1700, 2), (2, 1, 5000), (0, 3, 4)]
    for sizes in symbolic if "a" in shape else [shape]:
        x = (normal(*sizes) * 3).astype(dtype)
        for actual, expected in zip(run(x), permutes(np, x), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("shape", [(2, 70001), (50021, 3), (1031, 300), (3, 211, 257)])
def test_long_reductions_with_few_rows_are_split(shape):
    def folds(xp, x):
        along = [f(x, axis=a) for f in (xp.sum, xp.max, xp.argmin) for a in range(len(shape))]
        return (*along, xp.sum(x), xp.var(x, axis=0), x - xp.mean(x), xp.sum(x > 0, axis=(0, -1)))

    x = normal(*shape) + 1
    run = Compiled(lambda x: folds(F, x), shape)
    if run.is_on_cpu:
        staged = compilation.stage(lambda x: folds(F, x))(x)
        assert "partial_reduce" in lower_to(staged._program, "decompose")
    for actual, expected in zip(run(x), folds(np, x.astype(float)), strict=True):
        assert_close(actual, np.asarray(expected, float))


def test_costly_chains_cover_every_tail():
    compare(lambda xp, x: (xp.tanh(x) * xp.exp(-xp.abs(x)), xp.tanh(x[:, 1:])), "avx2")


def test_a_nan_anywhere_wins_an_extreme():
    run = Compiled(lambda x: (F.max(x, axis=1), F.min(x, axis=0), F.max(x)), ["n", "n"])
    x = normal(75, 75)
    np.fill_diagonal(x, np.nan)
    assert all(np.isnan(result).all() for result in run(x))


def test_softmax_keeps_subnormal_results():
    x = np.float32([[0, -20, -87, -90, -100, -103, -104, -106, -1e30, -np.inf]])
    (result,) = Compiled(F.softmax, x.shape)(x)
    np.testing.assert_allclose(result, softmax(x.astype(float)), rtol=3e-7, atol=2.0**-150)


def test_nested_reductions_read_no_row_of_an_empty_axis():
    run = Compiled(lambda x: F.sum(F.sum(x, axis=1) ** 2), [Dim("rows", max=1), 40])
    assert [run(np.ones((rows, 40), np.float32))[0] for rows in (0, 1)] == [0, 1600]


def test_sorts_are_stable_and_put_nan_last():
    x = np.round(normal(5, 300) * 3)
    x[:, ::50], x[:, 1::50] = np.nan, -0.0
    up, (_, top) = compilation.compile(lambda x: (F.argsort(x), F.top_k(x, 9)))(x)(x)
    np.testing.assert_array_equal(up, np.argsort(x, kind="stable"))
    largest_first = np.argsort(-np.nan_to_num(x, nan=99), kind="stable")
    np.testing.assert_array_equal(top, largest_first[:, :9])


def test_indices_pass_two_to_the_31():
    def far_end(x):
        spread = F.broadcast_to(x, (2**16 + 1, 2**15))
        return F.sum(F.astype(spread, "int64")), F.reshape(spread, (-1,))[2**31 + 5]

    x = (np.arange(2**15) % 100).astype(np.int8)
    total, element = Compiled(far_end, TensorType("int8", x.shape))(x)
    assert (total, element) == (int(x.sum()) * (2**16 + 1), 5)


def test_a_statistic_waits_for_each_reduction_behind_it():
    def statistics(xp, x):
        peak = xp.reshape(xp.max(x), (1, 1))
        return (
            xp.mean(x, keepdims=True) + peak,
            x - (xp.sum(x * x, keepdims=True) + xp.broadcast_to(xp.min(x), (1, 1)) * 2),
        )

    x = normal(3, 7)
    results = Compiled(lambda x: statistics(F, x), x.shape)(x)
    for actual, expected in zip(results, statistics(np, x.astype(float)), strict=True):
        assert_close(actual, expected)


def test_a_transpose_larger_than_the_caches():
    x = normal(2051, 1543)
    for shape in (x.shape, ["m", "n"]):
        np.testing.assert_array_equal(Compiled(lambda x: x.T, shape)(x)[0], x.T)


@levels
def test_wide_padded_loads_in_several_branches(level):
    x = np.arange(130.0)
    run = Compiled(lambda x: F.softmax(F.pad(x, (1, 1))), TensorType("float64", ["n"]), level=level)
    assert_close(run(x)[0], softmax(np.pad(x, (1, 1))))
