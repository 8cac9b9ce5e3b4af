"""Attention with a few queries over a cache: ragged lengths, grouped heads and narrow dtypes."""

import numpy as np
import pytest

from stagec import BufferType, DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.runtime.target import VECTOR_LEVELS, named_target
from stagec.support import config
from tests.kernels.assembly import inner_loops
from tests.kernels.harness import Compiled, assert_close, normal

LENGTHS = TensorType("int64", ["batch"])


def reference(q, k, v, lengths):
    """Causal attention in float64, one query at a time."""
    k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for row, head, query in np.ndindex(q.shape[:3]):
        if (seen := lengths[row] - (q.shape[2] - 1 - query)) > 0:
            scores = k[row, head, :seen] @ q[row, head, query] / np.sqrt(q.shape[3])
            weights = np.exp(scores - scores.max())
            result[row, head, query] = weights @ v[row, head, :seen] / weights.sum()
    return result


def attend(q, k, v, lengths):
    return F.attention(q, k, v, causal=True, kv_length=lengths)


def filled(lengths, *shape, dtype=np.float32):
    """A cache whose unfilled part is NaN."""
    cache = normal(len(lengths), *shape, dtype=dtype)
    for row, length in zip(cache, lengths, strict=True):
        row[:, length:] = np.nan
    return cache


@pytest.fixture(scope="module")
def ragged():
    caches = [TensorType("float16", ["batch", 2, "capacity", size]) for size in (12, 20)]
    return Compiled(attend, ["batch", 10, "queries", 12], *caches, LENGTHS)


@pytest.mark.parametrize("queries", [1, 3, 5])
def test_each_row_reads_only_its_length(ragged, queries):
    lengths = np.array([0, 1, 2, 128, 129, 2050, 2201])
    q = normal(len(lengths), 10, queries, 12)
    k, v = (filled(lengths, 2, 2201, size, dtype=np.float16) for size in (12, 20))
    assert_close(ragged(q, k, v, lengths)[0], reference(q, k, v, lengths))


@pytest.mark.cpu_only
def test_a_row_depends_on_no_batch_capacity_or_thread_count(ragged, monkeypatch):
    lengths = np.array([300, *range(70)])
    q, k, v = normal(71, 10, 1, 12), normal(71, 2, 310, 12), normal(71, 2, 310, 20)
    results = set()
    for threads, rows, capacity in [(1, 71, 310), (1, 1, 300), (3, 2, 310), (64, 40, 300)]:
        monkeypatch.setattr(config, "threads_for_a_run", lambda count=threads: count)
        caches = [x[:rows, :, :capacity].astype(np.float16) for x in (k, v)]
        results.add(ragged(q[:rows], *caches, lengths[:rows])[0][0].tobytes())
    assert len(results) == 1


def attend_to_slots(q, k, k_scales, v, v_scales, slots, lengths):
    k, v = (F.astype(x[slots], "float32") * s[slots] for x, s in ((k, k_scales), (v, v_scales)))
    for _ in range(8):  # Work on the queries must not crowd the cache's ops out of the kernel.
        q = F.clip(q, -9, 9) + 0.0
    return attend(q, k, v, lengths)


def test_scaled_int8_rows_are_picked_and_widened_in_the_kernel():
    codes, scales = BufferType("int8", [3, 1, 200, 16]), BufferType("float32", [3, 1, 200, 1])
    run = Compiled(attend_to_slots, ["batch", 3, 1, 16], *[codes, scales] * 2, LENGTHS, LENGTHS)
    q, slots, lengths = normal(2, 3, 1, 16), np.array([2, 0]), np.array([200, 7])
    k = (normal(*codes.shape) * 30).astype(np.int8)
    v, k_scales = ~k, np.abs(normal(*scales.shape)) / 50
    expected = reference(q, (k * k_scales)[slots], (v * (1 - k_scales))[slots], lengths)
    assert_close(run(q, k, k_scales, v, 1 - k_scales, slots, lengths)[0], expected)
    if run.is_on_cpu:
        assert run.executable.plan({"batch": 2}).arena_bytes < k[0].nbytes


@pytest.mark.parametrize(
    "shape",
    [
        (2, 2, 150, 1),
        *(pytest.param(x, marks=pytest.mark.sweep) for x in [(2, 1, 20), (150, 20), ()]),
    ],
)
def test_scales_may_vary_along_any_axes_and_unfilled_ones_do_not_count(shape):
    def attend_to_codes(q, k, v, scales, lengths):
        return attend(q, *(scales * F.astype(x, "float32") for x in (k, v)), lengths)

    q, lengths = normal(2, 6, 2, 20), np.array([141, 3])
    k, scales = (normal(2, 2, 150, 20) * 30).astype(np.int8), np.full(shape, normal(*shape) / 50)
    if 150 in shape:
        scales[..., 141:, :] = np.nan
    codes = TensorType("int8", k.shape)
    run = Compiled(attend_to_codes, q.shape, codes, codes, shape, LENGTHS)
    assert_close(run(q, k, ~k, scales, lengths)[0], reference(q, k * scales, ~k * scales, lengths))


@pytest.mark.sweep
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize(
    ("group", "size", "dtype"),
    [
        (1, 64, "float32"),
        (2, 128, "bfloat16"),
        (3, 1, "float16"),
        (4, 40, "float64"),
        (7, 32, "int8"),
    ],
)
def test_every_tile(level, group, size, dtype):
    wide = "float64" if dtype == "float64" else "float32"
    cache, lengths = TensorType(dtype, ["batch", 2, 270, size]), np.array([270, 3, 131])
    q = normal(3, 2 * group, 2, size, dtype=wide)
    run = Compiled(
        attend, TensorType(wide, ["batch", *q.shape[1:]]), cache, cache, LENGTHS, level=level
    )
    k = (normal(3, 2, 270, size) * 2).astype(DType[dtype].dtype)
    assert_close(run(q, k, k[::-1], lengths)[0], reference(q, k, k[::-1], lengths))


@pytest.mark.any_host
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "group", [3, *(pytest.param(n, marks=pytest.mark.sweep) for n in (1, 2, 4))]
)
def test_the_sums_stay_in_registers(group):
    cache = TensorType("float16", [1, 2, 480, 64])
    staged = compilation.stage(F.attention)(
        TensorType("float32", [1, 2 * group, 1, 64]), cache, cache
    )
    assembly = driver.lower_to(staged._program, "assembly", named_target("x86-64-v3"))
    loops = [loop for loop in inner_loops(assembly) if loop.only_multiplies]
    assert loops
    assert not any(loop.stack_accesses for loop in loops)


def test_a_mask_for_each_head_may_hide_whole_segments():
    def masked(q, k, v, keep):
        return F.attention(q, k, v, keep)

    q, k, v = normal(1, 3, 1, 8), normal(1, 1, 400, 8), normal(1, 1, 400, 4)
    lengths = np.array([0, 5, 200])
    keep = np.arange(400) < lengths[:, None, None]
    run = Compiled(masked, q.shape, k.shape, v.shape, TensorType("bool", keep.shape))
    expected = reference(q.swapaxes(0, 1), k.repeat(3, 0), v.repeat(3, 0), lengths)
    assert_close(run(q, k, v, keep)[0], expected.swapaxes(0, 1))


def joined(xp, a, b):
    return xp.concat([xp.broadcast_to(x, (1, 2, 9, 8)) for x in (a, b)], axis=1)


def padded(xp, a, _):
    return xp.pad(xp.broadcast_to(a, (1, 2, 9, 8)), [(0, 0), (1, 1), (0, 0), (0, 0)])


@pytest.mark.parametrize("heads", [joined, padded])
def test_heads_from_different_parts_of_a_concat_or_a_pad_share_no_keys(heads):
    def attend_to_heads(q, a, b):
        return F.attention(q, heads(F, a, b), heads(F, a, b))

    q, (a, b) = normal(1, 4, 1, 8), normal(2, 1, 1, 9, 8)
    run, k = Compiled(attend_to_heads, q.shape, a.shape, b.shape), heads(np, a, b)
    assert_close(run(q, a, b)[0], reference(q, k, k, [9]))
