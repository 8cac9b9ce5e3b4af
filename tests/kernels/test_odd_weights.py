"""Weights and inputs at the edges of a float's range, where a packed form could lose them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stagec import Quantization, TensorType, WeightError, compilation
from stagec import functional as F
from tests.helpers import sample
from tests.kernels.test_contractions import direct_convolution


@pytest.fixture(scope="module")
def convolve():
    def model(x):
        return F.conv2d(
            x, F.constant_external("w", TensorType("float32", [33, 35, 3, 3])), padding=1
        )

    run = compilation.compile(model)(TensorType("float32", [1, 35, 7, 8]))
    return lambda x, w: run.bind({"w": w})(x).to_numpy()


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("tap", [(0, 0), (1, 1), (2, 1)])
def test_a_convolution_with_an_odd_weight_gives_the_plain_sum(convolve, odd, tap):
    x, w = np.full((1, 35, 7, 8), 0.5, np.float32), sample(33, 35, 3, 3)
    w[32, 34, *tap] = odd
    inner = np.s_[..., 1:-1, 1:-1] if np.isfinite(odd) else ...
    assert_allclose(convolve(x, w)[inner], direct_convolution(x, w)[inner], 1e-5, 1e-4)


@pytest.mark.parametrize("outlier", [1e4, 1e12, np.inf])
def test_an_outlier_does_not_reach_the_outputs_that_give_it_no_weight(convolve, outlier):
    x, w = sample(1, 35, 7, 8), sample(33, 35, 3, 3)
    x[0, 34, 3, 4], w[:, :, 1, 1], w[:, :, 0, 2] = outlier, 0, 0
    assert_allclose(convolve(x, w), direct_convolution(x, w), 1e-4, 1e-4)


def projections(x):
    return [x @ F.constant_external(name, TensorType("float32", [64, 40])) for name in "qkv"]


@pytest.mark.parametrize(
    ("format", "bad", "good"),
    [
        ("float16", [1e5, -65520], [65519, np.inf, np.nan]),
        ("bfloat16", [3.4e38], [3e38, -np.inf]),
        ("int8", [np.inf, np.nan], [3e38]),
        ("int4", [-np.inf, np.nan, 3e38], [1e37]),
    ],
)
def test_a_weight_that_a_format_cannot_hold_is_refused(format, bad, good):
    x, weights = np.eye(64, dtype=np.float32)[5:6], {name: sample(64, 40) for name in "qkv"}
    run = compilation.compile(projections, quantize=format)(x)
    for weights["k"][5, 39] in bad:
        with pytest.raises(WeightError, match=r"(?s)weight 'k'.*skip=\['k'\].*test_odd_weights"):
            run.bind(weights)
    kept = compilation.compile(projections, weights, quantize=Quantization(format, skip=["k"]))(x)
    assert_allclose(kept(x)[1][0, 39].item(), bad[-1], 1e-6)
    for number in good:
        weights["k"][5, 39] = number
        assert_allclose(run.bind(weights)(x)[1][0, 39].item(), number, 0.01)


def test_what_is_computed_from_a_weight_is_checked_too():
    def scaled(x):
        return x @ (F.constant_external("w", TensorType("float32", [40, 64])).T * 1e5)

    x, w = sample(1, 64), sample(40, 64)
    with pytest.raises(WeightError, match="weight 'w'"):
        compilation.compile(scaled, {"w": w}, quantize="float16")(x)
    with pytest.raises(WeightError, match="a captured array"):
        compilation.compile(lambda x: x @ (w.T * 1e5), quantize="float16")(x)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, 1e36])
def test_a_huge_activation_meets_the_rounded_int4_weights(odd):
    w = sample(64, 40)
    run = compilation.compile(lambda x: x @ w, quantize="int4")(TensorType("float32", ["n", 64]))
    rounded, x = run(np.eye(64, dtype=np.float32)).to_numpy(), sample(2, 64)
    x[1, 37] = odd
    with np.errstate(invalid="ignore"):
        assert_allclose(run(x), (x[..., None] * rounded).sum(1), 1e-4, 1e-4)


def test_a_request_to_quantize_arguments_is_refused():
    with pytest.raises(ValueError, match=r"(?s)this program has none.*test_odd_weights"):
        compilation.compile(lambda x, w: x @ w, quantize="int8")(sample(1, 64), sample(64, 40))
