"""Short rows, searches and pools, and the tasks that long reductions offer."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler.codegen.cpu.host import module as host
from stagec.compiler.driver import lower_to
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, normal, softmax

levels = pytest.mark.parametrize("level", VECTOR_LEVELS)


@levels
@pytest.mark.parametrize("length", [21, 32])
def test_short_rows_keep_their_own_statistics(level, length):
    def program(x):
        return F.layer_norm(x), F.softmax(F.tanh(x)), F.argmin(x, -1)

    run = Compiled(program, ["rows", length], level=level)
    for rows in (1, 16, 37):
        x = normal(rows, length)
        x[rows // 2, 3] = np.nan
        wide = x.astype(float)
        centered = wide - wide.mean(-1, keepdims=True)
        normed, weights, positions = run(x)
        assert_close(normed, centered / np.sqrt(centered.var(-1, keepdims=True) + 1e-5))
        assert_close(weights, softmax(np.tanh(wide)))
        np.testing.assert_array_equal(positions, x.argmin(-1))


@levels
def test_a_search_finds_the_first_wherever_it_is(level):
    run = Compiled(lambda x: F.argmax(x, -1), ["rows", "length"], level=level)
    for length in (1, 64, 128, 300):
        steps = np.triu(np.ones((length, length), np.float32))
        for x in (steps, np.where(steps, np.nan, np.inf).astype(np.float32)):
            np.testing.assert_array_equal(*run(x), np.arange(length))


def test_a_search_may_be_split():
    x = np.zeros((3, 70_001), np.float32)
    x[0, -1] = x[1, 40_000:] = 1
    (found,) = Compiled(lambda x: F.argmax(x, -1), x.shape)(x)
    assert found.tolist() == [70_000, 40_000, 0]


def pooled(x, reduce, window, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2], constant_values=fill)
    windows = sliding_window_view(padded, (window, window), (2, 3))
    return reduce(windows[:, :, ::stride, ::stride], (4, 5))


@pytest.mark.parametrize("sizes", [(11, 37), ("height", "width")], ids=["fixed", "dims"])
@pytest.mark.parametrize("settings", [(3, 2, 1), (5, 1, 2)])
def test_padded_pools_in_both_layouts(settings, sizes):
    def program(first, last):
        maxima = F.max_pool2d(F.permute_dims(last, (0, 3, 1, 2)), *settings)
        return F.avg_pool2d(first, *settings), F.permute_dims(maxima, (0, 2, 3, 1))

    x = normal(2, 20, 11, 37) - 3
    x[0, 1, 5, 20] = x[1, 19, 0, 0] = np.nan
    means, maxima = Compiled(program, [2, 20, *sizes], [2, *sizes, 20])(x, x.transpose(0, 2, 3, 1))
    assert_close(means, pooled(x.astype(float), np.mean, *settings, 0))
    np.testing.assert_array_equal(
        maxima.transpose(0, 3, 1, 2), pooled(x, np.max, *settings, -np.inf)
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(("settings", "kernels"), [((3, 1), 1), ((7, 7), 1), ((7, 1), 2)])
def test_only_large_overlapping_windows_are_pooled_axis_by_axis(settings, kernels):
    run = Compiled(lambda x: F.max_pool2d(x, *settings), (1, 8, 14, 14))
    assert run.executable.stats.kernels == kernels


def channels_last(function):
    def model(x):
        y = function(F.max_pool2d(F.permute_dims(x, (0, 3, 1, 2)), 1))
        return F.permute_dims(y, (0, 2, 3, 1))

    return model


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (F.sum, (1 << 22,)),
        (lambda x: F.max(x, 1), (9, 1 << 19)),
        (F.layer_norm, (1, 128, 128, 96)),
        (F.softmax, (12, 1 << 19)),
        (lambda x: F.mean(x, (1, 2)), (1, 128, 128, 256)),
        (lambda x: F.group_norm(x, 2), (1, 8, 512, 512)),
        (channels_last(F.instance_norm), (1, 128, 128, 128)),
        (channels_last(lambda x: F.max_pool2d(x, 3, 2, 1)), (1, 224, 224, 64)),
    ],
)
def test_there_are_tasks_for_64_threads(function, shape, monkeypatch):
    emit_kernel, tasks = host.emit_kernel, []

    def counting(unit, name, graph, *arguments):
        kernel = emit_kernel(unit, name, graph, *arguments)
        if any(x.type.size == np.prod(shape) for x in graph.parameters):
            tasks.append(kernel.tasks)
        return kernel

    monkeypatch.setattr(host, "emit_kernel", counting)
    lower_to(compilation.stage(function)(TensorType("float32", shape))._program, "codegen")
    assert min(tasks) >= 60
