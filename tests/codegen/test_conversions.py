"""Casts between all dtypes, and the rounding of the 16-bit floats."""

from functools import partial

import numpy as np
import pytest

from stagec.compiler.codegen.math.conversions import convert
from stagec.ir.dtypes import DType
from stagec.ir.ops import Cast
from tests.codegen.math_kernels import (
    TARGETS,
    Kernels,
    assert_identical,
    random_bits,
    special_values,
)

HALVES = [DType.float16, DType.bfloat16]


def casts(source, results, target, lanes):
    rules = {
        str(result): (partial(convert, source=source, target=result), [source], result)
        for result in results
    }
    return Kernels(rules, TARGETS[target], lanes)


def values_of(dtype):
    """Every value of a narrow dtype. Of a wide one, a sample and the powers of two's neighbors."""
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype.dtype)
    parts = [special_values(dtype), random_bits(np.random.default_rng(0), dtype, 20_000)]
    if dtype.is_float:
        powers = np.outer([-1, 1], 2.0 ** np.arange(-30, 70)).ravel().astype(dtype.dtype)
        parts += [powers, powers - 0.5, powers - 1, np.nextafter(powers, 0)]
    elif dtype.is_integer:
        parts.append(parts[-1] >> np.arange(20_000).astype(dtype.dtype) % dtype.bits)
    return np.concatenate(parts)


@pytest.mark.parametrize(("target", "lanes"), [("host", 1), ("host", 8), ("plain", 3)])
@pytest.mark.parametrize("source", DType)
def test_casts_match_their_meaning(source, target, lanes):
    kernels, x = casts(source, DType, target, lanes), values_of(source)
    for result in DType:
        actual = kernels.run(str(result), x)
        assert_identical(actual, Cast(result).evaluate(x), [x], f"cast to {result}")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("result", HALVES)
@pytest.mark.parametrize("source", [d for d in DType if d.itemsize >= 4])
def test_values_around_a_tie_are_rounded_once(source, result, target):
    infinity = np.array(np.inf, result.dtype).view(np.uint16)
    bits = np.arange(infinity, dtype=np.uint16)
    grid = bits.view(result.dtype).astype(np.float64)
    ties = grid + np.append(np.diff(grid), grid[-1] - grid[-2]) / 2
    if source.is_float:
        ties = ties.astype(source.dtype)
        below, above = np.nextafter(ties, 0), np.nextafter(ties, np.inf)
    else:
        fits = (ties > 2**12) & (ties < source.highest)
        bits, ties = bits[fits], ties[fits].astype(source.dtype)
        below, above = ties - 1, ties + 1
    x = np.concatenate([below, ties, above])
    expected = np.concatenate([bits, bits + (bits & 1), bits + 1]).view(result.dtype)
    if source.kind != "unsigned":
        x, expected = np.concatenate([x, -x]), np.concatenate([expected, -expected])
    actual = casts(source, [result], target, 4).run(str(result), x)
    assert_identical(actual, expected, [x], "the kernel")
    assert_identical(Cast(result).evaluate(x), expected, [x], "the op's meaning")
