"""Weights in the block formats of GGUF: what is computed with them, and the bytes they take."""

import numpy as np
import pytest

from stagec import Dim, Quantization, TensorType, compilation
from stagec import functional as F
from stagec.ir.block_formats import GGUF_FORMATS
from stagec.runtime.target import host_target
from stagec.runtime.weights.block_array import BlockArray
from tests.kernels.emulated_dots import emulate
from tests.kernels.gguf_weights import in_blocks
from tests.kernels.harness import Compiled, assert_close, is_the_same_with_any_threads, normal
from tests.kernels.test_narrow_activations import in_groups
from tests.kernels.test_small_weights import stored_bytes, weight

_SWEEP = pytest.mark.sweep
ROUNDED = Quantization("int8", activations=True)
FORMATS = [x if x == "Q4_K" else pytest.param(x, marks=_SWEEP) for x in GGUF_FORMATS]
#: An emulated instruction, the vectors of a level, and a format.
OTHER_CPUS = [
    ("vpdpbusd", "avx512", "Q8_0"),
    ("vpdpbusd", "avx2", "Q5_K"),
    ("sdot", "neon", "Q8_0"),
    ("sdot", "neon", "Q6_K"),
    (None, "avx512", "Q5_0"),
    (None, "baseline", "Q2_K"),
]


def linear(w, level=None, quantize=None):
    return Compiled(
        lambda x: x @ weight("w", *w.shape).T,
        (Dim("rows"), w.shape[1]), level=level, weights={"w": w}, quantize=quantize,
    )  # fmt: skip


def check_exact(format, level=None):
    w = in_blocks(format, 75, 512)
    run, x = linear(w, level), normal(13, 512)
    np.testing.assert_array_equal(run(np.eye(512, dtype=np.float32))[0], w.T)
    for rows in (0, 1, 3, 13):
        assert_close(run(x[:rows])[0], x[:rows].astype(np.float64) @ w.T)
    odd = np.zeros((3, 512), np.float32)
    odd[:, 303] = np.inf, 2.0**110, 2.0**-100
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(odd)[0], odd[:, [303]] * w[:, 303])
    # The widest panels hold 96 columns, and a group's scale and offset take a byte each.
    assert stored_bytes(run) <= (1.2 if format == "Q2_K" else 1.04) * w.nbytes * 96 / 75


def check_rounded(format, level=None):
    w = in_blocks(format, 75, 1024)
    run, x = linear(w, level, ROUNDED), normal(23, 1024)
    x[0], x[1, ::4] = 3, 100
    request = Quantization("int4", GGUF_FORMATS[format][0].group_size, activations=True)
    (y,) = run(x)
    for row, expected in zip(y, in_groups(x, request) @ w.T, strict=True):
        assert_close(row, expected)
    # Without SSSE3 the products are floats, which a few rows sum in another order.
    has_integers = level is not None or host_target().cpu != "x86-64"
    for rows in (0, 1, 2, 7) if has_integers else (0, 7):
        np.testing.assert_array_equal(run(x[:rows])[0], y[:rows])


@pytest.mark.parametrize("format", FORMATS)
def test_a_matmul_is_that_of_the_dequantized_weight(format):
    check_exact(format)


@pytest.mark.cpu_only
@pytest.mark.parametrize("format", FORMATS)
def test_rounded_rows_multiply_the_same_weight(format):
    check_rounded(format)


@_SWEEP
@pytest.mark.cpu_only
@pytest.mark.parametrize(("instruction", "level", "format"), OTHER_CPUS)
def test_the_tiles_of_other_cpus(instruction, level, format, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    else:
        check_exact(format, level)
    check_rounded(format, level)


@_SWEEP
@pytest.mark.cpu_only
@pytest.mark.parametrize("format", ["Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0"])
def test_the_largest_codes_overflow_no_sum(format):
    blocks = in_blocks(format, 16, 256).blocks.copy()
    floats = slice(208, 210) if format == "Q6_K" else slice(0, 4 if format[-1] == "1" else 2)
    for column, byte in zip(blocks, [0, 255, 128, 127] * 4, strict=True):
        each = column.reshape(-1, GGUF_FORMATS[format][1])
        scales = each[:, floats].copy()
        each[:], each[:, floats] = byte, scales
    w, x = BlockArray(format, blocks, 256), np.float32([[1], [-1]]) * np.ones(256, np.float32)
    assert_close(linear(w, quantize=ROUNDED)(x)[0], x.astype(np.float64) @ w.T)


def test_a_tied_table_is_stored_once():
    def model(tokens):
        table = weight("table", 80, 96)
        return table[tokens], table[tokens] @ table.T

    table, tokens = in_blocks("Q5_0", 80, 96), np.array([[0, 79], [-1, 17]])
    run = Compiled(model, TensorType("int64", [2, 2]), weights={"table": table})
    rows, logits = run(tokens)
    assert rows.tobytes() == np.asarray(table)[tokens].tobytes()
    assert_close(logits, rows.astype(np.float64) @ table.T)
    assert stored_bytes(run) < 1.25 * table.nbytes
    with pytest.raises(IndexError, match="80"):
        run(tokens + 1)


@_SWEEP
def test_rows_may_be_moved_joined_and_batched():
    def model(x):
        a, b, experts = weight("a", 48, 64), weight("b", 32, 64), weight("experts", 2, 32, 64)
        shuffled = F.permute_dims(a.reshape(3, 8, 2, 64), (0, 2, 1, 3)).reshape(48, 64)
        rights = [shuffled.T, b.T[:, 16:], F.concat([b[:16], a[16:32]]).T, experts.mT]
        return *(x @ right for right in rights), b @ x.T

    weights = {"a": (48, 64), "b": (32, 64), "experts": (2, 32, 64)}
    weights = {name: in_blocks("Q4_0", *shape) for name, shape in weights.items()}
    x, floats = normal(5, 64), {name: np.asarray(w) for name, w in weights.items()}
    narrow, wide = (Compiled(model, x.shape, weights=given) for given in (weights, floats))
    for actual, expected in zip(narrow(x), wide(x), strict=True):
        assert_close(actual, expected)
    assert stored_bytes(narrow) < stored_bytes(wide) / 5


@pytest.mark.cpu_only
@pytest.mark.parametrize("quantize", [None, pytest.param(ROUNDED, marks=_SWEEP)])
def test_an_index_or_a_scan_chooses_from_a_stack_that_stays_narrow(quantize):
    def model(x, expert):
        experts, layers = weight("experts", 3, 32, 64), weight("layers", 2, 64, 64)
        return x @ experts[expert].T, F.scan(lambda x, w: (x @ w.T, ()), x, layers)[0]

    experts, layers = in_blocks("Q4_0", 3, 32, 64), in_blocks("Q8_0", 2, 64, 64)
    weights, x = {"experts": experts, "layers": layers}, normal(5, 64)
    run = Compiled(model, x.shape, TensorType("int64", []), weights=weights, quantize=quantize)
    chosen, scanned = run(x, np.array(-2))
    tolerance = 2e-2 if quantize else 2e-6
    assert_close(chosen, x.astype(np.float64) @ experts[1].T, tolerance)
    assert_close(scanned, x.astype(np.float64) @ layers[0].T @ layers[1].T, tolerance)
    assert stored_bytes(run) <= 1.01 * (experts.nbytes + layers.nbytes)
    with pytest.raises(IndexError, match="3"):
        run(x, np.array(3))


@_SWEEP
def test_any_other_use_reads_the_exact_numbers():
    def model(x):
        w = weight("w", 64, 64)
        return x @ w.T, x @ w, x @ (w * 2).T, x[:, :32] @ w[:, 32:].T, w + x[0]

    w, x = in_blocks("Q8_0", 64, 64), normal(3, 64)
    narrow, wide = (Compiled(model, x.shape, weights={"w": given}) for given in (w, np.asarray(w)))
    for actual, expected in zip(narrow(x), wide(x), strict=True):
        assert_close(actual, expected)


@_SWEEP
@pytest.mark.cpu_only
def test_sites_of_one_body_have_different_formats():
    def model(x):
        multiply = compilation.as_subgraph(lambda x, w: F.tanh(x @ w.T))
        for name in "abcd":
            x = multiply(x, weight(name, 64, 64))
        last = weight("e", 64, 64)
        return F.cond(x[0, 0] < 2, lambda x: x @ last.T, lambda x: x, x)

    formats = {"a": "Q4_0", "b": "Q8_0", "c": "Q4_0", "e": "Q8_0"}
    weights = {name: in_blocks(format, 64, 64, seed=ord(name)) for name, format in formats.items()}
    weights["d"], x = normal(64, 64) / 8, normal(3, 64)
    run, expected = Compiled(model, x.shape, weights=weights), x.astype(np.float64)
    for name in "abcd":
        expected = np.tanh(expected @ weights[name].T)
    assert_close(run(x)[0], expected @ weights["e"].T, 1e-5)
    assert stored_bytes(run) <= 1.01 * sum(w.nbytes for w in weights.values())
    assert is_the_same_with_any_threads(run, x)
