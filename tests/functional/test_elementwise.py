"""Elementwise functions, and the dtypes in which their operands meet."""

import numpy as np
import pytest

from stagec import Dim, DType, StagecError, Tensor, TensorType, compilation
from stagec import functional as F
from tests.helpers import assert_close, case, check, check_all, sample

UNARY = """abs negative positive sign square floor ceil trunc round real conj isnan isinf isfinite
signbit logical_not sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh reciprocal"""
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
BINARY = f"""add subtract multiply divide floor_divide remainder maximum minimum {COMPARISONS}
logical_and logical_or logical_xor"""
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
SPECIAL = np.array([0, -0.0, 0.5, -1.5, 2.5, 7, np.inf, -np.inf, np.nan], np.float32)


def named(names, *arrays):
    return [case(lambda xp, *xs, n=name: getattr(xp, n)(*xs), *arrays) for name in names.split()]


def test_functions_of_floats():
    pairs = f"{BINARY} pow atan2 hypot logaddexp copysign"
    check_all(named(UNARY, SPECIAL) + named(pairs, SPECIAL[:, None], SPECIAL))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_bool], ids=str)
def test_arithmetic_in_every_dtype(dtype):
    x, y = sample(3, 1, dtype=dtype), sample(5, dtype=dtype)
    cases = named(BINARY, x, y) + named("abs sign square round isnan isfinite signbit", y)
    if dtype.is_integer:
        cases += named(BITWISE, x, abs(y)) + named("bitwise_invert", y)
    check_all(cases, compiled=dtype in (DType.uint8, DType.bfloat16))


def test_bools():
    x = np.array([False, True])
    check_all(named(f"add multiply maximum bitwise_xor {COMPARISONS}", x[:, None], x))


@pytest.mark.parametrize(
    ("dtypes", "function", "expected"),
    [
        ("float16", lambda x: x * 2.5 + np.float64(1), "float16"),
        ("int8", lambda x: x + np.int64(1), "int8"),
        ("int64", lambda x: x * 0.5, "float32"),
        ("int64 int64", F.divide, "float32"),
        ("int8", F.exp, "float32"),
        ("int64", F.mean, "float32"),
        ("bool", lambda x: x + 1, "int64"),
        ("bool", lambda x: F.where(x, 0.0, -1e9), "float32"),
        ("bool", lambda x: F.where(x, 0, 1), "int64"),
        ("float16 bfloat16", F.add, "float32"),
        ("int64 float16", F.add, "float16"),
        ("uint8 int8", F.add, "int16"),
        ("float32", lambda x: x + np.array(1.0), "float64"),
        ("float16", lambda x: x * x.shape[0] / x.shape[0] ** 0.5 * (1 / x.shape[0]), "float16"),
        ("int32", lambda x: x.shape[0] - x // x.shape[0], "int32"),
        ("int32", lambda x: x.shape[0] ** -1 * x, "float32"),
        ("bfloat16", lambda x: x * (x.shape[0] > 2), "bfloat16"),
        ("int8 int64", F.clip, "int8"),
    ],
)
def test_result_dtypes(dtypes, function, expected):
    seen = []
    specs = [TensorType(dtype, ["n"]) for dtype in dtypes.split()]
    compilation.stage(lambda *xs: seen.append(function(*xs).dtype))(*specs)
    assert seen == [DType[expected]]


def test_dims_as_scalars(symbolic):
    wide, narrow = sample(7, dtype="float64"), sample(300, dtype="int8")
    check_all(
        [
            case(lambda xp, x: x * x.shape[0] ** -0.5 + 1 / x.shape[0], wide),
            case(lambda xp, x: x / -((x.shape[0] + 0.1) ** 0.5) + 2 ** x.shape[0], wide),
            case(lambda xp, x: xp.where(x.shape[0] > 3, x, 0), wide),
            case(lambda xp, x: xp.where(x.shape[0] / 2 < 3, x, 0), wide),
            case(lambda xp, x: x[: xp.minimum(x.shape[0], 4)], wide),
            case(lambda xp, x: x * (x.shape[0] / 2 == 3.5), wide),
            case(lambda xp, x: x < x.shape[0], narrow),
        ],
        symbolic,
    )


def test_a_dim_is_not_wrapped_before_a_division():
    x = sample(260, dtype="int8")
    check(lambda xp, x: x // x.shape[0], x, oracle=lambda x: -(x < 0).astype("i1"), symbolic=True)


def test_comparisons_with_numbers_are_exact():
    small, large = np.array([0, 255], np.uint8), np.array([2**24, 2**24 + 1])
    check_all(
        [
            case(lambda xp, x: x > -1, small),
            case(lambda xp, x: xp.less_equal(256, x), small),
            case(lambda xp, x: x < 10**30, large),
            case(lambda xp, x: x == 2.0**24, large),
            case(lambda xp, x: xp.clip(x, -5, 300), small),
        ]
    )


def test_powers_and_clipping():
    check_all(
        [
            *[case(lambda xp, x, p=power: x**p, SPECIAL) for power in (0, 2, 3, 3.0, -1)],
            case(lambda xp, x: x**5, sample(6, dtype="int32")),
            case(lambda xp, x: xp.clip(x, -1, 2), SPECIAL),
            case(lambda xp, x: xp.clip(x, max=0.5), sample(6, dtype="int32")),
        ]
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 300, "300 does not fit in int8"),
        (lambda x: x**-1, "no integer power -1"),
        (lambda x: x + "1", "a tensor, an array or a number"),
        (lambda x: x + x.astype("uint64"), "no integer dtype holds both"),
        (lambda x: x * 1.0 & 1, "not defined for float32"),
        (lambda x: float(x.shape[0] ** 0.5), "known only at the call"),
    ],
)
def test_errors(function, message):
    with pytest.raises(StagecError, match=message):
        compilation.stage(function)(TensorType("int8", [Dim("n")]))


def test_questions_about_dtypes():
    assert F.result_type(F.uint64, F.int8, F.float16, 1.0) is F.float16
    assert F.can_cast(F.uint8, F.int16) and not F.can_cast(F.uint64, F.int64)
    assert F.isdtype(F.uint8, ("bool", "integral")) and not F.isdtype(F.bool, "numeric")
    assert F.finfo(F.bfloat16).eps == 2**-7
    assert F.iinfo(Tensor([1], "int8")).min == -128


def test_outside_a_capture():
    x = Tensor([1.0, 2.0])
    same = F.positive(x)
    x[0] = 5
    assert_close(same, np.float32([1, 2]))
    assert_close(F.add(np.float32([1, 1]), x), np.float32([6, 3]))
