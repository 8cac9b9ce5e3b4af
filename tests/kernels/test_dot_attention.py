"""Attention in bfloat16, by each kind of dot-product instruction."""

import platform
import sys

import ml_dtypes
import numpy as np
import pytest

from stagec import Quantization, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.runtime.target import describe_cpu, named_target
from tests.kernels import emulated_amx
from tests.kernels.assembly import inner_loops
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import (
    Compiled,
    assert_close,
    is_the_same_with_any_threads,
    normal,
    softmax,
)
from tests.kernels.test_contractions import weight

pytestmark = pytest.mark.cpu_only

BFLOAT16, INT8 = (Quantization(format, activations=True) for format in ("bfloat16", "int8"))
KINDS = [("vdpbf16ps", "avx512"), pytest.param("bfdot", "neon", marks=pytest.mark.sweep)]
#: Each weight is within half a place of bfloat16, and the errors of a row mostly cancel.
ROUNDED_WEIGHTS = 2.0**-9


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


def whole_numbers(most, *shape):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(np.float32)


def by_hand(scores, v):
    """The weights are summed as they are, and rounded for their product with the values."""
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return rounded(weights) @ v / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(("instruction", "level"), KINDS)
def test_both_products_are_exact_for_any_size(instruction, level, monkeypatch):
    emulate(monkeypatch, instruction)

    def attend(q, k, v, filled):
        return F.attention(q, k, v, scale=1 / 16, causal=True, kv_length=filled)

    shapes = [2, 4, "n", "d"], [2, 2, "m", "d"], [2, 2, "m", "e"], TensorType("int32", [2])
    run = Compiled(attend, *shapes, level=level, quantize=BFLOAT16)
    for n, m, d, e in [(4, 7, 1, 1), (37, 111, 13, 35), (53, 128, 64, 64), (5, 9, 0, 3)]:
        # The scores are exact, and none of their exponentials is close to a tie of bfloat16.
        q, k, v = whole_numbers(1, 2, 4, n, d), whole_numbers(2, 2, 2, m, d), normal(2, 2, m, e)
        k[1, :, m - 3 :] = v[1, :, m - 3 :] = np.nan
        (actual,) = run(q, k, v, np.array([m, m - 3], np.int32))
        for row, filled in enumerate([m, m - 3]):
            keys, values = (rounded(x[row, :, :filled]).repeat(2, 0) for x in (k, v))
            scores = np.where(np.tri(n, filled, filled - n), q[row] @ keys.mT / 16, -np.inf)
            assert_close(actual[row], by_hand(scores, values))


@pytest.mark.parametrize(("instruction", "level"), KINDS)
@pytest.mark.parametrize("request_", [INT8, pytest.param(BFLOAT16, marks=pytest.mark.sweep)])
def test_masks_hide_keys_of_many_blocks(instruction, level, request_, monkeypatch):
    emulate(monkeypatch, instruction)

    def attend(q, transposed, v, added):
        return F.softmax(q @ transposed * 0.25 + added) @ v

    q, k, v = normal(61, 11), normal(11, 531), normal(531, 20)
    run = Compiled(attend, q.shape, k.shape, v.shape, (61, 531), level=level, quantize=request_)
    for keep in (np.tri(61, 531, 470), np.tri(61, 531, 2), np.tri(61, 531, 300)[:, ::-1]):
        added = np.where(keep, 0, -1e9).astype(np.float32)
        expected = softmax(rounded(q) @ rounded(k) * 0.25 + added) @ rounded(v)
        assert_close(run(q, k, v, added)[0], expected, ROUNDED_WEIGHTS)
    # Rounding a NaN whose bits are all set carries into its sign.
    added.view(np.uint32)[7, 500], v[3, 5], q[9, 10] = 0x7FFFFFFF, np.inf, np.nan
    is_finite = np.isfinite(run(q, k, v, added)[0])
    np.testing.assert_array_equal(
        is_finite, ~np.isin(range(61), [7, 9])[:, None] & np.isfinite(v[3])
    )


@pytest.mark.sweep
def test_the_thread_count_changes_no_bit(monkeypatch):
    emulate(monkeypatch, "vdpbf16ps")
    q, k = (normal(1, 1, n, 16, dtype=ml_dtypes.bfloat16) for n in (300, 301))
    types = (TensorType("bfloat16", x.shape) for x in (q, k, k))
    run, v = Compiled(lambda *x: F.attention(*x, causal=True), *types), k.copy()
    scores = np.where(np.tri(300, 301, 1), rounded(q) @ rounded(k).mT / 4, -np.inf)
    assert_close(run(q, k, v)[0], softmax(scores) @ rounded(v), 3 * ROUNDED_WEIGHTS)
    v[0, 0, 49, 3] = np.inf  # It is paired with the last key that the second band sees.
    assert is_the_same_with_any_threads(run, q, k, v)


def test_float32_keeps_its_weights_even_if_its_operands_are_widened(monkeypatch):
    emulate(monkeypatch, "vdpbf16ps")
    x = normal(1, 1, 8, 16, dtype=ml_dtypes.bfloat16)
    run = Compiled(
        lambda x: F.attention(*[F.astype(x, F.float32)] * 3), TensorType(x.dtype, x.shape)
    )
    assert_close(run(x)[0], softmax(rounded(x) @ rounded(x).mT / 4) @ rounded(x))


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_a_skipped_weight_keeps_attention_in_float32(format, monkeypatch):
    emulate(monkeypatch, "vdpbf16ps")
    q, x = normal(1, 1, 8, 16), normal(1, 1, 9, 16)
    request = Quantization(format, skip=["q"], activations=True)
    run = Compiled(
        lambda x: F.attention(weight("q", q), x, x), x.shape, weights={"q": q}, quantize=request
    )
    assert_close(run(x)[0], softmax(q.astype(float) @ x.mT / 4) @ x)


@pytest.mark.any_host
@pytest.mark.parametrize(
    ("level", "feature", "mnemonic"),
    [
        ("x86-64-v4", "+avx512bf16", "vdpbf16ps"),
        pytest.param("aarch64", "+bf16", "bfdot", marks=pytest.mark.sweep),
    ],
)
def test_bfloat16_tensors_take_the_instruction_and_stay_in_registers(level, feature, mnemonic):
    base = named_target(level)
    target = describe_cpu(base.triple, base.cpu, ",".join(filter(None, [base.features, feature])))
    spec = TensorType("bfloat16", [1, 2, 96, 64])
    staged = compilation.stage(lambda *x: F.attention(*x, causal=True))(spec, spec, spec)
    loops = list(inner_loops(driver.lower_to(staged._program, "assembly", target)))
    tiles = [x for x in loops if any(line.startswith(mnemonic) for line in x.instructions)]
    assert tiles
    assert not any(loop.only_multiplies for loop in loops)
    assert not any(loop.stack_accesses for loop in tiles)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it runs x86-64 code"
)
@pytest.mark.parametrize(
    ("n", "m", "d", "e"), [(37, 71, 13, 35), pytest.param(70, 128, 80, 64, marks=pytest.mark.sweep)]
)
def test_amx_serves_both_products(n, m, d, e):
    q, k, v = whole_numbers(1, 1, 1, n, d), whole_numbers(2, 1, 1, m, d), normal(1, 1, m, e)

    def attend(*operands):
        return F.attention(*operands, scale=1 / 16, causal=True)

    with emulated_amx.with_amx() as unit:
        (actual,) = Compiled(attend, q.shape, k.shape, v.shape, quantize=BFLOAT16)(q, k, v)
    scores = np.where(np.tri(n, m, m - n), q.astype(float) @ k.mT / 16, -np.inf)
    assert_close(actual, by_hand(scores, rounded(v)))
    assert unit.counts["tdpbf16ps"] or not unit.is_emulated
