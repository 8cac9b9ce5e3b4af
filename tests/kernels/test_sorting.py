"""Sorts, their positions and the first few of a row, bit for bit as a stable sort gives them."""

import numpy as np
import pytest

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.errors import ShapeError
from stagec.ir import ops
from stagec.ir.dtypes import as_dtype
from tests.kernels.harness import Compiled, normal

#: These lie on both sides of a vector, of a chunk, and of the lengths that are cut into blocks.
LENGTHS = [0, 1, 2, 7, 16, 31, 32, 33, 64, 65, 129, 1000, 8191, 8192, 16385, 40_001]


def awkward(dtype, *shape):
    """Many ties and the dtype's extremes. Floats also have both zeros, and NaNs that differ."""
    random, kind = np.random.default_rng(shape), as_dtype(dtype)
    bits = random.integers(0, 256, (*shape, kind.itemsize), np.uint8).view(dtype)[..., 0]
    if kind.is_bool:
        return random.random(shape) < 0.3
    common = [kind.lowest, kind.highest, 0, 1, 2]
    common += [-0.0, np.nan, -np.nan] if kind.is_float else []
    ties = np.array(common, dtype)[random.integers(0, len(common), shape)]
    return np.where(random.random(shape) < 0.3, ties, bits)


def patterns(length):
    """Rows that are hard for some method of sorting."""
    ramp, noise = np.arange(length, dtype=np.float32), normal(length)
    pipe = np.minimum(ramp, length - ramp)
    return [ramp, -ramp, ramp * 0, noise * 0, pipe, ramp % 64, np.round(noise), noise * np.nan]


def orders_of(descending, few=5):
    def orders(x):
        # A sort of `x` itself would reuse the positions.
        values = F.sort(x[None], descending=descending)[0]
        first = F.top_k(F.concat([x, F.zeros((*x.shape[:-1], few), dtype=x.dtype)], axis=-1), few)
        return values, F.argsort(x, descending=descending), first[1]

    return orders


def expected_order(x, descending):
    with np.errstate(invalid="ignore"):
        return ops.ArgSort(descending, x.shape[-1]).evaluate(x)


def check_orders(run, x, descending, few=5):
    values, positions, first = run(x)
    order = expected_order(x, descending)
    np.testing.assert_array_equal(positions, order)
    assert values.tobytes() == np.take_along_axis(x, order, -1).tobytes()
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], few), x.dtype)], -1)
    np.testing.assert_array_equal(first, expected_order(padded, True)[..., :few])


def check_every_length(dtype, descending, level=None):
    run = Compiled(orders_of(descending), TensorType(dtype, (Dim("m"), Dim("n"))), level=level)
    for length in LENGTHS if run.is_on_cpu else LENGTHS[:12]:
        check_orders(run, awkward(dtype, 2, length), descending)
    return run


@pytest.mark.parametrize(("dtype", "descending"), [("float32", False), ("int64", True)])
def test_rows_of_any_length(dtype, descending):
    run = check_every_length(np.dtype(dtype), descending)
    with np.errstate(invalid="ignore"):
        for row in patterns(33_000 if run.is_on_cpu else 100):
            check_orders(run, row[None].astype(dtype), descending)


@pytest.mark.parametrize(
    ("dtype", "length", "level"),
    [
        ("float16", 3, "baseline"),
        ("uint32", 13, "neon"),
        ("float64", 16, "avx2"),
        ("float32", 150, "avx512"),
    ],
)
def test_rows_of_a_fixed_length(dtype, length, level):
    run = Compiled(orders_of(True, few=2), TensorType(dtype, (50, length)), level=level)
    check_orders(run, awkward(np.dtype(dtype), 50, length), True, few=2)


def test_any_number_of_the_largest():
    def largest(x, model):
        return F.top_k(x, model.shape[0])[1]

    run = Compiled(largest, (Dim("n"),), (Dim("k"),))
    length = 70_000 if run.is_on_cpu else 200
    for row in [normal(length), *patterns(length)[:3]]:
        order = expected_order(row, True)
        for k in (0, 1, 50, length // 70, length // 2, length):
            np.testing.assert_array_equal(run(row, normal(k))[0], order[:k])


def test_a_computed_operand_along_another_axis():
    x = awkward(np.dtype("float32"), 70, 9)
    (values,) = Compiled(lambda x: F.sort(-x, axis=0), x.shape)(x)
    order = expected_order(-x.T, False)
    assert values.tobytes() == np.take_along_axis(-x.T, order, -1).T.tobytes()


def test_values_come_from_the_positions_if_those_are_needed_too():
    staged = compilation.stage(lambda x: (F.sort(x), F.argsort(x)))(normal(4, 50))
    text = driver.lower_to(staged._program, "decompose")
    assert (text.count("stage.argsort"), text.count("stage.sort_blocks")) == (1, 0)


def test_the_scratch_memory_of_top_k_does_not_grow_with_the_row():
    run = Compiled(lambda x: F.top_k(x, 2), (64, 1 << 20))
    if run.is_on_cpu:
        assert max(run.executable.linkage.scratch) < 8192


def test_a_dynamic_axis_must_fit_the_bits_of_a_position():
    def largest(x):
        return F.top_k(F.reshape(F.broadcast_to(x, (2**15, x.shape[0])), (-1,)), 1)[1]

    run = Compiled(largest, (Dim("n"),))
    assert run(np.float32([1, 3, 2]))[0] == 1
    if run.is_on_cpu:
        with pytest.raises(ShapeError, match="too long for argsort or top_k"):
            run(normal(2**15 + 1))
