"""Tensors on a GPU: moving them, lazy ops, `jit`, `vmap`, calls, and mixed devices."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagec
from stagec import CPU, Accelerator, BufferType, DeviceRef, DType, Tensor, TensorType, nn
from stagec import functional as F
from stagec.compilation import compile, stage
from tests.gpu.harness import GPU

A = np.arange(12, dtype=np.float32).reshape(3, 4)
MIXED = r"(?s)(?=.*CPU\(\))(?=.*Accelerator\(0)"


def on_gpu(data, dtype=None):
    return Tensor(data, dtype, GPU)


def holds(tensor, expected, device=GPU):
    assert tensor.device == device
    assert_allclose(tensor.to_numpy(), expected, rtol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", list(DType))
def test_data_goes_there_and_back(dtype):
    array = A.astype(dtype.dtype)
    there = Tensor(array.T).to(Accelerator(0, arch="sm_90"))
    assert (there.device, there.dtype, there.type) == (GPU, dtype, TensorType(dtype, [4, 3], GPU))
    for moved in (there, there.to(CPU()), there.to(Accelerator(1)), on_gpu(array[:0])):
        assert moved.to_numpy().tobytes() == array.T.tobytes()[: moved.size * dtype.itemsize]


@pytest.mark.quick
def test_python_sees_the_values():
    x = on_gpu([1.5])
    assert (x.item(), x.tolist(), float(x), np.asarray(x).tolist()) == (1.5, [1.5], 1.5, [1.5])
    assert repr(x) == "Tensor([1.5], dtype=float32, device=Accelerator(0))"
    for twin in (Tensor(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x)), F.asarray(x)):
        holds(twin, [1.5])
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)


def test_creation_functions_take_a_device():
    holds(Tensor.ones((2, 3), device=GPU), np.ones((2, 3)))
    holds(Tensor.arange(5, device=GPU), np.arange(5))
    holds(F.eye(3, device=GPU), np.eye(3))
    holds(F.linspace(0, 1, 5, device=GPU), np.linspace(0, 1, 5))
    holds(F.zeros_like(on_gpu(A)), 0 * A)
    holds(F.asarray([[1, 2]], device=GPU), [[1, 2]])
    holds(F.astype(Tensor(A), "int32", device=GPU), A)
    holds(Tensor(on_gpu(A / 2), "int32"), A // 2)
    holds(F.eye(2), np.eye(2), CPU())


def test_lazy_ops_are_one_kernel_on_the_gpu(gpu):
    result = F.tril(F.where(on_gpu(A) > 2, 1.0, -1.0) * np.float32(2) + A[0])
    assert result.is_pending
    holds(result, np.tril(np.where(A > 2, 2, -2) + A[0]))
    assert (gpu.counts["kernels"], gpu.counts["download"]) == (1, 1)


def test_one_form_runs_on_each_device():
    results = [Tensor(A, device=device) * 3 for device in (CPU(), GPU, Accelerator(1))]
    stagec.realize(results)
    for result, device in zip(results, (CPU(), GPU, Accelerator(1)), strict=True):
        holds(result, A * 3, device)


def test_indexing_and_writes_keep_each_value():
    x, expected = on_gpu(A), A.copy()
    before, moved = x + 1, x.to(GPU)
    x[1] = -1
    x[:, 0] = x[:, 3]
    expected[1] = -1
    expected[:, 0] = expected[:, 3]
    holds(x, expected)
    holds(before, A + 1)
    holds(moved, A)
    holds(x[[2, 0], ::-1], expected[[2, 0], ::-1])
    holds(x[x > 6], expected[expected > 6])
    holds(x[:0], expected[:0])
    with pytest.raises(IndexError, match="7"):
        x[on_gpu([0, 7])].to_numpy()


@pytest.mark.quick
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + Tensor(A),
        lambda x: Tensor.ones(4) * x,
        lambda x: F.concat([F.eye(4), x]),
        lambda x: Tensor(A).__setitem__(..., x),
        lambda x: stagec.jit(F.add)(x, Tensor(A)),
        lambda x: stagec.vmap(F.add)(x, Tensor(A)),
        lambda x: stage(F.add)(x, TensorType("float32", [4])),
        lambda x: stage(lambda y: y + x)(A),
        lambda x: stage(lambda y: y.to(CPU()))(x),
        lambda x: compile(F.negative)(A)(x),
    ],
)
def test_mixed_devices_are_named(mix):
    with pytest.raises(stagec.InvalidValueError, match=MIXED):
        mix(on_gpu(A))


@pytest.mark.quick
def test_a_missing_gpu_is_reported_at_once():
    for make in (lambda d: Tensor(A).to(d), lambda d: F.eye(3, device=d)):
        with pytest.raises(stagec.DeviceError, match="no GPU 5"):
            make(Accelerator(5))


@pytest.mark.quick
def test_a_call_uploads_host_arrays_and_refuses_other_devices():
    def accumulate(total, x, scale):
        total[...] = total + x * scale
        return x + 1

    named = Accelerator(0, arch="sm_80")
    specs = BufferType("float32", [3, 4], GPU), A, TensorType("float32", [], named)
    run, total = compile(accumulate)(*specs), on_gpu(A)
    before = total * 1
    assert run.device == named
    first, second = run(total, A[::-1], 2.0), run(total, on_gpu(A), on_gpu(1.0))
    holds(first, A[::-1] + 1)
    holds(second, A + 1)
    holds(total, 2 * A + 2 * A[::-1])
    assert_array_equal(before.to_numpy(), A)
    for arguments in [(A.copy(), A), (Tensor(A), A), (total, Tensor(A))]:
        with pytest.raises(ValueError, match=MIXED):
            run(*arguments, 1.0)
    with pytest.raises(ValueError, match=r"Accelerator\(0\), but argument x is on Accelerator\(1"):
        run(total, Tensor(A, device=Accelerator(1)), 1.0)
    with pytest.raises(ValueError, match="overlaps"):
        run(total, total, 1.0)
    with pytest.raises(stagec.ShapeError, match="argument x"):
        run(total, on_gpu(A.T), 1.0)


def test_jit_follows_its_arguments():
    offset = on_gpu(np.ones(400, np.float32))
    shifted = stagec.jit(lambda x, n: x * n + (offset[:4] if x.device == GPU else 1))
    for _ in range(2):
        holds(shifted(on_gpu(A), 2), A * 2 + 1)
        holds(shifted(Tensor(A), 3), A * 3 + 1, CPU())
    assert "the GPU" in shifted.why_recompiled()


def test_vmap_and_control_flow_outside_a_capture():
    holds(stagec.vmap(lambda row, k: row * k + A[0])(on_gpu(A), A[:, 1]), A * A[:, 1:2] + A[0])
    x, turns = F.while_loop(lambda s: s[1] < 3, lambda s: (s[0] * 2, s[1] + 1), (on_gpu(A), 0))
    holds(x, A * 8)
    assert turns.item() == 3


def test_weights_may_be_on_the_host_or_on_a_gpu():
    weights = {"weight": on_gpu(A[0]), "bias": A[1]}
    run = compile(nn.LayerNorm(4), weights)(on_gpu(A))
    weights["weight"][0] = 100
    centered = A - A.mean(-1, keepdims=True)
    holds(run(A), centered / np.sqrt(A.var(-1, keepdims=True) + 1e-5) * A[0] + A[1])
    with pytest.raises(stagec.WeightError, match=r"float32\[3, 4\]"):
        run.bind(weights | {"bias": on_gpu(A)})


@pytest.mark.quick
def test_devices_are_spelled_for_a_shell():
    spelled = map(DeviceRef.parse, ["cpu", "gpu", "gpu:1", "gpu:sm_80", "gpu:2:sm_90a"])
    others = [Accelerator(1), Accelerator(0, "sm_80"), Accelerator(2, "sm_90a")]
    assert list(spelled) == [CPU(), GPU, *others]
    with pytest.raises(ValueError, match="'cuda'"):
        DeviceRef.parse("cuda")


def test_the_commands_take_a_device(tmp_path, capsys):
    from stagec.cli import main

    module, artifact, array = (str(tmp_path / name) for name in ("f.mlir", "f.stagec", "a.npy"))
    stage(lambda total: F.buffer_store(total, total * 2))(BufferType("float32", [3, 4])).save(
        module
    )
    np.save(array, A)
    for command in (
        ["info"],
        ["compile", module, "--device", "gpu:0:sm_80"],
        ["inspect", artifact],
        ["run", artifact, array, "-o", str(tmp_path / "b.npy")],
        ["bench", artifact, "--calls", "2", "--profile"],
    ):
        assert not main(command)
    assert_array_equal(np.load(tmp_path / "b.npy"), 2 * A)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("1: Simulated GPU (sm_90", "sm_80", "Accelerator(0"))
