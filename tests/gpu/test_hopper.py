"""The kernels of `sm_90a`: products by `wgmma`, and launches that overlap their predecessors."""

import numpy as np
import pytest

from stagec import Accelerator
from stagec import functional as F
from stagec.compiler.codegen.gpu import wgmma
from stagec.compiler.codegen.gpu.builder import GpuBuilder
from stagec.compiler.codegen.gpu.matmul import dispatch
from tests.gpu import harness, ptxas
from tests.gpu.simulator import SimulatorError
from tests.gpu.test_attention import cached, operands, poison
from tests.gpu.test_matmul import TRANSPOSES, ptx_of, quick_first, weight
from tests.helpers import sample, spec_of

HOPPER = Accelerator(0, arch="sm_90a")
SHAPES = range(len(dispatch._WGMMA_CONFIGS))


def compare(function, *arrays, **options):
    ptx = ptx_of(function, *map(spec_of, arrays), arch="sm_90a")
    assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx
    return harness.compare(function, *arrays, device=HOPPER, **options)


def only_shape(patch_compiler, number=0, **changes):
    shape = dispatch._WGMMA_CONFIGS[number]._replace(**changes)
    patch_compiler(dispatch, "_WGMMA_CONFIGS", [shape])
    patch_compiler(dispatch, "_MMA_CONFIGS", [])


def integers(*shape, dtype="bfloat16"):
    """Their sums are exact."""
    return sample(*shape, dtype="int32").astype(dtype)


@pytest.mark.parametrize("turned", TRANSPOSES)
@pytest.mark.parametrize("number", SHAPES)
def test_every_shape_of_tile(patch_compiler, number, turned):
    only_shape(patch_compiler, number)
    matrices = integers(136, 328), integers(328, 264)
    compare(
        lambda a, b: (a.T if turned[0] else a) @ (b.T if turned[1] else b),
        *(x.T.copy() if turn else x for x, turn in zip(matrices, turned, strict=True)),
        tolerance=0,
    )


@pytest.mark.parametrize("number", quick_first(1, SHAPES[::-1]))
def test_packed_weights_and_an_epilogue(patch_compiler, number):
    only_shape(patch_compiler, number)
    w, arrays = integers(328, 72, dtype="float16"), [(70, 328), (70, 72)]
    compare(
        lambda x, y: F.relu(x @ weight("w", w)) + y,
        *(integers(*shape, dtype="float16") for shape in arrays),
        weights={"w": w},
        tolerance=0,
    )


def test_operands_that_are_evaluated_and_not_copied(patch_compiler):
    only_shape(patch_compiler, -1)
    compare(lambda a, b: a @ F.maximum(b, 0), integers(67, 144), integers(144, 40), tolerance=0)


def test_convolution():
    w = sample(64, 32, 3, 3, dtype="bfloat16")
    compare(
        lambda x: F.conv2d(x.permute(0, 3, 1, 2), weight("w", w), padding=1),
        sample(2, 11, 13, 32, dtype="bfloat16"),
        weights={"w": w},
    )


@pytest.mark.parametrize(
    ("head", "value", "dtype"),
    quick_first(1, [(64, 64, "bfloat16"), (128, 128, "bfloat16"), (128, 64, "float16")]),
)
def test_attention_over_a_partly_filled_cache(head, value, dtype):
    q, k, v = operands(70, 150, head, value, heads=(2, 1), dtype=dtype)
    poison(141, k, v)
    compare(cached, q, k, v, np.int32(141))


@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_a_thin_product_prefetches_its_weight(format):
    w, x = sample(256, 96), sample(1, 256)

    def function(x):
        return x @ weight("w", w)

    assert "prefetch.L2" in ptx_of(function, spec_of(x), arch="sm_90a", quantize=format)
    harness.compare(function, x, weights={"w": w}, quantize=format, device=HOPPER)


# The checks that stand in for hardware each catch a generator's mistake.


def multiply_on_a_simulator():
    with harness.simulated_gpus():
        compare(F.matmul, integers(128, 448), integers(448, 64))


def test_a_missing_fence_is_found(patch_compiler):
    only_shape(patch_compiler)
    patch_compiler(wgmma, "fence_shared_writes", lambda b: None)
    with pytest.raises(SimulatorError, match=r"since its last fence\.proxy\.async"):
        multiply_on_a_simulator()


def test_a_stage_that_is_refilled_under_a_running_product_is_found(patch_compiler):
    only_shape(patch_compiler, in_flight=0)
    wait = wgmma.wait
    patch_compiler(wgmma, "wait", lambda sums, lag=-1: wait(sums, lag + 1))
    with pytest.raises(SimulatorError, match=r"a race|since its last fence"):
        multiply_on_a_simulator()


def test_sums_that_are_read_before_their_wait_are_found(patch_compiler):
    patch_compiler(wgmma, "wait", lambda sums, lag=0: sums)
    spec = spec_of(integers(256, 256))
    with pytest.raises(AssertionError, match="ptxas has to repair"):
        ptxas.assert_accepted(ptx_of(F.matmul, spec, spec, arch="sm_90a"))


def test_a_load_before_the_previous_kernel_has_ended_is_found(patch_compiler):
    def start_only(b):
        b.emit("nvvm.griddepcontrol", [], [], {"kind": "#nvvm<grid_dep_action launch_dependents>"})

    patch_compiler(GpuBuilder, "await_predecessor", start_only)
    with pytest.raises(SimulatorError, match=r"before griddepcontrol\.wait"):
        multiply_on_a_simulator()
