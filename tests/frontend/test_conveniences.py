"""What users of NumPy, PyTorch and JAX write out of habit gives their result, or an error."""

import functools

import numpy as np
import pytest

from stagec import (
    AxisError,
    DType,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    Tensor,
    compilation,
)
from stagec import functional as F
from tests.frontend.helpers import assert_equal, buffer, spec
from tests.helpers import assert_close, sample


def as_in_numpy(xp, x):
    reductions = x.sum, x.prod, x.mean, x.std, x.var, x.max, x.min, x.argmax, x.argmin, x.all, x.any
    return [
        *(reduce(axis=1, keepdims=True) for reduce in reductions),
        x.sum(),
        x.clip(0, 1),
        x.flatten(),
        x[:, :1].squeeze(1),
        x.reshape(-1),
        x.reshape(-1, 3),
        x.swapaxes(0, -1),
        x.transpose(),
        x.transpose(1, 0, 2),
        x[0].transpose(1, 0),
        xp.transpose(x[0], (0, 1)),
        xp.transpose(x, axes=(2, 0, 1)),
        *xp.split(x, 2),
        *xp.split(x, [1, -1, 9], axis=-1),
    ]


def test_methods_and_rearrangements_are_numpys():
    x = sample(4, 2, 6)
    run = compilation.compile(lambda x: as_in_numpy(F, x))(spec("n", 2, 6))
    for actual, expected in zip(run(x), as_in_numpy(np, x), strict=True):
        assert_close(actual, expected)
    with pytest.raises(ShapeError):
        run(x[:3])


def test_pytorchs_spellings():
    x = sample(2, 3, 4)
    assert_equal(Tensor(x).transpose(-2, -1), x.mT)
    assert_equal(Tensor(x).permute(2, 0, 1), x.transpose(2, 0, 1))
    assert_equal(Tensor(x).flatten(1).unsqueeze(0), x.reshape(1, 2, 12))


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x.transpose(0, 1), AxisError, r"write x\.T"),
        (lambda x: x.flatten(1, 0), AxisError, "lies after"),
        (lambda x: F.split(x, 2, 1), ShapeError, "2 equal parts"),
        (lambda x: F.split(x, 0), InvalidValueError, "at least 1"),
        (lambda x: F.layer_norm(x, x.shape[-1:]), InvalidTypeError, "not a shape"),
        (lambda x: F.rms_norm(x, [3]), InvalidTypeError, "not a shape"),
        (lambda x, y: x, InvalidTypeError, "missing a required argument: 'y'"),
        (lambda x: F.cond(True, lambda: x, lambda: x, x), InvalidTypeError, "too many"),
        (lambda x: F.while_loop(F.less, F.add, (x, x)), InvalidTypeError, "missing"),
    ],
)
def test_what_would_mean_something_else_is_refused(fn, error, message):
    with pytest.raises(error, match=message):
        compilation.stage(fn)(spec(2, 3))


def test_numpys_functions_give_numpys_results():
    x = Tensor([1.0, 3.0])
    assert [type(f(x)) for f in (np.sum, np.mean, np.std, np.max)] == [np.float32] * 4
    assert np.concatenate([x, x]).tolist() == [1, 3, 1, 3]
    assert compilation.compile(np.ndim)(x)(x) == 1
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 0)
    assert (3 in x, 2 in x, x.__array_namespace__()) == (True, False, F)


def test_a_dtype_equals_what_may_stand_for_it():
    for name in (np.float32, np.dtype("float32"), "float32"):
        assert DType.float32 == name
        assert DType.int32 != name
        assert DType(name) is DType.float32
    assert DType.float64 not in (None, "nonsense", 8)


def test_a_python_number_is_a_scalar_argument_of_its_kind():
    run = compilation.compile(lambda i, x: (i, x))(spec(dtype="int8"), spec(dtype="float64"))
    assert [result.item() for result in run(-3, 0.1)] == [-3, 0.1]
    assert run(0, 2)[1].item() == 2
    for bad in (1.0, True):
        with pytest.raises(InvalidTypeError, match=r"argument i was staged as int8\[\]"):
            run(bad, 0.0)
    for bad in (128, 2**70):
        with pytest.raises(InvalidValueError, match=f"argument i is {bad}"):
            run(bad, 0.0)
    with pytest.raises(InvalidTypeError, match="argument b"):
        compilation.compile(lambda b: None)(buffer())(1.0)


def test_a_number_in_one_branch_follows_the_other():
    def clamp(x):
        return F.cond(x > 0, lambda: (x, 1), lambda: (0.1, x))

    run = compilation.compile(clamp)(spec(dtype="float64"))
    assert [result.item() for result in (*run(2.0), *run(-2.0))] == [2, 1, 0.1, -2]


def test_keywords_mean_a_decorators_own_parameters():
    def subtract(a, b):
        return a - b

    swapped = functools.wraps(subtract)(lambda b, a: subtract(a, b))
    forwarding = functools.wraps(subtract)(lambda *args: subtract(*args))
    for fn in (swapped, forwarding):
        assert compilation.compile(fn)(spec(), spec())(a=5, b=1).item() == 4
