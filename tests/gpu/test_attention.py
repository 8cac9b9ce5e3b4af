"""Attention on a simulated GPU, against the CPU."""

import numpy as np
import pytest

from stagec import Accelerator, BufferType, TensorType, compilation
from stagec import functional as F
from tests.gpu.harness import GPU, assert_same, compare, gpus_under_test
from tests.helpers import sample, spec_of

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def operands(queries, keys, head=32, value=None, heads=(2, 2), batch=1, dtype="float32"):
    return (
        sample(batch, heads[0], queries, head, dtype=dtype, seed=1),
        sample(batch, heads[1], keys, head, dtype=dtype, seed=2),
        sample(batch, heads[1], keys, value or head, dtype=dtype, seed=3),
    )


def causal(q, k, v):
    return F.attention(q, k, v, causal=True)


def cached(q, k, v, filled):
    return F.attention(q, k, v, causal=True, kv_length=filled)


def poison(filled, *caches):
    for cache in caches:
        for row, length in enumerate(np.broadcast_to(filled, len(cache))):
            cache[row, :, length:] = np.nan


def ptx_of(function, *arrays):
    gpu = Accelerator(0, arch="sm_90")
    specs = [TensorType(x.dtype, x.shape, gpu) for x in arrays]
    return compilation.compile(function)(*specs).assembly()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("queries", [3, 70])
def test_only_the_filled_part_of_a_cache_is_read(queries, dtype):
    q, k, v = operands(queries, 300, heads=(4, 2), batch=3, dtype=dtype)
    filled = np.int32([0, 65, 300])
    poison(filled, k, v)
    (result,) = compare(cached, q, k, v, filled)
    assert np.isfinite(result.astype(float)).all()


@pytest.mark.parametrize("queries", [2, 37])
@pytest.mark.parametrize(
    ("head", "value", "dtype"),
    [
        (1, 1, "float32"),
        (7, 27, "float16"),
        (80, 80, "bfloat16"),
        (256, 256, "bfloat16"),
        (200, 130, "float32"),
        (300, 70, "float64"),
    ],
)
def test_any_head_size(head, value, dtype, queries):
    compare(causal, *operands(queries, 70, head, value, heads=(4, 1), dtype=dtype))


@pytest.mark.parametrize(("head", "dtype"), [(64, "float16"), (112, "bfloat16"), (48, "float32")])
def test_the_tall_tiles_of_a_grid_that_fills_the_gpu(head, dtype):
    with gpus_under_test(multiprocessors=1):
        compare(cached, *operands(130, 150, head, dtype=dtype), np.int32(141))


@pytest.mark.quick
@pytest.mark.parametrize(("queries", "dtype"), [(1, "float32"), (20, "bfloat16")])
def test_causal_attention_with_grouped_heads(queries, dtype):
    compare(causal, *operands(queries, 200, 16, heads=(2, 1), dtype=dtype))


@pytest.mark.parametrize("head", [16, "d"])
def test_one_binary_serves_every_size(head):
    q, kv = TensorType("float32", ["b", 2, "n", head]), TensorType("float32", ["b", 1, "m", head])
    on_gpu = [TensorType(x.dtype, x.shape, GPU) for x in (q, kv, kv)]
    run, oracle = (compilation.compile(causal)(*specs) for specs in (on_gpu, (q, kv, kv)))
    sizes = [(1, 1, 333), (2, 4, 3), (1, 5, 70), (1, 0, 9), (1, 2, 0), (1, 9, 0), (0, 3, 3)]
    for batch, queries, keys in sizes:
        size = 16 if head == 16 else 20 * queries + 1
        arrays = operands(queries, keys, size, heads=(2, 1), batch=batch)
        assert_same(run(*arrays).to_numpy(), oracle(*arrays).to_numpy())


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (1, 0), (9, 0)])
def test_static_empty_sizes(queries, keys):
    compare(causal, *operands(queries, keys))


@pytest.mark.parametrize(("queries", "dtype"), [(2, "bfloat16"), (67, "float16"), (9, "float32")])
def test_masks_give_zeros_for_hidden_rows(queries, dtype):
    def both(q, k, v, keep):
        added = F.where(keep, 0.0, -np.inf)
        return F.attention(q, k, v, mask=keep), F.attention(q, k, v, mask=added, scale=0.3)

    keep = sample(2, queries, 210) > 0
    keep[:, 0], keep[..., 64:128] = False, False
    for result in compare(both, *operands(queries, 210, 64, dtype=dtype), keep):
        assert not result[:, :, 0].any()


@pytest.mark.parametrize(("queries", "fill"), [(1, -1e9), (9, -1e9), (70, -np.inf), (9, -3.0)])
def test_blocks_that_a_mask_hides_count_as_they_would_by_hand(queries, fill):
    def attend(q, k, v, keep):
        return F.softmax(F.where(keep, q @ k.mT, fill)) @ v

    q, k, v = sample(queries, 8), sample(500, 8), sample(500, 12)
    keep = np.tri(queries, 500, 140, bool)
    keep[:, :128], keep[1:2] = False, False
    k[300], v[400, 3] = np.nan, np.inf
    compare(attend, q, k, v, keep)


@pytest.mark.parametrize("queries", [1, 40])
def test_steps_by_hand_on_keys_that_lie_transposed(queries):
    def attend(q, keys, v, bias):
        return F.softmax(F.tanh(q @ keys / 30) * 30 + bias) @ v

    bias = sample(3, queries, 201)
    bias[1, 0], bias[2, 0, 5] = -np.inf, np.nan
    compare(attend, sample(3, queries, 16), sample(3, 16, 201), sample(201, 24), bias)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("skipped", "dtype"), [(0, "float32"), (1, "bfloat16")])
def test_views_of_a_buffer_and_a_fused_epilogue(skipped, queries, dtype):
    def attend(q, cache, filled, gate):
        k, v = (F.permute_dims(cache[i, :, :, :, skipped:], (0, 2, 1, 3)) for i in range(2))
        heads = F.permute_dims(cached(q, k, v, filled), (0, 2, 1, 3))
        return F.reshape(heads, gate.shape) * gate

    q, cache = (
        sample(1, 4, queries, 32, dtype=dtype),
        sample(2, 1, 260, 2, 32 + skipped, dtype=dtype),
    )
    cache[:, :, 200:] = np.nan
    arrays = q, cache, np.int32(200), sample(1, queries, 128, dtype=dtype)
    specs = [spec_of(x) for x in arrays]
    specs[1] = BufferType(dtype, cache.shape)
    compare(attend, *arrays, specs=specs)


def test_tensor_cores_serve_only_results_of_16_bits():
    def widened(*arrays):
        return causal(*(F.astype(x, "float32") for x in arrays))

    arrays = operands(16, 16, 16, dtype="bfloat16")
    ptx = ptx_of(causal, *arrays)
    assert all(name in ptx for name in ("mma.sync", "ldmatrix", "cp.async"))
    assert "mma.sync" not in ptx_of(widened, *arrays)
