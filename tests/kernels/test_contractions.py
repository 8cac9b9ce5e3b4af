"""Matmul, convolution and attention, across their blocks, tiles and ragged edges."""

import jax
import ml_dtypes
import numpy as np
import pytest

from stagec import Dim, TensorType
from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, normal, softmax

levels = pytest.mark.parametrize("level", VECTOR_LEVELS)


def weight(name, array):
    return F.constant_external(name, TensorType(array.dtype, array.shape))


@levels
def test_matmul_of_any_size(level):
    run = Compiled(lambda a, b: a @ b, ["m", "k"], ["k", "n"], level=level)
    sizes = [(m, 9, 70) for m in range(15)] + [(150, 390, 17), (7, 0, 5), (3, 5, 0), (301, 3, 261)]
    for m, k, n in sizes:
        a, b = normal(m, k), normal(k, n)
        assert_close(run(a, b)[0], a.astype(float) @ b)


@levels
def test_packed_matmul_with_an_epilogue(level):
    w, bias = normal(77, 401), normal(77)
    run = Compiled(
        lambda x, r: F.relu(x @ weight("w", w).T + weight("bias", bias)) + r,
        [2, "n", 401], [2, "n", 77], level=level, weights={"w": w, "bias": bias},
    )  # fmt: skip
    assert run.executable.stats.kernels == 1
    for n in (0, 1, 2, 5, 80):
        x, r = normal(2, n, 401), normal(2, n, 77)
        assert_close(run(x, r)[0], np.maximum(x.astype(float) @ w.T + bias, 0) + r)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_stay_narrow(dtype):
    w, x = normal(48, 64, dtype=dtype), normal(7, 48)
    run = Compiled(lambda x: x @ weight("w", w), x.shape, weights={"w": w})
    assert sum(item.nbytes for item in run.executable.program.stored) == w.nbytes
    assert_close(run(x)[0], x.astype(float) @ w.astype(float))


def test_operands_that_are_views_and_batches_that_broadcast():
    def products(xp, a, b):
        flipped = xp.flip(a, axis=-2)
        return a.mT @ a, flipped @ b, b.mT[:, ::2] @ a.mT, (a[0] @ b).mT, a @ b[..., :1]

    a, b = normal(3, 1, 13, 19), normal(2, 19, 21)
    results = Compiled(lambda a, b: products(F, a, b), a.shape, b.shape)(a, b)
    for actual, expected in zip(results, products(np, a.astype(float), b), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "float64"])
def test_matmul_of_other_dtypes(dtype):
    a, b = ((np.abs(normal(*shape)) * 30).astype(dtype) for shape in [(9, 40), (40, 21)])
    (actual,) = Compiled(F.matmul, TensorType(dtype, a.shape), TensorType(dtype, b.shape))(a, b)
    assert actual.dtype == dtype
    assert_close(actual, (a @ b).astype(float), 1e-14)


def test_a_very_deep_matmul_does_not_drift():
    a, b = np.full((2, 10**6), 0.1, np.float32), np.ones((10**6, 2), np.float32)
    assert_close(Compiled(F.matmul, a.shape, b.shape)(a, b)[0], np.full((2, 2), 1e5), 1e-5)


@pytest.mark.parametrize(
    ("channels", "filters", "window", "stride", "padding", "dilation", "groups"),
    [
        (3, 20, 7, 2, 3, 1, 1),
        (16, 70, 3, 1, 1, 1, 1),
        (64, 64, 3, 1, 1, 1, 1),
        (24, 8, 1, 1, 0, 1, 1),
        (24, 8, 1, 2, 0, 1, 1),
        (12, 18, 3, 1, 2, 2, 3),
        (10, 10, 3, 2, 1, 1, 10),
        (4, 8, 2, 1, 0, 1, 4),
    ],
)
def test_convolution(channels, filters, window, stride, padding, dilation, groups):
    w, bias = normal(filters, channels // groups, window, window), normal(filters)

    def layer(x):
        y = F.conv2d(x, weight("w", w), weight("bias", bias), stride, padding, dilation, groups)
        return F.relu(y)

    for shape in (["n", channels, "h", "w"], [2, channels, 15, 12]):
        x = normal(2, channels, 15, 12)
        expected = jax.lax.conv_general_dilated(
            x, w, (stride,) * 2, [(padding,) * 2] * 2, None, (dilation,) * 2, None, groups
        )
        (actual,) = Compiled(layer, shape, weights={"w": w, "bias": bias})(x)
        assert_close(actual, np.maximum(np.asarray(expected) + bias[:, None, None], 0))


def reference_attention(q, k, v, keep):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(keep, q @ np.nan_to_num(k).mT / np.sqrt(q.shape[-1]), -np.inf)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(softmax(scores)) @ np.nan_to_num(v)


@levels
def test_attention_reads_only_the_filled_part_of_a_cache(level):
    run = Compiled(
        lambda q, k, v, filled: F.attention(q, k, v, causal=True, kv_length=filled),
        [2, 4, "n", 20], [2, 2, 300, 20], [2, 2, 300, 27], TensorType("int32", [2]), level=level,
    )  # fmt: skip
    for n, filled in [(1, [1, 300]), (3, [0, 129]), (4, [2, 128]), (150, [150, 277])]:
        q, k, v = normal(2, 4, n, 20), normal(2, 2, 300, 20), normal(2, 2, 300, 27)
        for row, length in enumerate(filled):
            k[row, :, length:] = v[row, :, length:] = np.nan
        keep = np.stack([np.tri(n, 300, length - n, bool) for length in filled])[:, None]
        assert_close(run(q, k, v, np.int32(filled))[0], reference_attention(q, k, v, keep))


def test_attention_with_masks_gives_zeros_for_hidden_rows():
    def both(q, k, v, keep):
        added = F.where(keep, 0.0, -np.inf)
        return F.attention(q, k, v, mask=keep), F.attention(q, k, v, mask=added)

    cache = [1, 2, "m", 32]
    run = Compiled(both, [1, 2, "n", 32], cache, cache, TensorType("bool", ["n", "m"]))
    for n, m in [(2, 5), (9, 140), (5, 0)]:
        q, k, v, keep = (
            normal(1, 2, n, 32),
            normal(1, 2, m, 32),
            -normal(1, 2, m, 32),
            normal(n, m) > 0,
        )
        keep[0] = False
        for actual in run(q, k, v, keep):
            assert_close(actual, reference_attention(q, k, v, keep))


def test_hand_composed_attention_is_one_kernel_without_a_score_matrix():
    def attend(xp, q, k, v, bias):
        scores = xp.tanh(q @ k.mT / 30) * 30 + bias
        powers = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        return (powers / xp.sum(powers, axis=-1, keepdims=True)) @ v

    arrays = normal(3, 200, 16), normal(3, 201, 16), normal(3, 201, 24), normal(200, 201)
    arrays[3][7] = -np.inf  # Composed by hand, a hidden row is NaN.
    run = Compiled(lambda *xs: attend(F, *xs), *(array.shape for array in arrays))
    assert run.executable.stats.kernels == 1
    assert run.executable.plan({}).arena_bytes == 0
    with np.errstate(invalid="ignore"):
        assert_close(run(*arrays)[0], attend(np, *(x.astype(float) for x in arrays)), 5e-6)


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -3.0])
def test_blocks_that_a_mask_hides_count_as_they_would_by_hand(fill):
    def attend(xp, q, k, v, keep):
        scores = xp.where(keep, q @ k.mT, fill)
        return (F.softmax if xp is F else softmax)(scores) @ v

    keep_type = TensorType("bool", ["n", 500])
    run = Compiled(lambda *xs: attend(F, *xs), ["n", 8], [500, 8], [500, 12], keep_type)
    for n in (1, 9):
        q, k, v, keep = normal(n, 8), normal(500, 8), normal(500, 12), np.tri(n, 500, 140, bool)
        keep[:, :128] = False
        k[300], v[400, 3] = np.nan, np.inf
        with np.errstate(invalid="ignore"):
            assert_close(run(q, k, v, keep)[0], attend(np, q.astype(float), k, v, keep))


def direct_convolution(x, w):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,ocij->nohw", windows, w)


@levels
def test_winograd_convolution_keeps_accuracy_and_infinities(level):
    w = normal(141, 35, 3, 3)
    shape = ["n", 35, "h", "w"]
    run = Compiled(
        lambda x: F.conv2d(x, weight("w", w), padding=1), shape, level=level, weights={"w": w}
    )
    if run.is_on_cpu:
        assert sum(item.nbytes for item in run.executable.program.stored) >= w.nbytes * 16 / 9
    for size in [(1, 1, 1), (2, 13, 18), (0, 4, 4)]:
        x = normal(size[0], 35, *size[1:])
        assert_close(run(x)[0], direct_convolution(x, w))
    x = normal(1, 35, 9, 8)
    x[0, 3, 2, 2], x[0, 34, 8, 7] = np.inf, np.nan
    assert_close(run(x)[0], direct_convolution(x, w))


@levels
def test_few_rows_read_a_matrix_in_either_order(level):
    def products(a, b, c):
        return a @ b, a @ c.T, a[:1] @ F.astype(F.astype(c, "float64"), "float32").T

    run = Compiled(products, ["m", "k"], ["k", "n"], ["n", "k"], level=level)
    for m, k, n in [(1, 2051, 6), (8, 37, 2101), (9, 4, 3), (2, 0, 4)]:
        a, b, c = normal(m, k), normal(k, n), -normal(n, k)
        wide = a.astype(float)
        for actual, expected in zip(
            run(a, b, c), [wide @ b, wide @ c.T, wide[:1] @ c.T], strict=True
        ):
            assert_close(actual, expected)


@levels
def test_a_product_that_the_tiles_store_themselves(level):
    run = Compiled(F.matmul, [2, "m", 19], [2, 19, 384], level=level)
    for m in (11, 15, 601):
        a, b = normal(2, m, 19), normal(2, 19, 384)
        assert_close(run(a, b)[0], a.astype(float) @ b)


def test_few_rows_that_join_axes_lose_no_term_between_blocks():
    x, y = normal(2, 60, 7), normal(420, 33)
    run = Compiled(lambda x, y: F.reshape(x[:, ::-1], (2, 420)) @ y, x.shape, y.shape)
    assert_close(run(x, y)[0], x[:, ::-1].reshape(2, 420).astype(float) @ y)


@levels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("depth", [2, 5, 9])
def test_a_padded_operand_with_short_rows_is_not_read_past_its_end(level, dtype, depth):
    """A whole register of such a row's vector is masked off."""
    x, matrix = normal(64, 7, depth, dtype=dtype), normal(depth + 1, 12, dtype=dtype)
    spec = TensorType(dtype, [64, Dim("n", max=7), depth])
    run = Compiled(lambda x: F.pad(x, (1, 0), constant_values=1) @ matrix, spec, level=level)
    assert_close(run(x)[0], np.pad(x, (1, 0), constant_values=1).astype(float) @ matrix)


@pytest.mark.cpu_only
def test_packing_a_transposed_weight_makes_no_second_copy_of_it():
    w = normal(1001, 300)
    run = Compiled(lambda x: x @ weight("w", w).T, [1, 300], weights={"w": w})
    assert max(run.executable.program.lay_out(max)[1]) < w.nbytes // 8
    assert_close(run(normal(1, 300))[0], normal(1, 300).astype(float) @ w.T)
