"""DLPack with arrays on a GPU, against another implementation of the protocol."""

import ctypes
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stagec
from stagec import Accelerator, BufferType, DType, Tensor, TensorType
from stagec import functional as F
from stagec.compilation import compile
from stagec.runtime.cuda.allocator import cached_bytes
from tests.gpu.foreign import CODES, Foreign, Legacy, Versioned, consume
from tests.gpu.harness import GPU

A = np.arange(48, dtype=np.float32).reshape(6, 8)
VIEWS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-2, ::-1],
    "misaligned": lambda a: a.reshape(-1)[1:41].reshape(5, 8),
    "broadcast": lambda a: np.broadcast_to(a[1], (3, 8)),
    "one": lambda a: a[2:3, 3:4],
    "empty": lambda a: a[:0],
}


def doubling():
    return compile(lambda x: x * 2)(TensorType("float32", ["m", "n"], GPU))


def doubling_in_place():
    return compile(lambda x: F.buffer_store(x, x * 2))(BufferType("float32", ["m", "n"], GPU))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
def test_any_layout_is_read(gpus, dtype):
    whole = (A % 3).astype(DType[dtype].dtype)
    for number, view in enumerate(VIEWS.values()):
        foreign = Foreign(gpus[1], whole, view(whole), is_versioned=number % 2)
        tensor = Tensor.from_dlpack(foreign)
        assert (tensor.device, tensor.dtype.name) == (Accelerator(1), dtype)
        assert_array_equal(tensor.to_numpy(), view(whole))
        del tensor
        assert (foreign.streams, foreign.open_exports) == ([1], 0)


def test_a_call_takes_any_layout(gpu):
    run, jitted = doubling(), stagec.jit(lambda x: x * 2, dims={"x": ("m", "n")})
    for view in VIEWS.values():
        for function in (run, jitted):
            assert_array_equal(function(Foreign(gpu, A, view(A))).to_numpy(), view(A) * 2)


def test_a_buffer_is_written_in_place(gpu):
    run = doubling_in_place()
    for name in ("dense", "transposed", "reversed", "misaligned"):
        foreign, expected = Foreign(gpu, A, VIEWS[name](A)), A.copy()
        run(foreign)

        VIEWS[name](expected)[...] *= 2
        assert_array_equal(foreign.read(), expected)
    with pytest.raises(ValueError, match="read-only"):
        run(Foreign(gpu, A, is_read_only=True))
    with pytest.raises(ValueError, match="elements overlap"):
        run(Foreign(gpu, A, VIEWS["broadcast"](A)))


def test_ops_on_shared_memory_do_not_wait(gpu):
    foreign = Foreign(gpu, A)
    shared, copied = Tensor.from_dlpack(foreign), Tensor(foreign)
    before = shared + 1
    shared[...] = 0
    assert not foreign.read().any()
    assert_array_equal(before.to_numpy(), A + 1)
    assert_array_equal(copied.to_numpy(), A)


def test_an_old_tensor_of_pytorch_is_writable_and_taken_on_its_own_gpu(gpus, monkeypatch):
    foreign, exports = Foreign(gpus[1], A, is_versioned=False), []

    @contextmanager
    def device(number):
        yield
        exports.append((number, foreign.open_exports))

    cuda = SimpleNamespace(is_initialized=lambda: False, device=device)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, Tensor=Foreign))
    spec = BufferType("float32", A.shape, Accelerator(1))
    compile(lambda x: F.buffer_store(x, x * 2))(spec)(foreign)
    assert_array_equal(foreign.read(), A * 2)
    assert exports == [(1, 1)]


@pytest.mark.quick
@pytest.mark.parametrize("kind", [Legacy, Versioned])
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32"])
def test_an_export_describes_the_tensor_and_keeps_it(gpus, kind, dtype):
    array = A.astype(DType[dtype].dtype)
    tensor = Tensor(array, device=Accelerator(1))
    assert tensor.__dlpack_device__() == (2, 1)
    managed = consume(tensor.__dlpack__(max_version=(1, 0) if kind is Versioned else None), kind)
    del tensor
    described = managed.tensor
    assert (described.device[:], described.shape[:2]) == ([2, 1], [6, 8])
    assert (described.code, described.bits) == (CODES[dtype.rstrip("1236")], 8 * array.itemsize)
    assert kind is Legacy or managed.flags == 0
    seen = np.empty_like(array)
    gpus[1].download(seen.ctypes.data, described.data + described.byte_offset, seen.nbytes)
    assert (seen.tobytes(), cached_bytes(gpus[1])) == (array.tobytes(), 0)
    deleting = threading.Thread(target=managed.deleter, args=[ctypes.addressof(managed)])
    deleting.start()
    deleting.join()
    assert cached_bytes(gpus[1]) == array.nbytes


@pytest.mark.quick
def test_the_options_of_an_export(gpu):
    tensor = Tensor(A, device=GPU)
    assert_array_equal(np.from_dlpack(tensor, device="cpu"), A)
    tensor.__dlpack__(copy=True)
    assert not tensor.is_shared
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}, {"stream": "s"}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**options)
    lent = Tensor.from_dlpack(Foreign(gpu, A, is_read_only=True))
    capsule = lent.__dlpack__(max_version=(1, 0))
    managed = consume(capsule, Versioned)
    assert managed.flags == 1
    managed.deleter(ctypes.addressof(managed))
