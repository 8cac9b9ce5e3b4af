"""Transposed convolutions, by phases and as a matmul whose products overlap."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from stagec import Dim, TensorType
from stagec import functional as F
from stagec.compilation import stage
from stagec.compiler.codegen.cpu.host import module as host
from stagec.compiler.passes.phases import choose_phases
from stagec.ir import ops
from stagec.runtime.target import VECTOR_LEVELS, host_target
from tests.functional.convolutions import transposed
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_contractions import weight
from tests.reference import interpret

FUNCTIONS = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}
#: The shape of the weight, the settings, and the spatial sizes of some inputs.
LAYERS = {
    "joined": ((5, 20, 8), {"stride": 4, "padding": 5}, [[2], [330]]),
    "one_filter": ((400, 1, 64), {"stride": 32, "padding": 3}, [[1], [13]]),
    "uneven": ((3, 150, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}, [[1, 1], [3, 9]]),
    "gaps": ((4, 9, 1, 2, 2), {"stride": (2, 1, 3), "groups": 2}, [[2, 3, 7]]),
    "depthwise": ((70, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 70}, [[3, 5]]),
}


def layer_of(name, dtype=np.float32):
    """The layer with a bias and an activation, its weights, and the same in NumPy."""
    shape, options, _ = LAYERS[name]
    w, bias = normal(*shape, dtype=dtype), normal(shape[1] * options.get("groups", 1), dtype=dtype)

    def layer(x):
        return F.relu(FUNCTIONS[w.ndim](x, weight("w", w), weight("bias", bias), **options))

    return layer, {"w": w, "bias": bias}, lambda x: np.maximum(transposed(x, w, bias, **options), 0)


@pytest.mark.parametrize(("name", "level"), list(zip(LAYERS, itertools.cycle(VECTOR_LEVELS))))
def test_any_size_and_no_product_with_padding(name, level):
    layer, weights, oracle = layer_of(name)
    w = weights["w"]
    w[(0,) * w.ndim] = np.inf
    run = Compiled(layer, ["n", len(w), *"abc"[: w.ndim - 2]], level=level, weights=weights)
    for batch, sizes in zip([2, 1], LAYERS[name][2], strict=False):
        x = normal(batch, len(w), *sizes)
        x[(-1,) * x.ndim] = np.inf
        assert_close(run(x)[0], oracle(x))


@pytest.mark.parametrize("name", LAYERS)
def test_the_internal_op_means_the_same(name):
    layer, weights, oracle = layer_of(name)
    x = normal(1, len(weights["w"]), *LAYERS[name][2][-1][:-1], 32)
    program = stage(layer)(x)._program
    program = replace(program, entry=choose_phases(program.entry, host_target(), quantizes=False))
    assert any(isinstance(node.op, ops.PhasedConv) for node in program.entry.nodes)
    assert_close(interpret(program, [x], weights)[0], oracle(x))


def test_filters_that_are_narrow_arguments():
    x, w = normal(1, 6, 9, dtype=ml_dtypes.bfloat16), normal(6, 11, 4, dtype=ml_dtypes.bfloat16)
    types = (TensorType(array.dtype, array.shape) for array in (x, w))
    run = Compiled(lambda x, w: F.conv_transpose1d(x, w, stride=2), *types)
    assert_close(run(x, w)[0], transposed(x, w, stride=2), tolerance=2**-8)


def test_filters_that_a_dim_picks_from_a_weight():
    w, x = normal(3, 11, 9), normal(1, 3, 9)

    def layer(x, y):
        return F.conv_transpose1d(x, weight("w", w)[..., y.shape[0] : y.shape[0] + 2], stride=2)

    run = Compiled(layer, x.shape, [Dim("n", max=7)], weights={"w": w})
    assert_close(run(x, normal(5))[0], transposed(x, w[..., 5:7], stride=2))


@pytest.mark.parametrize(("depth", "window"), [(16, 4), (256, 2)], ids=["phases", "matmul"])
def test_one_kernel_has_the_bias_and_the_activation(depth, window):
    w, bias, x = normal(depth, 16, window, window), normal(16), normal(1, 3, 8, depth)

    def layer(x):
        y = F.conv_transpose2d(x.permute(0, 3, 1, 2), weight("w", w), weight("bias", bias), 2)
        return F.relu(y).permute(0, 2, 3, 1)

    run = Compiled(layer, x.shape, weights={"w": w, "bias": bias})
    expected = np.maximum(transposed(x.transpose(0, 3, 1, 2), w, bias, 2), 0)
    assert_close(run(x)[0], expected.transpose(0, 2, 3, 1))
    assert run.executable.stats.kernels == 1 or not run.is_on_cpu


def test_filters_are_quantized():
    w, x = normal(128, 32, 4), normal(1, 128, 40)
    run = Compiled(
        lambda x: F.conv_transpose1d(x, weight("w", w), stride=2),
        x.shape, weights={"w": w}, quantize="int8",
    )  # fmt: skip
    assert sum(item.nbytes for item in run.executable.program.stored) < w.nbytes / 3
    assert_close(run(x)[0], transposed(x, w, stride=2), tolerance=0.02)


def test_there_are_tasks_for_64_threads(monkeypatch):
    emit_kernel, tasks = host.emit_kernel, []

    def counting(unit, name, graph, *rest):
        kernel = emit_kernel(unit, name, graph, *rest)
        tasks.extend(kernel.tasks for x in graph.nodes if isinstance(x.op, ops.PhasedConv))
        return kernel

    monkeypatch.setattr(host, "emit_kernel", counting)
    w = normal(128, 64, 16)
    run = Compiled(
        lambda x: F.conv_transpose1d(x, weight("w", w), stride=8), [1, 128, 400], weights={"w": w}
    )
    assert not run.is_on_cpu or min(tasks) >= 64
