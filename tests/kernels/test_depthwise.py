"""Depthwise convolutions, and those with narrow groups."""

import itertools

import numpy as np
import pytest

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.ir import ops
from stagec.runtime.target import VECTOR_LEVELS, named_target
from tests.kernels.assembly import inner_loops
from tests.kernels.harness import Compiled, assert_close, normal


def reference(x, weight, stride=1, padding=0, dilation=1, groups=1):
    """The convolution of NCHW images, one tap at a time."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    filters, depth, *window = weight.shape
    height, width = (
        (size - (taps - 1) * dilation - 1) // stride + 1
        for size, taps in zip(x.shape[2:], window, strict=True)
    )
    total = 0
    for i, j in itertools.product(*map(range, window)):
        inputs = x[:, :, i * dilation :: stride, j * dilation :: stride][:, :, :height, :width]
        grouped = inputs.reshape(len(x), groups, depth, height, width)
        taps = weight[:, :, i, j].astype(np.float64).reshape(groups, -1, depth)
        total = total + np.einsum("ngchw,gfc->ngfhw", grouped, taps)
    return total.reshape(len(x), filters, height, width)


def channels_last(fn):
    return lambda x, *rest: F.permute_dims(fn(F.permute_dims(x, (0, 3, 1, 2)), *rest), (0, 2, 3, 1))


def run(fn, x, *others, level=None, last=True, dynamic=False):
    """`fn` of NCHW images, which lie in memory with their channels `last` or first."""
    shape = [Dim("n"), x.shape[1], Dim("h"), Dim("w")] if dynamic else x.shape
    order = (0, 2, 3, 1) if last else (0, 1, 2, 3)
    types = [TensorType(x.dtype, [shape[axis] for axis in order])]
    types += [TensorType(other.dtype, other.shape) for other in others]
    compiled = Compiled(channels_last(fn) if last else fn, *types, level=level)
    (result,) = compiled(np.ascontiguousarray(x.transpose(order)), *others)
    return result.transpose(np.argsort(order)), compiled


#: The shapes of the images and of the weight, and the options.
CASES = {
    "3x3": ((2, 40, 19, 70), (40, 1, 3, 3), {"padding": 1, "groups": 40}),
    "strided": ((1, 21, 23, 9), (21, 1, 5, 5), {"stride": 2, "padding": 2, "groups": 21}),
    "patches": ((1, 9, 17, 83), (9, 1, 8, 8), {"stride": 8, "groups": 9}),
    "dilated": ((1, 16, 14, 11), (16, 1, 3, 3), {"dilation": 3, "padding": 7, "groups": 16}),
    "long": ((1, 9, 1, 300), (9, 1, 1, 31), {"groups": 9}),
    "multiplier": ((1, 11, 6, 7), (33, 1, 3, 2), {"padding": 1, "groups": 11}),
    "groups of 4": ((1, 20, 9, 9), (20, 4, 3, 3), {"padding": 1, "groups": 5}),
    "groups of 3 to 8": ((1, 9, 7, 12), (24, 3, 3, 3), {"stride": 2, "groups": 3}),
    "photograph": ((1, 3, 35, 270), (3, 3, 3, 3), {"padding": 1}),
}


def check_case(name, **how):
    shape, weight_shape, options = CASES[name]
    x, weight, bias = normal(*shape), normal(*weight_shape), normal(weight_shape[0])
    result, _ = run(
        lambda x: F.relu(F.conv2d(x, F.asarray(weight), F.asarray(bias), **options)), x, **how
    )
    assert_close(result, np.maximum(reference(x, weight, **options) + bias[:, None, None], 0))


@pytest.mark.parametrize("name", CASES)
def test_windows_and_groups(name):
    check_case(name)


@pytest.mark.parametrize("name", ["strided", "patches", "long", "photograph"])
def test_images_with_their_channels_first(name):
    check_case(name, last=False)


@pytest.mark.parametrize("last", [True, False])
def test_three_axes(last):
    x, weight = normal(1, 9, 5, 6, 11), normal(9, 1, 3, 2, 3)

    def fn(x):
        x = F.moveaxis(x, -1, 1) if last else x
        return F.conv3d(x, F.asarray(weight), stride=(2, 1, 1), padding=1, groups=9)

    stored = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x
    (result,) = Compiled(fn, stored.shape)(stored)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0), (0, 0)])
    planes = [
        sum(reference(padded[:, :, z + k], weight[:, :, k], padding=1, groups=9) for k in range(3))
        for z in (0, 2, 4)
    ]
    assert_close(result, np.stack(planes, 2))


@pytest.mark.sweep
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_windows_and_groups_of_any_size_at_each_level(name, last, level):
    check_case(name, last=last, level=level, dynamic=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float64", 1e-14)])
def test_a_weight_that_is_an_argument(dtype, tolerance):
    x, weight = normal(1, 12, 9, 10, dtype=dtype), normal(12, 1, 3, 3, dtype=dtype)
    result, _ = run(lambda x, w: F.conv2d(x, w, groups=12), x, weight, dynamic=True)
    assert result.dtype == dtype
    assert_close(result, reference(x, weight, groups=12), tolerance)


@pytest.mark.parametrize("last", [True, False])
def test_a_nan_reaches_only_the_windows_that_hold_it(last):
    x, weight = normal(1, 16, 12, 12), normal(16, 2, 3, 3)
    x[0, 5, 11, 0], x[0, 8, 4, 11] = np.nan, np.inf
    result, _ = run(lambda x: F.conv2d(x, F.asarray(weight), padding=1, groups=8), x, last=last)
    assert_close(result, reference(x, weight, padding=1, groups=8))


def test_the_op_evaluates_as_the_convolution_does():
    x, weight = normal(2, 6, 9, 8), normal(9, 2, 3, 2)
    op = ops.DepthwiseConv((2, 2), (3, 3), (1, 1), (1, 1), 3)
    result = op.evaluate(x.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0))
    assert_close(result.transpose(0, 3, 1, 2), reference(x, weight, 2, 1, 3, 3))


@pytest.mark.sweep
@pytest.mark.cpu_only
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_no_window_spills_its_sums(level):
    def windows(x):
        sizes = itertools.product((3, 5, 13), (1, 2))
        return [F.conv2d(x, F.asarray(normal(16, 1, k, k)), stride=s, groups=16) for k, s in sizes]

    def both_layouts(first, last):
        return windows(first), [F.moveaxis(y, 1, -1) for y in windows(F.moveaxis(last, -1, 1))]

    types = [TensorType("float32", shape) for shape in [(1, 16, 64, 64), (1, 64, 64, 16)]]
    program = compilation.stage(both_layouts)(*types)._program
    loops = inner_loops(driver.lower_to(program, "assembly", named_target(level)))
    tiles = [loop for loop in loops if loop.function.startswith("stencil") and loop.multiply_adds]
    assert len({loop.function for loop in tiles}) == 12
    assert [loop.function for loop in tiles if loop.stack_accesses] == []
