"""Activations, pools and the other layers without weights."""

import numpy as np
import pytest

from stagec import Dim, DType, StagecError, TensorType, compilation, nn
from stagec import functional as F

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 6, 7), np.float32)


def adaptive_mean(x, rows, columns):
    def stretches(size, parts):
        return [slice(i * size // parts, -(-(i + 1) * size // parts)) for i in range(parts)]

    means = [[x[..., r, c].mean((2, 3)) for c in stretches(7, columns)] for r in stretches(6, rows)]
    return np.transpose(means, (2, 3, 0, 1))


def test_values():
    pairs = [
        (nn.Identity(3, unused=1), lambda x: x),
        (nn.Dropout(0.1), lambda x: x),
        (nn.ReLU(inplace=True), F.relu),
        (nn.SiLU(), F.silu),
        (nn.GELU(), F.gelu),
        (nn.GELU("tanh"), lambda x: F.gelu(x, approximate="tanh")),
        (nn.Flatten(), lambda x: x.reshape(2, -1)),
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), lambda x: F.max_pool2d(x, 3, 2, 1, 1, True)),
        (nn.AvgPool2d(2, None, 1, False, False), lambda x: F.avg_pool2d(x, 2, 2, 1, False, False)),
    ]
    run = compilation.compile(lambda x: [(layer(x), fn(x)) for layer, fn in pairs])(IMAGES)
    for actual, expected in run(IMAGES):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("shape", [IMAGES.shape, (2, 3, Dim("h", min=6), Dim("w", min=6))])
def test_adaptive_pools(shape):
    sizes = {1: (1, 1), (3, 4): (3, 4), (None, 2): (6, 2)}
    pools = [nn.AdaptiveAvgPool2d(size) for size in sizes]
    run = compilation.compile(lambda x: [p(x) for p in pools])(TensorType(DType.float32, shape))
    for actual, size in zip(run(IMAGES), sizes.values(), strict=True):
        np.testing.assert_allclose(actual, adaptive_mean(IMAGES, *size), atol=1e-6)


@pytest.mark.parametrize("container", [nn.Sequential, lambda *layers: nn.ModuleList(layers)])
def test_they_are_no_call_sites(container):
    layers = container(nn.ReLU(), nn.Dropout(), nn.ReLU(), nn.Dropout())
    staged = compilation.stage(lambda x: [layer(x) for layer in layers])(IMAGES)
    assert len(list(staged._program.entry.reachable())) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dropout(2),
        lambda: nn.GELU("fast"),
        lambda: nn.MaxPool2d(0),
        lambda: nn.MaxPool2d(2, return_indices=True),
        lambda: nn.AdaptiveAvgPool2d((1, 2, 3)),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(StagecError):
        build()
