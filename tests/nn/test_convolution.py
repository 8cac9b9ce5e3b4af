"""Convolutions of any rank, their transposes, and the layers that go with them."""

import numpy as np
import pytest

from stagec import StagecError, TensorType, compilation, nn
from tests.functional.convolutions import convolution, transposed
from tests.nn.helpers import run
from tests.nn.test_layers import assert_close, sample


def result_type(function, *shapes):
    staged = compilation.stage(function)(*(TensorType("float32", shape) for shape in shapes))
    return str(staged._program.entry.results[0].type)


@pytest.mark.parametrize(
    ("layer", "shape", "widths", "mode"),
    [
        (nn.Conv1d(2, 3, 4, padding="same", padding_mode="reflect"), [6], [(1, 2)], "reflect"),
        (nn.Conv2d(2, 3, 2, 1, (0, 2), padding_mode="circular"), [3, 4], [(0, 0), (2, 2)], "wrap"),
        (nn.Conv3d(2, 3, 2, 1, 1, padding_mode="replicate"), [2, 3, 2], [(1, 1)] * 3, "edge"),
    ],
)
def test_padding_modes(layer, shape, widths, mode):
    x = sample(2, 2, *shape)
    result, w = run(layer, x)
    padded = np.pad(x, [(0, 0), (0, 0), *widths], mode)
    assert_close(result, convolution(padded, w["weight"], w["bias"]))


def test_a_transposed_convolution():
    x = sample(2, 4, 3, 5)
    result, w = run(nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (0, 1), 2, dilation=(1, 2)), x)
    assert w["weight"].shape == (4, 3, 3, 2)
    assert_close(result, transposed(x, w["weight"], w["bias"], 2, (1, 0), (0, 1), 2, (1, 2)))


def test_output_size():
    layer = nn.ConvTranspose1d(2, 3, 3, stride=2, padding=1)
    assert result_type(lambda x: layer(x, output_size=[10]), [2, 5]) == "float32[3, 10]"
    assert result_type(lambda x: layer(x, (1, 3, 9)), [1, 2, 5]) == "float32[1, 3, 9]"
    assert result_type(lambda x: layer(x[..., ::2], x.shape), [1, 2, "n"]) == "float32[1, 3, n]"
    for size, message in [([11], "from 9 to 10"), ([3, 10], "1 or 3 entries")]:
        with pytest.raises(StagecError, match=message):
            result_type(lambda x, size=size: layer(x, size), [1, 2, 5])


def test_an_output_size_that_only_the_call_knows():
    layer, x = nn.ConvTranspose1d(2, 9, 3, 2, 1, bias=False), sample(1, 2, 5)
    types = TensorType("float32", [1, 2, "n"]), TensorType("float32", ["m"])
    w = sample(2, 9, 3)
    grow = compilation.stage(lambda x, y: layer(x, y.shape))(*types).compile({"weight": w})
    assert_close(grow(x, sample(10)), transposed(x, w, None, 2, 1, 1))
    with pytest.raises(StagecError, match="output_size"):
        grow(x, sample(11))


def test_the_layers_of_a_model_of_one_axis():
    x = sample(2, 3, 8)
    layers = nn.BatchNorm1d(3), nn.LeakyReLU(0.2, True), nn.MaxPool1d(2), nn.AvgPool1d(2)
    result, weights = run(nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1)), x)
    w = {name[2:]: array[:, None] for name, array in weights.items()}
    y = (x - w["running_mean"]) / np.sqrt(w["running_var"] + 1e-5) * w["weight"] + w["bias"]
    peaks = np.maximum(y, 0.2 * y).reshape(2, 3, 4, 2).max(-1)
    assert_close(result, peaks.mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.BatchNorm1d(2), [5, 2], "float32[5, 2]"),
        (nn.BatchNorm3d(2), [1, 2, 3, 4, 5], "float32[1, 2, 3, 4, 5]"),
        (nn.MaxPool3d((1, 2, 2), ceil_mode=True), [2, 3, 4, 5], "float32[2, 3, 2, 3]"),
        (nn.AvgPool3d(2, divisor_override=1), [1, 2, 3, 4, 5], "float32[1, 2, 1, 2, 2]"),
        (nn.AdaptiveAvgPool3d((None, 2, 3)), [2, 3, 4, 5], "float32[2, 3, 2, 3]"),
        (nn.ConvTranspose3d(2, 1, 2, 2), [2, 3, 4, 5], "float32[1, 6, 8, 10]"),
    ],
)
def test_shapes(layer, shape, expected):
    assert result_type(layer, shape) == expected
    with pytest.raises(StagecError):
        result_type(layer, [1, 2, 2, 2, 2, 2])
