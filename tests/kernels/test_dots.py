"""Matmuls of 8-bit integers and of bfloat16, by each kind of dot-product instruction."""

import ml_dtypes
import numpy as np
import pytest

from stagec import DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.runtime.target import describe_cpu, named_target
from tests.kernels.assembly import inner_loops
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_contractions import weight

pytestmark = pytest.mark.cpu_only

#: An instruction with the vectors of a level. None stands for this CPU's own.
INTEGER_KINDS = [(None, None), ("pmaddwd", "avx512"), ("vpdpbusd", "avx512"), ("sdot", "neon")]


def extremes(dtype, *shape):
    """Integers of which many are the least or the greatest, so that a saturating sum would show."""
    random, limits = np.random.default_rng(shape), np.iinfo(dtype)
    return (
        random.integers(limits.min - 99, limits.max + 99, shape)
        .clip(limits.min, limits.max)
        .astype(dtype)
    )


def summed_in(dtype):
    return lambda left, right: emit(ops.MatMul(dtype), left, right)


@pytest.mark.parametrize(("instruction", "level"), INTEGER_KINDS)
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integer_products_with_a_weight_are_exact(instruction, level, left, right, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    w = extremes(right, 1604, 70)
    run = Compiled(
        lambda x: summed_in(DType.int32)(x, weight("w", w)),
        TensorType(left, ["n", 1604]), level=level, weights={"w": w},
    )  # fmt: skip
    for rows in (0, 1, 7, 50):
        x = extremes(left, rows, 1604)
        np.testing.assert_array_equal(run(x)[0], x.astype(int) @ w)


@pytest.mark.sweep
@pytest.mark.parametrize("level", ["neon"])
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_pairs_of_rows_are_exact(level, left, right, monkeypatch):
    emulate(monkeypatch, "i8mm")
    w = extremes(right, 37, 21)
    run = Compiled(
        lambda x: summed_in(DType.int32)(x, weight("w", w)),
        TensorType(left, ["n", 37]), level=level, weights={"w": w},
    )  # fmt: skip
    for rows in (0, 1, 2, 15, 50):
        x = extremes(left, rows, 37)
        np.testing.assert_array_equal(run(x)[0], x.astype(int) @ w)


@pytest.mark.parametrize(("instruction", "level"), [(None, None), ("vpdpbusd", "avx2")])
def test_integer_products_of_any_size_are_exact(instruction, level, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    types = TensorType("int8", [2, "m", "k"]), TensorType("int8", [2, "k", "n"])
    run = Compiled(summed_in(DType.int32), *types, level=level)
    for m, k, n in [(1, 1, 1), (3, 0, 5), (20, 7, 33), (9, 1601, 4)]:
        x, y = extremes("int8", 2, m, k), extremes("int8", 2, k, n)
        np.testing.assert_array_equal(run(x, y)[0], x.astype(int) @ y)


@pytest.mark.parametrize(("instruction", "level"), INTEGER_KINDS)
def test_windows_are_padded_with_their_zero_point(instruction, level, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    x, w, zero = extremes("uint8", 21, 12), extremes("int8", 36, 20), np.array(201, np.uint8)

    def convolve(x, zero):
        padded = emit(ops.Pad((2, 0), (1, 0)), x, zero)
        rows = F.reshape(emit(ops.Windows((0,), (3,), (1,), (1,)), padded).mT, (-1, 36))
        return summed_in(DType.int32)(rows, weight("w", w))

    types = TensorType("uint8", x.shape), TensorType("uint8", [])
    run = Compiled(convolve, *types, level=level, weights={"w": w})
    padded = np.pad(x, [(2, 1), (0, 0)], constant_values=zero).astype(int)
    rows = np.concatenate([padded[tap : tap + 22] for tap in range(3)], axis=1)
    np.testing.assert_array_equal(run(x, zero)[0], rows @ w)


@pytest.mark.parametrize(("instruction", "level"), [("vdpbf16ps", "avx512"), ("bfdot", "neon")])
@pytest.mark.parametrize("depth", [7, 1000])
def test_bfloat16_products_are_summed_in_float32(instruction, level, depth, monkeypatch):
    emulate(monkeypatch, instruction)
    x, w = normal(19, depth, dtype=ml_dtypes.bfloat16), normal(depth, 70, dtype=ml_dtypes.bfloat16)
    run = Compiled(
        lambda x: summed_in(DType.float32)(x, weight("w", w)),
        TensorType("bfloat16", x.shape), level=level, weights={"w": w},
    )  # fmt: skip
    assert_close(run(x)[0], x.astype(float) @ w.astype(float))


@pytest.mark.any_host
@pytest.mark.parametrize(
    ("level", "features", "dtype", "mnemonic"),
    [
        ("x86-64", "", "int8", "pmaddwd"),
        ("x86-64-v3", "", "int8", "vpmaddwd"),
        ("x86-64-v3", "+avxvnni", "int8", "{vex} vpdpbusd"),
        ("x86-64-v4", "", "uint8", "vpmaddwd"),
        ("x86-64-v4", "+avx512vnni", "uint8", "vpdpbusd"),
        ("x86-64-v4", "+avx512bf16", "bfloat16", "vdpbf16ps"),
        ("aarch64", "+dotprod", "uint8", "sdot"),
        ("aarch64", "+dotprod,+i8mm", "int8", "smmla"),
        ("aarch64", "+dotprod,+i8mm", "uint8", "ummla"),
        ("aarch64", "+bf16", "bfloat16", "bfdot"),
    ],
)
def test_features_choose_the_instruction_and_it_stays_in_registers(
    level, features, dtype, mnemonic
):
    base = named_target(level)
    target = describe_cpu(base.triple, base.cpu, ",".join(filter(None, [base.features, features])))
    spec = TensorType(dtype, [67, 256])
    staged = compilation.stage(lambda x: x @ F.constant_external("w", TensorType(dtype, [256, 96])))
    assembly = driver.lower_to(staged(spec)._program, "assembly", target)
    loops = [
        loop
        for loop in inner_loops(assembly)
        if any(line.startswith(mnemonic) for line in loop.instructions)
    ]
    assert loops
    assert not any(loop.stack_accesses for loop in loops)
