"""Memory that other libraries share, and use on streams of their own.

A simulated stream runs only when something waits for it, so any missing wait gives a wrong value.
"""

import ctypes
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import BufferType, DType, Tensor, TensorType
from stagec import functional as F
from stagec.compilation import compile
from tests.gpu.foreign import (
    CUDA_HOST,
    Foreign,
    ForeignStream,
    Legacy,
    Managed,
    PyTorch,
    Versioned,
    consume,
    exported,
    read,
)
from tests.gpu.harness import GPU

pytestmark = pytest.mark.quick

A = np.arange(48, dtype=np.float32).reshape(6, 8)
IS_COPIED = 2


@pytest.fixture
def double():
    return compile(lambda x: x * 2)(TensorType("float32", ["m", "n"], GPU))


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", module := PyTorch())
    return module


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose])
def test_a_read_only_tensor_is_copied_on_the_gpu_for_an_old_consumer(gpu, dtype, view):
    whole, stream = A.astype(DType[dtype].dtype), gpu.create_stream()
    foreign = Foreign(gpu, whole, view(whole), is_versioned=False)
    tensor = Tensor.from_dlpack(foreign)
    address, release = exported(tensor, stream)
    assert address != foreign.address
    expected = np.ascontiguousarray(view(whole))
    assert_array_equal(read(gpu, address, expected, stream), expected)
    release()
    for version in (None, (0, 8)):
        with pytest.raises(BufferError, match="read-only"):
            tensor.__dlpack__(max_version=version, copy=False)


def test_a_copy_says_that_it_is_one(gpu):
    tensor = Tensor(A, device=GPU)
    for options in ({"copy": True}, {"dl_device": (1, 0)}):
        managed = consume(tensor.__dlpack__(max_version=(1, 0), **options), Versioned)
        assert managed.flags == IS_COPIED
        managed.deleter(ctypes.addressof(managed))


def test_managed_memory_is_its_gpus_in_stream_order(gpu, double):
    managed = Managed(gpu, A)
    managed.fill(3)
    tensor = Tensor.from_dlpack(managed)
    assert (tensor.device, managed.streams) == (GPU, [1])
    assert (tensor.to_numpy() == 3).all()
    managed.fill(4)
    result = double(managed)
    ctypes.memset(managed.address, 0, A.nbytes)  # The host may write it at once.
    assert (result.to_numpy() == 8).all()
    handed_on = consume(tensor.__dlpack__(), Legacy)
    assert handed_on.tensor.device[:] == [2, 0]
    handed_on.deleter(ctypes.addressof(handed_on))
    with pytest.raises(ValueError, match=r"CPU\(\), but argument x is on Accelerator\(0"):
        compile(F.negative)(A)(managed)


def test_pinned_memory_is_the_hosts_once_the_gpu_has_written_it(gpu):
    pinned = Foreign(gpu, A)
    pinned.kind = CUDA_HOST
    tensor = Tensor.from_dlpack(pinned)
    assert tensor.device == stagec.CPU()
    assert_array_equal(tensor.to_numpy(), A)


def test_a_hand_over_across_the_border_of_a_capture_is_explained(gpu, double):
    class Capturing(Foreign):
        def __dlpack__(self, **options):
            raise RuntimeError("cudaErrorStreamCaptureImplicit")

    array, theirs = Capturing(gpu, A), ForeignStream(gpu)
    with pytest.raises(stagec.DeviceError, match=r"with stagec\.Stream"):
        double(array)
    refusal = pytest.raises(stagec.UnsupportedError, match="from_dlpack before the capture")
    with stagec.Stream(theirs), gpu.capturing(theirs.cuda_stream), refusal:
        double(array)


def test_managed_memory_is_never_taken_for_the_hosts(gpu):
    managed = Managed(gpu, A)

    class Hiding:
        def __dlpack__(self, **options):
            return managed.__dlpack__(**options)

    with pytest.raises(TypeError, match="managed memory"):
        Tensor.from_dlpack(Hiding())


@pytest.mark.parametrize("view", [np.asarray, np.transpose])
@pytest.mark.parametrize("use", ["call", "jit", "op", "copy", "call on a stream"])
def test_an_argument_may_be_overwritten_on_any_stream(gpu, double, use, view):
    def on_a_stream(x):
        with stagec.Stream(GPU):
            return double(x)

    function = {
        "call": double,
        "jit": stagec.jit(lambda x: x * 2),
        "op": lambda x: Tensor.from_dlpack(x) * 2,
        "copy": lambda x: Tensor(x) * 2,
        "call on a stream": on_a_stream,
    }[use]
    foreign = Foreign(gpu, A, view(A))
    result = function(foreign)
    foreign.fill(-1)
    gpu.synchronize(foreign.stream)
    assert_array_equal(result.to_numpy(), view(A) * 2)


def test_writes_after_the_hand_over_are_seen(gpu, double):
    foreign = Foreign(gpu, A)
    tensor = Tensor.from_dlpack(foreign)
    foreign.fill(1)
    assert (tensor.to_numpy() == 1).all()
    foreign.fill(2)
    assert (double(tensor).to_numpy() == 4).all()
    foreign.fill(3)
    tensor[0] = 7
    assert_array_equal(foreign.read()[:2, 0], [7, 3])


@pytest.mark.parametrize("is_handed_on_its_stream", [False, True])
def test_a_consumer_may_use_an_export_on_any_stream(gpu, double, is_handed_on_its_stream):
    tensor, stream = double(A), gpu.create_stream()
    address, release = exported(tensor, stream if is_handed_on_its_stream else None)
    if not is_handed_on_its_stream:
        gpu.order(1, stream)
    assert_array_equal(read(gpu, address, A, stream), 2 * A)
    result, ones = double(tensor), np.ones_like(A)
    gpu.upload(address, ones.ctypes.data, A.nbytes, stream)
    gpu.synchronize(stream)
    assert_array_equal(result.to_numpy(), 4 * A)
    gpu.upload(address, A.ctypes.data, A.nbytes, stream)
    assert_array_equal(tensor.to_numpy(), A)
    release()


@pytest.mark.parametrize("handed_on", ["its stream", "no stream"])
def test_an_export_is_reused_only_when_its_consumer_is_done(gpu, handed_on):
    stream, target = gpu.create_stream(), gpu.allocate(A.nbytes)
    address, release = exported(Tensor(A, device=GPU), stream if handed_on == "its stream" else -1)
    gpu.order(1, stream)
    gpu.copy(target, address, A.nbytes, stream)
    release()
    gpu.counts.clear()
    assert_array_equal(Tensor(-A, device=GPU).to_numpy(), -A)
    assert_array_equal(read(gpu, target, A, stream), A)
    assert gpu.counts["allocate"] == 0


def test_pytorch_and_stagec_take_turns_without_the_host_waiting(gpu, double, torch):
    for stream in (torch.current, ForeignStream(gpu)):
        torch.current = stream
        x = torch.tensor(gpu, A)
        gpu.counts.clear()
        for _ in range(3):
            x.fill(1)
            address, release = exported(double(x), x.stream)
            x.fill(5)
            assert (gpu.counts["synchronize"], x.open_exports) == (0, 1)
            assert (read(gpu, address, A, x.stream) == 2).all()
            release()
        stagec.synchronize(GPU)
        assert x.open_exports == 0


def test_pytorchs_stream_is_ordered_around_a_call_on_another(gpu, double, torch):
    x = torch.tensor(gpu, A)
    shared = Tensor.from_dlpack(x)
    for value, argument in enumerate([x, shared]):
        x.fill(value)
        with stagec.Stream(GPU):
            result = double(argument)
        x.fill(-1)
        gpu.synchronize(x.stream)
        assert (result.to_numpy() == 2 * value).all()


def test_a_tensor_that_pytorch_hands_over_on_one_stream_is_ready_on_another(gpu, torch):
    default, torch.current = torch.current, ForeignStream(gpu)
    x = torch.tensor(gpu, A)
    x.fill(6)
    tensor, torch.current = Tensor.from_dlpack(x), default
    assert (tensor.to_numpy() == 6).all()


def test_a_buffer_of_pytorch_can_be_read_on_any_stream(gpu, torch):
    x = torch.tensor(gpu, A)
    compile(lambda x: F.buffer_store(x, x * 2))(BufferType("float32", ["m", "n"], GPU))(x)
    assert_array_equal(read(gpu, x.address, A, gpu.create_stream()), 2 * A)


def test_on_the_callers_own_stream_the_host_does_not_wait(gpu, double):
    theirs, foreign = ForeignStream(gpu), Foreign(gpu, A)
    foreign.fill(1)
    with stagec.Stream(theirs):
        result = double(foreign)
    assert (gpu.counts["synchronize"], foreign.open_exports) == (0, 1)
    foreign.fill(9, theirs.cuda_stream)
    stagec.synchronize(GPU)
    assert (result.to_numpy() == 2).all()
    assert foreign.open_exports == 0


def test_memory_that_holds_negated_values_is_resolved_and_not_written(gpu, double):
    negated = Foreign(gpu, A)
    negated.is_neg, negated.resolve_neg = lambda: True, lambda: Foreign(gpu, -A)
    assert_array_equal(double(negated).to_numpy(), -2 * A)
    with pytest.raises(ValueError, match="read-only"):
        compile(lambda x: F.buffer_store(x, x * 2))(BufferType("float32", ["m", "n"], GPU))(negated)
