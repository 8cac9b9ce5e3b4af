"""A jitted function does with its Python numbers what the plain function does."""

import copy
import numbers

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagec import InvalidValueError, Tensor, jit
from stagec import functional as F

BYTES = Tensor(np.int8([1, 2, 3]))

REFUSALS = {
    "sum": (lambda x, n: x + n, 3, 300, InvalidValueError),
    "derived": (lambda x, n: x + n * 2, 3, 100, InvalidValueError),
    "maximum": (F.maximum, 2, 300, InvalidValueError),
    "unsigned": (lambda x, n: x.astype("uint64") + n, 3, -1, InvalidValueError),
    "exponent": (lambda x, n: x**n, 4, -1, InvalidValueError),
    "fill": (lambda x, n: F.full_like(x, n), 2.0, float("nan"), InvalidValueError),
    "division": (lambda x, n: x * (6 // n), 3, 0, ZeroDivisionError),
}


@pytest.mark.parametrize(("fn", "good", "bad", "error"), REFUSALS.values(), ids=REFUSALS)
def test_a_number_is_refused_as_without_jit(fn, good, bad, error):
    f = jit(fn)
    for _ in range(2):
        for function in (fn, f):
            with pytest.raises(error):
                function(BYTES, bad)
        assert_array_equal(f(BYTES, good), fn(BYTES, good))


def test_only_a_number_that_does_not_fit_gets_a_program_of_its_own(programs):
    f = jit(lambda x, n: (x < n, x * 1.0 * n**20))
    for n in (2, 3, 50, 2, 50, 1):
        less, product = f(BYTES, n)
        assert less.tolist() == [i < n for i in (1, 2, 3)]
        assert_array_equal(product, np.float32([1, 2, 3]) * np.float32(n**20))
    assert len(programs) == 2


def test_a_number_may_be_used_twice_in_each_of_many_steps(programs):
    def settle(x, s):
        for _ in range(40):
            s = 2.5 * s * (1 - s)
        return F.where((s > 0) & (s < 1), x * s, 0)

    f = jit(settle)
    for s in (0.25, 0.5):
        assert f(BYTES, s).tolist() == pytest.approx([0.6, 1.2, 1.8])
    assert len(programs) == 1


def scaled_if_possible(x, n):
    try:
        return x * (1 / n)
    except ZeroDivisionError:
        return x


LIKE_PYTHON = {
    "caught error": (scaled_if_possible, [0, 2, 0]),
    "isinstance": (lambda x, n: x * n if isinstance(n, float) else -x, [2.0, 2, 3.0]),
    "abstract class": (lambda x, n: x * n if isinstance(n, numbers.Integral) else -x, [2, 3, 2.0]),
    "type": (lambda x, n: x * n if type(n) is int else -x, [2, 2.0, 3]),
    "class": (lambda x, n: x * n if n.__class__ is float else -x, [2, 2.0]),
    "NumPy's test": (lambda x, n: x * n if np.isscalar(n) else -x, [2, 3]),
    "copy": (lambda x, n: x[: copy.deepcopy(n)], [1, 2]),
    "narrow NumPy scalar": (lambda x, n: x * 1.0 * (n + n), np.uint8([3, 200])),
}


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(("fn", "values"), LIKE_PYTHON.values(), ids=LIKE_PYTHON)
def test_results_are_those_without_jit(fn, values):
    f = jit(fn)
    for n in values:
        assert f(BYTES, n).tolist() == fn(BYTES, n).tolist()
