"""The accuracy of the transcendental functions, against a wider dtype."""

import ctypes
import ctypes.util
from functools import cache, partial

import numpy as np
import pytest

from stagec.compiler.codegen.math import elementwise
from stagec.compiler.codegen.math.exponential import exp_nonpositive
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS
from tests.codegen.math_kernels import (
    TARGETS,
    Kernels,
    all_pairs,
    random_bits,
    special_values,
    ulp_errors,
)

UNARY = [
    "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "rsqrt",
]  # fmt: skip
BINARY = ["pow", "atan2", "hypot", "logaddexp"]
CONSTANT_EXPONENTS = [0, 1, 2, 3, 4, 0.5, -1, 2.5]
WIDER = {DType.float32: np.float64, DType.float64: np.longdouble}
MAX_ULP = 4
COUNT = 4000

pytestmark = [pytest.mark.parametrize("dtype", WIDER), pytest.mark.parametrize("target", TARGETS)]


def constant_power(exponent, x):
    return elementwise.apply("pow", x, x.builder.constant(exponent, x.dtype))


def softplus(x):
    return elementwise.apply("logaddexp", x, x.builder.constant(0, x.dtype))


@cache
def kernels(target, dtype):
    rules = {name: (partial(elementwise.apply, name), [dtype], dtype) for name in UNARY}
    rules |= {name: (partial(elementwise.apply, name), [dtype] * 2, dtype) for name in BINARY}
    rules |= {f"pow_{y}": (partial(constant_power, y), [dtype], dtype) for y in CONSTANT_EXPONENTS}
    rules["normal_cdf"] = (partial(elementwise.apply, "normal_cdf"), [dtype], dtype)
    rules["softplus"] = (softplus, [dtype], dtype)
    rules["exp_nonpositive"] = (exp_nonpositive, [dtype], dtype)
    return Kernels(rules, TARGETS[target], TARGETS[target].lanes(dtype))


def exact(name, dtype, *operands):
    with np.errstate(all="ignore"):
        if name in ("erf", "erfc") and dtype is DType.float64:
            # NumPy has neither, and `math.erfc` may itself be off by several ulp.
            function = getattr(ctypes.CDLL(ctypes.util.find_library("m")), f"{name}l")
            function.argtypes, function.restype = [ctypes.c_longdouble], ctypes.c_longdouble
            return np.array([function(x) for x in operands[0].tolist()])
        return FUNCTIONS[name].meaning(*(x.astype(WIDER[dtype]) for x in operands))


def arguments(rng, dtype, count):
    """Every exponent, the ranges where the functions bend, and the surroundings of their limits."""
    info = np.finfo(dtype.dtype)
    limits = np.log(np.array([info.max, info.smallest_normal, info.smallest_subnormal], float))
    parts = [rng.uniform(-end, end, count) for end in (0.5, 1, 2, 6, 30, limits[0], 2**21)]
    parts.append(rng.choice([-1, 1], count) * 2 ** rng.uniform(-60, 70, count))
    parts.append(
        rng.choice([-1, 1], count) + rng.normal(size=count) * 2 ** rng.uniform(-50, 0, count)
    )
    parts.append(rng.choice(limits, count) + rng.uniform(-2, 2, count))
    parts.append(np.round(2 ** rng.uniform(0, 40, count)) * (np.pi / 2))
    # The float64 that lies closest to a multiple of pi / 2.
    parts.append([6381956970095103 * 2.0**797] if dtype is DType.float64 else [])
    ordinary = np.concatenate(parts).astype(dtype.dtype)
    bits = random_bits(rng, dtype, 2 * count)
    return np.concatenate([ordinary, bits[~np.isnan(bits)], special_values(dtype)])


def argument_pairs(name, rng, dtype, count):
    x = arguments(rng, dtype, count)
    with np.errstate(all="ignore"):
        if name == "pow":  # Exponents whose results spread over the whole range.
            reach = -1.02 * np.log(np.finfo(dtype.dtype).smallest_subnormal)
            related = rng.uniform(-reach, reach, len(x)) / np.log(np.abs(x))
            related = np.where(x < 0, np.round(related), related)
        else:
            related = x * rng.uniform(-3, 3, len(x))
        y = np.concatenate([rng.permutation(x), related.astype(dtype.dtype)])
    special_x, special_y = all_pairs(special_values(dtype))
    return np.concatenate([x, x, special_x]), np.concatenate([y, special_y])


def assert_accurate(actual, expected, *operands):
    errors = ulp_errors(actual, expected)
    worst = errors.argmax()
    case = f"{[x[worst] for x in operands]} gives {actual[worst]!r}, not {expected[worst]!r}"
    assert errors[worst] <= MAX_ULP, case


@pytest.mark.parametrize("name", UNARY)
def test_unary_function_is_accurate(name, dtype, target):
    x = arguments(np.random.default_rng(0), dtype, COUNT)
    assert_accurate(kernels(target, dtype).run(name, x), exact(name, dtype, x), x)


@pytest.mark.parametrize("name", BINARY)
def test_binary_function_is_accurate(name, dtype, target):
    x, y = argument_pairs(name, np.random.default_rng(1), dtype, COUNT)
    actual, expected = kernels(target, dtype).run(name, x, y), exact(name, dtype, x, y)
    if name == "logaddexp" and dtype is DType.float64:
        # Its two terms may cancel, as they do in NumPy, which leaves an absolute bound.
        cancels = (np.maximum(x, y) < 0) & (np.abs(expected) < 1)
        assert np.abs(actual[cancels] - expected[cancels]).max() <= 2 * np.finfo(float).eps
        x, y, actual, expected = (values[~cancels] for values in (x, y, actual, expected))
    assert_accurate(actual, expected, x, y)


@pytest.mark.parametrize("exponent", CONSTANT_EXPONENTS)
def test_constant_exponent_is_accurate(exponent, dtype, target):
    x = arguments(np.random.default_rng(2), dtype, COUNT // 10)
    expected = exact("pow", dtype, x, np.full_like(x, exponent))
    assert_accurate(kernels(target, dtype).run(f"pow_{exponent}", x), expected, x)


def test_logaddexp_with_a_constant_zero_is_accurate(dtype, target):
    x = arguments(np.random.default_rng(5), dtype, COUNT)
    expected = exact("logaddexp", dtype, x, np.zeros_like(x))
    assert_accurate(kernels(target, dtype).run("softplus", x), expected, x)


def test_exp_nonpositive_is_accurate_or_flushes(dtype, target):
    x = -np.abs(arguments(np.random.default_rng(3), dtype, COUNT))
    actual, expected = kernels(target, dtype).run("exp_nonpositive", x), exact("exp", dtype, x)
    flushed = (actual == 0) & (expected < np.finfo(dtype.dtype).smallest_normal)
    assert flushed[x < -1000].all()
    assert_accurate(actual[~flushed], expected[~flushed], x[~flushed])


def test_normal_cdf_errs_no_more_than_a_rounded_argument_would(dtype, target):
    x = arguments(np.random.default_rng(4), dtype, COUNT)
    with np.errstate(all="ignore"):
        expected = exact("erfc", dtype, x.astype(float) * -np.sqrt(0.5)) / 2
    errors = ulp_errors(kernels(target, dtype).run("normal_cdf", x), expected)
    assert (errors <= MAX_ULP + 2 * np.nan_to_num(x).clip(-40, 0) ** 2).all()
    ends = np.array([-np.inf, -40, -0.0, 0, 9, np.inf], dtype.dtype)
    assert kernels(target, dtype).run("normal_cdf", ends).tolist() == [0, 0, 0.5, 0.5, 1, 1]


def test_results_that_people_expect_exactly_are_exact(dtype, target):
    def run(name, *operands):
        arrays = [np.array(x, dtype.dtype) for x in operands]
        return kernels(target, dtype).run(name, *arrays).tolist()

    for name in ("exp", "exp_nonpositive", "cos", "cosh", "erfc"):
        assert run(name, [0]) == [1], name
    for name in ("tanh", "erf"):
        assert run(name, [-np.inf, -20, 20, np.inf]) == [-1, -1, 1, 1], name
    assert run("erfc", [-np.inf, -30, 30, np.inf]) == [2, 2, 0, 0]
    assert run("exp", [-np.inf, -1e9]) == [0, 0]
    assert run("log2", [2.0**n for n in range(-149, 128)]) == list(range(-149, 128))
    assert run("log10", [10**n for n in range(11)]) == list(range(11))
    limit = 2 ** np.finfo(dtype.dtype).nmant
    powers = [(x, y, x**y) for x in range(-200, 200) for y in range(53) if abs(x**y) < limit]
    bases, exponents, results = zip(*powers, strict=True)
    assert run("pow", bases, exponents) == list(results)
