"""Elementwise, layout and indexing kernels on a simulated GPU."""

import re

import numpy as np
import pytest

from stagec import Accelerator, BufferType, Dim, StagecError, TensorType, compilation, vmap
from stagec import functional as F
from tests.gpu import ptxas
from tests.gpu.harness import GPU, compare, on_gpu, run_on
from tests.helpers import sample, spec_of


def ptx_of(function, *specs, arch="sm_90"):
    device = Accelerator(0, arch=arch)
    return compilation.compile(function)(*(on_gpu(spec, device) for spec in specs)).assembly()


def global_accesses(ptx):
    return set(re.findall(r"(ld|st)\.global(?:\.nc)?\.(\S+)", ptx))


@pytest.mark.parametrize(
    ("shape", "dtype", "symbolic"),
    [
        ((), "float32", False),
        ((7, 33), "float64", False),
        ((70, 1024), "bfloat16", False),
        ((331, 211), "float32", False),
        ((9, 37), "float16", True),
        ((9, 40), "float32", True),
        ((5, 3), "int8", True),
    ],
)
def test_rows_of_any_length_and_alignment(shape, dtype, symbolic):
    x, bias = sample(*shape, dtype=dtype), sample(*shape[-1:], dtype=dtype)
    compare(lambda x, bias: F.maximum(x * x + bias, x), x, bias, symbolic=symbolic, tolerance=0)


@pytest.mark.parametrize("symbolic", [False, True])
def test_layouts(symbolic):
    def layouts(x, y):
        return (
            F.concat([x, y[:, 1:]], axis=1) + 1,
            F.pad(x, ((1, 0), (3, 2))),
            F.flip(x, axis=1)[:, ::2] * 2,
            F.reshape(x[:, 1:], (-1,)),
        )

    compare(layouts, sample(130, 271), sample(130, 12), symbolic=symbolic, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "symbolic"),
    [
        ((72, 136), (1, 0), "bfloat16", False),
        ((2, 3, 30, 50), (0, 2, 3, 1), "float32", False),
        ((2, 30, 50, 3), (0, 3, 1, 2), "uint8", False),
        ((3, 67, 130), (0, 2, 1), "float64", True),
        ((5, 3), (1, 0), "bool", False),
    ],
)
def test_transposes(shape, axes, dtype, symbolic):
    x = sample(*shape, dtype=dtype)
    other = sample(*x.transpose(axes).shape, dtype=dtype, seed=1)

    def turn(x, other):
        return F.where(other == other[..., 0, None], F.permute_dims(x, axes), other)

    compare(turn, x, other, symbolic=symbolic, tolerance=0)


def test_a_transpose_moves_whole_vectors_through_shared_memory():
    ptx = ptx_of(lambda x: x.T, TensorType("float16", [1024, 2048]))
    assert global_accesses(ptx) == {("ld", "v4.b32"), ("st", "v4.b32")}
    assert "st.shared" in ptx


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fused_chain_makes_only_16_byte_accesses(dtype):
    specs = TensorType(dtype, [Dim("rows"), 768]), TensorType(dtype, [768])
    ptx = ptx_of(lambda x, bias: F.gelu(x + bias), *specs)
    assert global_accesses(ptx) == {("ld", "v4.b32"), ("st", "v4.b32")}


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_every_architecture_assembles(arch):
    ptx = ptx_of(F.softmax, TensorType("bfloat16", [Dim("rows"), 64]), arch=arch)
    assert f".target {arch}" in ptx
    assert [usage.stack_bytes for usage in ptxas.assemble(ptx, arch).values()] == [0]


@pytest.mark.parametrize(
    ("arch", "known"),
    [("sm_80a", "sm_80"), ("sm_85", "sm_80"), ("sm_99a", "sm_90"), ("sm_130", "sm_121")],
)
def test_an_unknown_architecture_gets_the_code_of_an_earlier_one(arch, known):
    assert f".target {known}\n" in ptx_of(F.softmax, TensorType("bfloat16", [8, 64]), arch=arch)


@pytest.mark.parametrize("symbolic", [False, True])
def test_buffer_stores_at_run_time_starts(symbolic):
    def record(cache, x, start, starts):
        F.buffer_store_slice(cache, x, (slice(None), start))
        vmap(lambda row, x, at: F.buffer_store_slice(row, x * 2, (at,)))(cache, x, starts)
        cache[:, 1, 1::2] += 1

    arrays = sample(3, 9, 20), sample(3, 2, 20), np.array(5), np.array([7, 0, 3])
    cache, *others = (spec_of(array, symbolic and array.ndim > 0) for array in arrays)
    specs = [
        BufferType(cache.dtype, [3, *cache.shape[1:]]),
        TensorType("float32", [3, 2, cache.shape[2]]),
        others[1],
        spec_of(arrays[3]),
    ]
    compare(record, *arrays, specs=specs, tolerance=0)


@pytest.mark.parametrize(("count", "symbolic"), [(5, False), (20_000, False), (20_000, True)])
def test_the_first_bad_index_is_reported(count, symbolic):
    table, indices = sample(10, 4), sample(count, dtype="int32")
    specs = spec_of(table), spec_of(indices, symbolic)
    take = compilation.compile(lambda table, at: table[at])(*map(on_gpu, specs))
    np.testing.assert_array_equal(take(table, indices).to_numpy(), table[indices])
    indices[count // 2], indices[-1] = -11, 77
    with pytest.raises(StagecError, match="-11"):
        take(table, indices).to_numpy()


def test_no_kernel_runs_after_a_failed_check():
    def record(log, position):
        log[position] = 1.0

    specs = BufferType("float32", [4]), TensorType("int64", [])
    with pytest.raises(StagecError, match="1000000"):
        run_on(GPU, record, np.zeros(4, np.float32), np.array(1_000_000), specs=specs)
