"""Every function of the Array API standard, against its reference, `array_api_strict`."""

import dataclasses
import inspect
import warnings

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagec import DType, Tensor
from stagec import functional as F
from tests.array_api.calls import METHODS, calls_of
from tests.processes import ROOT
from tests.random_programs.drawing import example_count

strict.set_array_api_strict_flags(api_version=F.__array_api_version__)

#: The names of the reference that are its own, or belong to a later standard.
NOT_IN_THE_STANDARD = {"Device", "broadcast_shapes", "isin"}
#: What `docs/limits.md` lists as left out.
LEFT_OUT = {"complex64", "complex128", "imag", "fft", "linalg"}
NAMES = {x for x in strict.__all__ if "strict" not in x.lower() and x[0] != "_"}
NAMES -= NOT_IN_THE_STANDARD
FUNCTIONS = sorted(x for x in NAMES - LEFT_OUT if inspect.isfunction(getattr(strict, x)))
QUICK = {"floor_divide", "getitem"}
#: The standard does not say which of two zeros these give.
ANY_ZERO = {"clip", "matmul", "max", "maximum", "min", "minimum", "sign", "tensordot", "vecdot"}
ANY_ZERO |= {"mean", "sum", *(x for x in FUNCTIONS if x.startswith("unique"))}


def converted(value, array, dtype):
    """An argument with one library's arrays and dtypes in place of NumPy's."""
    if isinstance(value, list | tuple):
        return type(value)(converted(entry, array, dtype) for entry in value)
    if isinstance(value, np.dtype):
        return dtype(value.name)
    return array(value.copy()) if isinstance(value, np.ndarray) else value


def run(library, name, call):
    function = METHODS[name][0] if name in METHODS else getattr(library, name)
    array = Tensor if library is F else strict.asarray

    def own(value):
        return converted(value, array, lambda name: getattr(library, name))

    with warnings.catch_warnings(action="ignore"):
        return plain(function(*own(call.args), **{k: own(x) for k, x in call.kwargs.items()}))


def plain(result):
    """A result of either library, made of NumPy's arrays, lists, dicts and the names of dtypes."""
    if hasattr(result, "__dlpack__"):
        return np.from_dlpack(result)
    if isinstance(result, DType | type(strict.int8)):
        return str(result).rpartition(".")[2]
    if dataclasses.is_dataclass(result) or hasattr(result, "_fields"):
        names = getattr(result, "_fields", None) or vars(result)
        return {name: plain(getattr(result, name)) for name in names}
    return list(map(plain, result)) if isinstance(result, list | tuple) else result


def assert_agree(name, call, actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_agree(name, call, *pair)
        return
    if not isinstance(expected, np.ndarray):
        assert actual == expected
        return
    if expected.dtype == np.float64 and not has_float64([*call.args, *call.kwargs.values()]):
        expected = expected.astype(np.float32)  # That is our default float.
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if name.startswith("empty"):
        return
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    facts = np.finfo(expected.dtype)
    near_zero = 8 * facts.eps if name in ("linspace", "logaddexp") else 4 * facts.smallest_subnormal
    np.testing.assert_allclose(actual, expected, 16 * facts.eps, near_zero)
    # The reference adds an initial zero to the totals, which NumPy does not.
    # NumPy takes a power of 0.5 as a root, which keeps a negative zero against the standard.
    is_root = "pow" in name and any(np.any(x == 0.5) for x in call.args)
    if name not in ANY_ZERO and not call.kwargs.get("include_initial") and not is_root:
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def has_float64(value):
    if isinstance(value, list | tuple):
        return any(map(has_float64, value))
    return isinstance(value, np.ndarray | np.dtype) and np.result_type(value) == np.float64


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[] if x in QUICK else pytest.mark.sweep)
        for x in [*FUNCTIONS, *METHODS]
    ],
)
@example_count(5)
@given(data=st.data())
def test_against_the_reference(name, data):
    call = data.draw(calls_of(name))
    assert_agree(name, call, run(F, name, call), run(strict, name, call))


@pytest.mark.parametrize("length", [3, 100, 100_000])
def test_a_running_total_keeps_the_sign_of_zero(length):
    x = np.full(length, -0.0, np.float32)
    x[-2] = 0
    assert F.cumulative_sum(x).to_numpy().tobytes() == np.cumsum(x).tobytes()
    assert not np.signbit(F.sum(x[:-3]).item())


def test_half_a_power_of_a_negative_zero_is_positive():
    assert not np.signbit(F.pow(np.float32([-0.0]), 0.5).item())


def test_only_what_the_manual_lists_is_left_out():
    assert {name for name in NAMES if not hasattr(F, name)} == LEFT_OUT
    limits = (ROOT / "docs" / "limits.md").read_text()
    assert [name for name in LEFT_OUT if f"`{name}`" not in limits] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signature(name):
    """Each parameter has the standard's place or name, and its default."""
    ours = inspect.signature(getattr(F, name)).parameters
    for position, theirs in enumerate(inspect.signature(getattr(strict, name)).parameters.values()):
        is_by_place = theirs.kind in (theirs.POSITIONAL_ONLY, theirs.VAR_POSITIONAL)
        own = list(ours.values())[position] if is_by_place else ours[theirs.name]
        if isinstance(theirs.default, int | float | str | None):
            assert own.default == theirs.default, theirs.name
        if theirs.kind is theirs.POSITIONAL_OR_KEYWORD:
            assert list(ours).index(theirs.name) == position
