"""Formulas written by hand become their quicker forms, and near misses do not."""

import math

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from stagec.compiler import driver

X = np.linspace(-14, 16, 64, dtype=np.float32).reshape(4, 16)
C = math.sqrt(2 / math.pi)


def recognized(fn):
    staged = compilation.stage(lambda x: fn(F, x))(X)
    np.testing.assert_allclose(staged.compile()(X), fn(np, X.astype(float)), 1e-5, 1e-6)
    return driver.lower_to(staged._program, "recognize")


@pytest.mark.parametrize(
    ("is_gelu", "fn"),
    [
        (True, lambda xp, x: 0.5 * x * (1 + xp.tanh(C * (x + 0.044715 * x**3)))),
        (True, lambda xp, x: x * ((xp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) / 2)),
        (False, lambda xp, x: 0.5 * x * (1 + xp.tanh(0.8 * (x + 0.044715 * x**3)))),
        (False, lambda xp, x: 0.5 * -x * (1 + xp.tanh(C * (x + 0.044715 * x**3)))),
        (False, lambda xp, x: 0.5 * x * (2 + xp.tanh(C * (x + 0.044715 * x**3)))),
    ],
)
def test_tanh_gelu(is_gelu, fn):
    assert ("stage.gelu" in recognized(fn)) == is_gelu


@pytest.mark.parametrize(("is_mish", "constant"), [(True, 0), (False, 1)])
def test_mish_takes_one_exponential(is_mish, constant):
    text = recognized(lambda xp, x: x * xp.tanh(xp.logaddexp(x, constant)))
    assert ("stage.logaddexp" not in text) == is_mish


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gate_of_mish_is_accurate_to_its_limits(dtype):
    x = np.array([*np.linspace(-80, 30, 500), -np.inf, np.inf, np.nan, 1e30], dtype)
    gate = compilation.compile(lambda x: F.tanh(F.logaddexp(0, x)))(x)
    with np.errstate(invalid="ignore"):
        expected = np.tanh(np.logaddexp(0, x.astype(np.longdouble)))
    np.testing.assert_allclose(gate(x), expected, rtol=4 * np.finfo(dtype).eps)


def scaled(xp, y, axis=-1, other=None):
    return y / xp.sqrt(
        xp.mean(y * (y if other is None else other), axis=axis, keepdims=True) + 1e-5
    )


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("rms_norm", scaled),
        ("layer_norm", lambda xp, x: scaled(xp, x - xp.mean(x, axis=-1, keepdims=True))),
        ("rms_norm", lambda xp, x: scaled(xp, x - xp.mean(x, axis=0, keepdims=True))),
        ("rsqrt", lambda xp, x: scaled(xp, x, axis=0)),
        ("rsqrt", lambda xp, x: scaled(xp, x, other=2 * x)),
    ],
)
def test_a_norm_is_one_op_or_divides_once_for_each_row(op, fn):
    text = recognized(fn)
    assert f"stage.{op}" in text
    assert "stage.divide" not in text
