"""Matmuls and convolutions by AMX, whose machine code is emulated unless this CPU has the unit."""

import platform

import ml_dtypes
import numpy as np
import pytest

from stagec import DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.codegen.cpu import grid
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.runtime import target as targets
from tests.kernels import emulated_amx
from tests.kernels.harness import Compiled, assert_close, guarded, normal
from tests.kernels.test_contractions import weight
from tests.kernels.test_dots import extremes, summed_in

pytestmark = pytest.mark.cpu_only
BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("left", "right", "depth", "columns"),
    [
        ("uint8", "int8", 1110, 40),
        ("int8", "int8", 128, 70),
        pytest.param("int8", "uint8", 60, 9, marks=pytest.mark.sweep),
        pytest.param("uint8", "uint8", 2048, 600, marks=pytest.mark.sweep),
    ],
)
def test_integer_products_are_exact(unit, left, right, depth, columns):
    w = extremes(right, depth, columns)
    run = Compiled(
        lambda x: summed_in(DType.int32)(x, weight("w", w)),
        TensorType(left, ["n", depth]), weights={"w": w},
    )  # fmt: skip
    for rows in (0, 1, 3, 4, 17, 33, 64):
        x = extremes(left, rows, depth)
        np.testing.assert_array_equal(run(x)[0], x.astype(int) @ w)
        assert bool(unit.counts.pop("tdpbusd", 0)) == (rows >= 4 and unit.is_emulated)


def test_operands_of_any_size_are_exact(unit):
    types = TensorType("int8", [2, "m", "k"]), TensorType("int8", [2, "k", "n"])
    run = Compiled(summed_in(DType.int32), *types)
    for m, k, n in [(5, 1, 1), (6, 0, 5), (20, 67, 33), (9, 1030, 4), (290, 8, 3)]:
        x, y = extremes("int8", 2, m, k), extremes("int8", 2, k, n)
        np.testing.assert_array_equal(run(x, y)[0], x.astype(int) @ y)


@pytest.mark.parametrize("channels", [12, pytest.param(400, marks=pytest.mark.sweep)])
def test_windows_are_padded_with_their_zero_point(unit, channels):
    x, w = extremes("uint8", 41, channels), extremes("int8", 3 * channels, 70)

    def convolve(x, zero):
        padded = emit(ops.Pad((2, 0), (1, 0)), x, zero)
        windows = emit(ops.Windows((0,), (3,), (1,), (1,)), padded).mT
        return summed_in(DType.int32)(F.reshape(windows, (-1, len(w))), weight("w", w))

    types = TensorType("uint8", x.shape), TensorType("uint8", [])
    (result,) = Compiled(convolve, *types, weights={"w": w})(x, np.array(201, np.uint8))
    padded = np.pad(x, [(2, 1), (0, 0)], constant_values=201).astype(int)
    rows = np.concatenate([padded[tap : tap + 42] for tap in range(3)], axis=1)
    np.testing.assert_array_equal(result, rows @ w)
    assert unit.counts["tdpbusd"] or not unit.is_emulated


def test_bfloat16_is_summed_in_float32_and_its_padding_meets_no_infinity(unit):
    x, w = normal(19, 550, dtype=BFLOAT16), normal(550, 40, dtype=BFLOAT16)
    x[3, 549], x[5, 0], w[548, 7], w[0, 33] = np.inf, np.nan, -np.inf, np.inf
    run = Compiled(
        lambda x: F.relu(summed_in(DType.float32)(x, weight("w", w)) + 1),
        TensorType("bfloat16", x.shape), weights={"w": w},
    )  # fmt: skip
    with np.errstate(invalid="ignore"):
        assert_close(run(x)[0], np.maximum(x.astype(float) @ w.astype(float) + 1, 0))
    assert unit.counts["tdpbf16ps"] or not unit.is_emulated


@pytest.mark.sweep
def test_the_cut_into_tasks_changes_no_bit(unit, monkeypatch):
    x, w, results = normal(289, 96, dtype=BFLOAT16), normal(96, 200, dtype=BFLOAT16), set()
    for threads in (1, 64):
        monkeypatch.setattr(grid, "THREADS", threads)
        run = Compiled(
            lambda x: summed_in(DType.float32)(x, weight("w", w)),
            TensorType("bfloat16", ["n", 96]), weights={"w": w},
        )  # fmt: skip
        results.add(run(x)[0].tobytes())
    assert len(results) == 1


def test_reads_stay_in_bounds_whatever_others_left_in_the_unit(unit, monkeypatch):
    monkeypatch.setattr(driver, "check_input", lambda _, is_for_gpu: None)
    x, panels = extremes("uint8", 5, 264), extremes("int8", 2, 66, 128)
    op = ops.DotMatMul(64, "vpdpbusd")
    types = TensorType("uint8", x.shape), TensorType("int8", panels.shape)
    run = Compiled(lambda x, y: emit(op, x, y), *types)
    for at_end in (True, False):
        unit.tiles = [np.ones((1, 4), np.uint8)] * 8 if unit.is_emulated else None
        (result,) = run.run(guarded(x, at_end), guarded(panels, at_end))
        np.testing.assert_array_equal(result, op.evaluate(x, panels))
    if unit.is_emulated:
        row_bytes, rows = bytes([64, 0] * 8), bytes([3] * 6 + [16] * 2)
        expected = b"\1".ljust(16, b"\0") + row_bytes.ljust(32, b"\0") + rows.ljust(16, b"\0")
        assert set(unit.configurations) == {expected}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only its own assembler is loaded")
@pytest.mark.parametrize(("dtype", "mnemonic"), [("int8", "tdpbusd"), ("bfloat16", "tdpbf16ps")])
def test_features_choose_amx(dtype, mnemonic):
    base = targets.named_target("x86-64-v4")
    features = f"{base.features},+avx512vnni,+avx512bf16,{emulated_amx.FEATURES}"
    target = targets.describe_cpu(base.triple, "sapphirerapids", features)
    staged = compilation.stage(lambda x: x @ F.constant_external("w", TensorType(dtype, [256, 96])))
    assembly = driver.lower_to(staged(TensorType(dtype, [67, 256]))._program, "assembly", target)
    assert f"{mnemonic}\t%tmm6, %tmm4, %tmm0" in assembly
    assert "\tvpdpbusd" not in assembly and "\tvdpbf16ps" not in assembly
