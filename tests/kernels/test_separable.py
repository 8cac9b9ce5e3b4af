"""The 1x1 convolutions that run in the kernel of a depthwise one."""

import numpy as np
import pytest

from stagec import Dim
from stagec import functional as F
from stagec.runtime.target import VECTOR_LEVELS
from stagec.support import config
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_depthwise import reference, run


def conv(x, weight, **options):
    """A convolution of a tensor, or for the oracle of an array."""
    if isinstance(x, np.ndarray):
        return reference(x, weight, **options)
    return F.conv2d(x, F.asarray(weight), **options)


def relu(x):
    return np.maximum(x, 0) if isinstance(x, np.ndarray) else F.relu(x)


def silu(x):
    return x / (1 + np.exp(-x)) if isinstance(x, np.ndarray) else F.silu(x)


def pointwise(x, filters):
    return conv(x, normal(filters, int(x.shape[1]), 1, 1) / 4)


def depthwise(x, window=3, **options):
    channels = int(x.shape[1])
    return conv(x, normal(channels, 1, window, window), groups=channels, **options)


def block(x):
    return x + pointwise(relu(depthwise(relu(pointwise(x, 64) + 1), padding=1)), 8)


def with_a_shortcut_around_the_depthwise(x):
    wide = relu(pointwise(x, 32))
    return wide + depthwise(wide, padding=1)


def with_a_shortcut_around_the_projection(x):
    middle = depthwise(x)
    return middle * pointwise(middle, 8)


#: Each function of 8 channels, and its launches.
CASES = {
    "block": (block, 1),
    "strided": (lambda x: depthwise(silu(pointwise(x, 56)), 5, stride=2, padding=2), 1),
    "dilated": (lambda x: depthwise(pointwise(x, 32) + 1, dilation=2, padding=5), 1),
    "projected": (lambda x: relu(pointwise(silu(depthwise(x, stride=2)), 21)), 1),
    "sliced": (lambda x: depthwise(pointwise(x[:, 2:7, :, ::2], 32), padding=1), 1),
    "wide": (lambda x: pointwise(depthwise(pointwise(x, 96)), 96), 2),
    "mirrored": (lambda x: depthwise(pointwise(x, 32)[:, :, ::-1]), 2),
    "shortcut around the depthwise": (with_a_shortcut_around_the_depthwise, 2),
    "shortcut around the projection": (with_a_shortcut_around_the_projection, 2),
}


def check_case(name, shape=(2, 8, 21, 75), **how):
    (fn, kernels), x = CASES[name], normal(*shape)
    result, compiled = run(fn, x, **how)
    assert_close(result, fn(x))
    assert compiled.executable.stats.kernels == kernels or not compiled.is_on_cpu


@pytest.mark.parametrize("name", CASES)
def test_what_is_joined(name):
    check_case(name)


@pytest.mark.sweep
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("name", CASES)
def test_any_size_at_each_level(name, level):
    check_case(name, (1, 8, 70, 9), level=level, dynamic=True)


@pytest.mark.cpu_only
def test_a_block_of_any_size_gives_the_same_for_every_number_of_threads(monkeypatch):
    def on_channels_last(x):
        return F.permute_dims(block(F.permute_dims(x, (0, 3, 1, 2))), (0, 2, 3, 1))

    compiled = Compiled(on_channels_last, (Dim("n"), Dim("h"), Dim("w"), 8))
    for shape in [(0, 3, 3), (1, 1, 1), (3, 2, 5), (1, 67, 40)]:
        x, results = normal(*shape, 8), []
        for threads in (1, 3, 64):  # These may be more than the machine has cores.
            monkeypatch.setattr(config, "threads_for_a_run", lambda count=threads: count)
            results += compiled(x)
        assert_close(results[0], block(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1))
        assert all(np.array_equal(results[0], other) for other in results)


def test_zeros_that_the_program_pads_with_do_not_part_the_kernels():
    def fn(x, pad):
        return depthwise(
            pad(relu(pointwise(x, 32) + 1), [(0, 0), (0, 0), (0, 1), (0, 1)]), stride=2
        )

    x = normal(1, 8, 10, 12)
    result, compiled = run(lambda x: fn(x, F.pad), x)
    assert_close(result, fn(x, np.pad))
    assert compiled.executable.stats.kernels == 1 or not compiled.is_on_cpu


def test_the_first_convolution_of_a_net_is_an_expansion():
    def fn(x):
        stem = relu(conv(x, normal(32, 3, 3, 3), stride=2, padding=1))
        return pointwise(relu(depthwise(stem, padding=1)), 16)

    x = normal(2, 3, 23, 150)
    result, compiled = run(fn, x, dynamic=True)
    assert_close(result, fn(x))
    assert compiled.executable.stats.kernels == 2 or not compiled.is_on_cpu  # One pads the image.
