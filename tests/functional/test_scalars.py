"""Numbers, dims and NumPy scalars beside tensors: none is rounded or wrapped before it is used."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stagec import InvalidValueError, Tensor, TensorType, compilation, jit, vmap
from stagec import functional as F
from stagec.ir.dtypes import as_dtype, convert
from tests.helpers import spec_of
from tests.reference import interpret

HALVES = ["float16", "bfloat16"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"]
FUNCTIONS = [*ARITHMETIC, "atan2", "hypot", "logaddexp", "maximum", "minimum"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


def interpreted(fn, *arrays, symbolic=False):
    staged = compilation.stage(fn)(*(spec_of(x, symbolic) for x in arrays))
    return interpret(staged._program, list(arrays))


def in_every_way(fn, x, *numbers):
    """The results of `fn` on lazy tensors, compiled, with traced numbers, and under `vmap`."""
    yield fn(Tensor(x), *numbers)
    for symbolic in (False, True):
        yield compilation.compile(lambda x: fn(x, *numbers))(spec_of(x, symbolic))(x)
    yield jit(fn)(x, *numbers)
    yield vmap(lambda x: fn(x, *numbers))(np.stack([x, x]))[1]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("number", [70_000, 2049, 1e5, 1e-8, np.float32(1000.25), np.int64(257)])
def test_only_the_result_is_rounded_to_16_bits(dtype, number):
    x = np.array([0, 0.001, -1, 1, 256, 2048, 1000, 60_000, np.inf]).astype(as_dtype(dtype).dtype)

    def each(xp, x, number):
        functions = [getattr(xp, name) for name in FUNCTIONS + COMPARISONS]
        return [f(*pair) for f in functions for pair in ((x, number), (number, x))]

    with np.errstate(all="ignore"):
        exact = each(np, x.astype(np.float32), np.float32(number))
    for actual, wide in zip(interpreted(lambda x: each(F, x, number), x), exact, strict=True):
        expected = wide if wide.dtype == bool else convert(wide, as_dtype(dtype))
        assert actual.dtype == expected.dtype
        assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-6)


def test_a_large_number_beside_float16_in_every_way():
    x = np.float16([0.001, 60_000, 0.5])

    def fn(x, large):
        return F.stack([x * large, x / large, F.astype(x * 2 > large, F.float16)])

    for result in in_every_way(fn, x, 70_000):
        assert result.dtype is F.float16
        expected = [[70.0, np.inf, 35_008], [0, 0.857, 7.15e-6], [0, 1, 0]]
        assert_allclose(result.to_numpy(), expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_element_equals_the_float_that_it_was_made_from(dtype):
    x = np.array([0.1, 0, np.inf]).astype(as_dtype(dtype).dtype)

    def fn(x, tenth, tiny, large):
        return F.stack([x == tenth, x < tenth, x < tiny, x > large])

    for result in in_every_way(fn, x, 0.1, 1e-8, 1e5):
        assert result.tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_a_count_beside_float16():
    x = np.full(70_000, 0.5, np.float16)

    def means(x):
        return F.stack([x.sum() / x.shape[0], x.sum() / F.count_nonzero(x), x.mean()])

    for result in in_every_way(means, x):
        assert result.tolist() == [0.5] * 3


def test_other_functions_take_a_number_as_it_is():
    table, q = np.float16([2047, 2048, 2050]), np.full((1, 1, 2, 2), 1e-3, np.float16)
    q[0, 0, 1] = 0

    def fn(table, q):
        return [
            F.searchsorted(table, 2049),
            F.scatter(table * 0 + 2**-10, [0], 1e5, reduce="multiply"),
            F.rms_norm(table * 0 + 2**-10, 1e5, eps=1.0),
            F.einsum("i,->i", table * 0 + 2**-10, 1e5),
            (table * 0 + 2**-10) @ [100_000, 0, 0],
            F.attention(q, q, q, scale=q.shape[-1] * 1e6),
            F.attention(q, q, q, scale=2e6),
        ]

    position, scattered, scaled, summed, product, traced, fixed = interpreted(
        fn, table, q, symbolic=True
    )
    assert position == 2
    assert_allclose([scattered[0], scaled[0], summed[0], product], 97.66, rtol=1e-3)
    assert_array_equal(traced, fixed)


NARROW_USES = {
    "add": operator.add,
    "reflected": lambda x, n: n - x,
    "remainder": operator.mod,
    "maximum": F.maximum,
    "where": lambda x, n: F.where(x > 0, x, n),
    "full": F.full_like,
    "asarray": lambda x, n: F.asarray(n, F.int8),
    "pad": lambda x, n: F.pad(x, 1, constant_values=n),
    "arange": lambda x, n: F.arange(n, dtype=F.int8),
    "negative": lambda x, n: x + -n,
    "lower bound": lambda x, n: F.clip(x, min=n),
    "power": lambda x, n: x + 2 ** (n // 30),
    "power beyond int64": lambda x, n: x + 2 ** (n // 101 * 32),
    "branch": lambda x, n: F.cond(x[0] > 0, lambda: n, lambda: x[0]),
    "body": lambda x, n: compilation.as_subgraph(lambda y: y + n)(x[:1]),
    "vmap": lambda x, n: vmap(lambda y: y + n)(x),
}


@pytest.mark.parametrize("use", NARROW_USES.values(), ids=NARROW_USES)
def test_a_dim_that_does_not_fit_is_refused_as_a_fixed_size_is(use):
    def fn(x):
        return use(x, x.shape[0])

    run = compilation.compile(fn)(TensorType("int8", ["n"]))
    fitting, too_long = np.ones(100, np.int8), np.ones(300, np.int8)
    assert_array_equal(run(fitting), interpreted(fn, fitting)[0], strict=True)
    for refuse in (run, lambda x: interpreted(fn, x)):
        with pytest.raises(InvalidValueError, match=r"(?s)int8.*test_scalars\.py"):
            refuse(too_long)


def test_a_dim_that_does_not_fit_still_compares_and_clips():
    def fn(x):
        n = x.shape[0]
        clipped = F.clip(F.clip(x, -n, n), max=2 ** (n // 10))
        return x < n, x == n, clipped, F.arange(n - 9, 9, dtype="uint8")

    for size in (60, 300):
        x = np.full(size, 44, np.uint8)
        less, equal, clipped, nothing = interpreted(fn, x, symbolic=True)
        assert less.all() and not equal.any() and (clipped == 44).all() and not nothing.size


def test_a_power_of_a_dim_does_not_wrap_on_its_way_to_a_float():
    (result,) = interpreted(lambda x: x / 2 ** x.shape[0], np.ones(70), symbolic=True)
    assert_array_equal(result, 2.0**-70)


@pytest.mark.parametrize(
    "scalar", [np.float64(0.1), np.float16(0.1), np.int8(3), np.uint64(2**63 + 1)], ids=repr
)
def test_a_numpy_scalar_keeps_its_dtype_unless_a_tensor_is_beside_it(scalar):
    made = [F.asarray(scalar), Tensor([scalar]), F.full(2, scalar), F.abs(scalar)]
    made += [F.where(Tensor(True), scalar, 0), F.stack([scalar, scalar]), F.add(scalar, 0)]
    for tensor in made:
        assert tensor.dtype == scalar.dtype == F.result_type(scalar)
        assert (tensor.to_numpy() == scalar).all()
    assert (F.ones(2, "bfloat16") * scalar).dtype is F.bfloat16


def test_a_loop_carries_float64():
    def total(count):
        return F.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + 0.1), start)[1]

    start = 0, np.float64(0)
    result = compilation.compile(total)(TensorType("int64", []))(1000)
    assert result.dtype is F.float64
    assert result.item() == pytest.approx(100, abs=1e-11)


def test_functions_of_numbers_reach_float64_unrounded():
    def fn(x, dt):
        steps = F.argmax(x) + 1
        factors = [
            F.sqrt(dt),
            1 - F.exp(-dt / 3) ** 2,
            F.sigmoid(F.clip(F.abs(dt), 0, 1)),
            F.where(steps > 0, F.square(dt), 0.3),
            steps * dt,
            F.log(x.shape[0]),
        ]
        assert all(factor.dtype is F.float32 for factor in factors)
        return F.stack([x * factor for factor in factors] + [x * [dt, 0.3]])

    expected = [0.1**0.5, 1 - math.exp(-0.2 / 3), 1 / (1 + math.exp(-0.1)), 0.01, 0.1, math.log(2)]
    for result in in_every_way(fn, np.ones(2), 0.1):
        assert_allclose(result.to_numpy()[:, 0], [*expected, 0.1], rtol=1e-14)


def test_a_written_or_converted_scalar_is_what_it_holds():
    root, one = F.sqrt(0.1), Tensor(np.ones(()))
    narrowed = F.astype(one * 0.1, F.float32)
    assert root == root.item()
    root[...] = 0.3
    assert (one * root).item() == np.float32(0.3).item()
    assert (one * narrowed).item() == np.float32(0.1).item()


def test_a_list_is_written_to_float64_unrounded():
    x = F.zeros(2, F.float64)
    x[:] = [0.1, 0.2]
    assert x.tolist() == F.astype([0.1, 0.2], F.float64).tolist() == [0.1, 0.2]


def test_like_calls_in_a_capture_tell_a_rounded_scalar_from_a_plain_one():
    def fn(x, plain):
        return x * plain, x * F.sqrt(0.1), x * plain

    results = interpreted(fn, np.ones(1), np.array(0.5, np.float32))
    assert [result.item() for result in results] == [0.5, math.sqrt(0.1), 0.5]


def test_two_branches_give_a_numpy_scalar_its_dtype():
    def fn(x):
        return F.cond(x > 0, lambda: np.float64(0.1), lambda: 0.2)

    assert [interpreted(fn, np.array(x))[0].item() for x in (1, 0)] == [0.1, 0.2]


def test_jit_keeps_the_dtype_of_a_numpy_scalar():
    def total(start, dt):
        return F.while_loop(lambda s: s[0] < 1000, lambda s: (s[0] + 1, s[1] + dt), (0, start))[1]

    assert jit(total)(np.float64(0), 0.1).item() == pytest.approx(100, abs=1e-11)
    assert jit(lambda n: F.asarray(n * 2))(np.int8(3)).dtype is F.int8


def test_a_write_to_a_statistic_of_integers_reaches_its_views():
    def fn(x):
        mean = F.mean(x, keepdims=True)
        view = mean[...]
        mean *= 0
        return F.astype(view, F.float64) + F.astype(mean, F.float64)

    assert fn(Tensor([1, 2])).item() == interpreted(fn, np.array([1, 2]))[0].item() == 0
