"""Differential tests in one line: `check(lambda xp, x: xp.tril(x), array)`."""

from dataclasses import dataclass

import numpy as np

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.ir.dtypes import as_dtype
from tests.reference import interpret

#: The error allowed, relative to a result's magnitude or to 1: a few roundings of each dtype.
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def sample(*shape, dtype="float32", seed=0):
    """Seeded values: normal for floats, from -9 to 9 for signed integers."""
    dtype, generator = as_dtype(dtype), np.random.default_rng([seed, *shape])
    if dtype.is_float:
        return np.asarray(generator.standard_normal(shape)).astype(dtype.dtype)
    low, high = (0, 2) if dtype.is_bool else (-9 if dtype.is_signed else 0, 10)
    return np.asarray(generator.integers(low, high, shape)).astype(dtype.dtype)


def widened(array):
    return array.astype(np.float64) if as_dtype(array.dtype).is_float else array


def assert_close(actual, expected, dtype=None, label=""):
    """Compares shape, dtype and values. `dtype` defaults to that of `expected`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    dtype = as_dtype(expected.dtype if dtype is None else dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype.dtype), label
    if dtype.is_float:
        limit = TOLERANCES[dtype.name]
        np.testing.assert_allclose(widened(actual), widened(expected), limit, limit, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)


def spec_of(array, symbolic=False):
    """The type of `array`. With `symbolic`, each size but 1 is a dim, and equal sizes one dim."""
    return TensorType(
        array.dtype, [Dim(f"n{size}") if symbolic and size != 1 else size for size in array.shape]
    )


@dataclass
class Case:
    function: object
    arrays: tuple
    oracle: object
    dtype: object

    def __repr__(self):
        operands = ", ".join(str(spec_of(array)) for array in self.arrays)
        return f"line {self.function.__code__.co_firstlineno} on {operands}"

    def verify(self, actual, label):
        with np.errstate(all="ignore"):
            wide = [widened(array) for array in self.arrays]
            expected = np.asarray(self.oracle(*wide) if self.oracle else self.function(np, *wide))
        dtype = self.dtype
        if dtype is None and expected.dtype.kind == "f":
            floats = [array.dtype for array in self.arrays if as_dtype(array.dtype).is_float]
            dtype = floats[0] if floats else "float32"
        assert_close(actual, expected, dtype, f"{self}, {label}")


def case(function, *arrays, oracle=None, dtype=None):
    """`function(F, *tensors)` must equal `oracle(*arrays)`, or else `function(np, *arrays)`.

    The oracle computes in float64. Unless `dtype` is given, a float result must have the dtype of
    the first float operand, or float32, and any other the oracle's.
    """
    return Case(function, tuple(map(np.asarray, arrays)), oracle, dtype)


def check_all(cases, symbolic=False, compiled=True):
    """Stages the cases as one program, and checks it interpreted and, if `compiled`, compiled."""
    cases = list(cases)
    arrays = [list(case.arrays) for case in cases]

    def program(operands):
        return [case.function(F, *own) for case, own in zip(cases, operands, strict=True)]

    staged = compilation.stage(program)([[spec_of(x, symbolic) for x in own] for own in arrays])
    flat = [array for own in arrays for array in own]
    for case, result in zip(cases, interpret(staged._program, flat), strict=True):
        case.verify(result, "interpreted")
    if compiled:
        for case, result in zip(cases, staged.compile()(arrays), strict=True):
            case.verify(result, "compiled")


def check(function, *arrays, oracle=None, dtype=None, symbolic=False):
    """`check_all` for one `case`."""
    check_all([case(function, *arrays, oracle=oracle, dtype=dtype)], symbolic)
