"""Another library's GPU arrays, written from DLPack's header and with none of stagec's code."""

import ctypes
from contextlib import nullcontext
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import partial
from types import SimpleNamespace

import numpy as np

#: DLPack's device types.
CUDA, CUDA_HOST, CUDA_MANAGED = 2, 3, 13
CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    name = b"dltensor"
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    name = b"dltensor_versioned"
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def _python(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new = _python("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
_pointer = _python("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)
_rename = _python("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_USED = {kind: b"used_" + kind.name for kind in (Legacy, Versioned)}
#: What the capsules point to. Their deleters may be called after a test has ended.
_exported = []


def consume(capsule, kind):
    """The structure in a capsule, whose deleter the caller must now call."""
    managed = kind.from_address(_pointer(capsule, kind.name))
    _rename(capsule, _USED[kind])
    return managed


class Foreign:
    """The elements of `view`, in a copy on `gpu` of the contiguous array `whole` that it is of.

    Its library has a stream of its own, which it orders before a consumer's as DLPack asks.
    """

    kind = CUDA

    def __init__(self, gpu, whole, view=None, is_versioned=True, is_read_only=False):
        self.gpu, self.whole, self.view = gpu, whole, whole if view is None else view
        self.is_versioned, self.is_read_only = is_versioned, is_read_only
        self.address = gpu.allocate(whole.nbytes)
        gpu.upload(self.address, whole.ctypes.data, whole.nbytes)
        self.streams, self.open_exports = [], 0
        self.stream = gpu.create_stream()
        gpu.order(1, self.stream)

    def fill(self, value, stream=None):
        """Queues a write of every element."""
        data = np.full_like(self.whole, value)
        self.gpu.upload(self.address, data.ctypes.data, data.nbytes, stream or self.stream)

    def read(self):
        array = np.empty_like(self.whole)
        self.gpu.download(array.ctypes.data, self.address, array.nbytes, self.stream)
        return array

    def __dlpack_device__(self):
        return self.kind, self.gpu.number

    def __dlpack__(self, *, stream=None, **options):
        if options and not self.is_versioned:
            raise TypeError("unexpected keyword")
        view, managed = self.view, Versioned((1, 0)) if options else Legacy()
        shape = (c_int64 * view.ndim)(*view.shape)
        strides = (c_int64 * view.ndim)(*(step // view.itemsize for step in view.strides))
        code = CODES[view.dtype.name.rstrip("0123456789")]
        offset = view.ctypes.data - self.whole.ctypes.data
        layout = view.ndim, code, 8 * view.itemsize, 1, shape, strides, offset
        managed.tensor = DLTensor(self.address, self.__dlpack_device__(), *layout)
        managed.deleter, managed.flags = Deleter(self._delete), self.is_read_only
        _exported.append(managed)
        self.streams.append(stream)
        if stream not in (-1, self.stream):
            self.gpu.order(self.stream, stream or 1)
        self.open_exports += 1
        return _new(ctypes.addressof(managed), managed.name, None)

    def _delete(self, address):
        self.open_exports -= 1


class Managed(Foreign):
    """Memory that the host can address too. All of the simulator's is."""

    kind = CUDA_MANAGED


class ForeignStream:
    def __init__(self, gpu):
        self.cuda_stream = gpu.create_stream()

    def __cuda_stream__(self):
        return 0, self.cuda_stream


class PyTorch:
    """As much of the module `torch` as stagec looks at."""

    class Tensor(Foreign):
        pass

    def __init__(self):
        self.cuda, self.current = self, SimpleNamespace(cuda_stream=0)

    def is_initialized(self):
        return True

    def current_stream(self, number):
        return self.current

    def device(self, number):
        return nullcontext()

    def tensor(self, gpu, array):
        """A tensor whose work is on the current stream."""
        tensor = self.Tensor(gpu, array)
        gpu.synchronize()
        tensor.stream = self.current.cuda_stream or 1
        return tensor


def exported(tensor, stream):
    """The address at which a consumer on `stream` finds `tensor`, and the call that lets it go."""
    managed = consume(tensor.__dlpack__(stream=stream), Legacy)
    release = partial(managed.deleter, ctypes.addressof(managed))
    return managed.tensor.data + managed.tensor.byte_offset, release


def read(gpu, address, like, stream):
    """An array like `like`, from the GPU's memory as `stream` sees it after its work."""
    array = np.empty_like(like)
    gpu.download(array.ctypes.data, address, array.nbytes, stream)
    return array
