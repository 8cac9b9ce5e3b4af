"""The `Driver` of a real GPU. No other module imports `cuda.bindings`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from stagec.errors import DeviceError, OutOfMemoryError, StagecError
from stagec.runtime.cuda.interface import (
    LEGACY_STREAM,
    UNKNOWN_CAPTURE,
    DeviceCode,
    Grid,
    Handle,
    KernelCall,
    Properties,
)

_Result = cuda.CUresult
_UNTIMED = cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value

#: The driver takes a copy of up to this many bytes of pageable memory without waiting for the GPU.
_QUEUED_UPLOAD_BYTES = 64 << 10
#: A stream is waited for once it holds this many such copies.
_QUEUED_UPLOADS = 256
_LOG_BYTES = 16 << 10
#: The first version of CUDA in whose graphs a kernel can overlap the one before it.
_HAS_EDGE_DATA = 12030

_FORKED = "CUDA does not survive a fork; start the process with the method 'spawn'"
_LOST = "the GPU cannot be used again in this process"
_ADVICE = {
    _Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: UNKNOWN_CAPTURE,
    _Result.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: UNKNOWN_CAPTURE,
    _Result.CUDA_ERROR_NO_DEVICE: "there is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it",
    _Result.CUDA_ERROR_STUB_LIBRARY: "libcuda is the toolkit's stub, and no NVIDIA driver",
    _Result.CUDA_ERROR_NOT_INITIALIZED: _FORKED,
    _Result.CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "the NVIDIA driver is too old for this code",
    _Result.CUDA_ERROR_ILLEGAL_ADDRESS: _LOST,
    _Result.CUDA_ERROR_MISALIGNED_ADDRESS: _LOST,
    _Result.CUDA_ERROR_LAUNCH_FAILED: _LOST,
}


def _error(function: Callable[..., Any], status: Any, detail: str = "") -> StagecError:
    message = f"the CUDA driver's {function.__name__} failed with {status.name}"
    if status in _ADVICE:
        message = f"{_ADVICE[status]} ({message})"
    kind = OutOfMemoryError if status == _Result.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    return kind(f"{message}:\n{detail}" if detail else message)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    return _answer(function, function(*arguments))


def _answer(function: Callable[..., Any], returned: Sequence[Any]) -> Any:
    """What a function has returned beside its status, if anything. A bad status raises."""
    if returned[0]:
        raise _error(function, returned[0])
    return returned[-1]


@cache
def _as_of(name: str, version: int, *types: Any) -> Callable[..., Any]:
    """A function in the form that it had in a CUDA version. It gives its status, in a tuple.

    The bindings would ask for the newest form that they know, which older drivers lack.
    """
    returned = cuda.cuGetProcAddress(name.encode(), version, 0)
    _answer(cuda.cuGetProcAddress, returned)
    native = ctypes.CFUNCTYPE(c_int, *types)(int(returned[1]))

    def function(*arguments: Any) -> tuple[Any]:
        return (_Result(native(*arguments)),)

    function.__name__ = name
    return function


_SEMAPHORE_BYTES = 32

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class _Semaphore:
    """A flag that a thread of the driver sets, at most once, by the native call `setter(address)`.

    Entering Python could deadlock there. The flag lies outside Python's heap, since that call may
    come after Python has ended.
    """

    setter = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value

    def __init__(self) -> None:
        self.address: int = _libc.malloc(ctypes.c_size_t(_SEMAPHORE_BYTES))
        self._semaphore, self._is_set = ctypes.c_void_p(self.address), False
        _libc.sem_init(self._semaphore, 0, 0)

    def is_set(self) -> bool:
        if _libc.sem_trywait(self._semaphore) == 0:
            self._is_set = True
        return self._is_set

    def __del__(self) -> None:
        if self._is_set:
            _libc.free(self._semaphore)


class _Parameters:
    """A kernel's arguments as the driver reads them: at `address`, a pointer to each."""

    def __init__(self, arguments: Sequence[int]) -> None:
        count = len(arguments)
        self.words = (c_uint64 * (2 * count))()
        start = ctypes.addressof(self.words)
        self.address = start + 8 * count
        self.words[:] = [*arguments, *range(start, self.address, 8)]


#: A loop launches the same few calls again and again, and the driver only reads these.
_recent_parameters = lru_cache(maxsize=256)(_Parameters)


class _Node(NamedTuple):
    handle: Handle
    description: Any
    parameters: _Parameters


class _Graph(NamedTuple):
    """Updates name the nodes of `template`, so that lives as long as `executable`."""

    template: Handle
    executable: Handle
    nodes: Sequence[_Node]


class CudaDriver:
    """One GPU, in the primary context that it shares with other libraries, such as PyTorch."""

    def __init__(self, number: int) -> None:
        try:
            _checked(cuda.cuInit, 0)
        except StagecError:
            raise
        except (RuntimeError, OSError) as error:
            raise DeviceError(
                "running on a GPU needs NVIDIA's driver, and libcuda.so.1 cannot be loaded; "
                "install the driver, or use CPU()"
            ) from error
        if number >= (count := _checked(cuda.cuDeviceGetCount)):
            raise DeviceError(f"there is no GPU {number}: CUDA finds {count}, numbered from 0")
        self._device, self._process = _checked(cuda.cuDeviceGet, number), os.getpid()
        self.properties = _properties(self._device)
        self._version = _checked(cuda.cuDriverGetVersion)
        self.number = number
        #: For each stream, the bytes that its queued uploads may still read.
        self._uploads: dict[int, list[bytes]] = {}

    @cached_property
    def _context(self) -> int:
        """A context takes much of the GPU's memory, so it is made only when there is work."""
        return int(_checked(cuda.cuDevicePrimaryCtxRetain, self._device))

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function in our context, and leaves the thread on the GPU that it was on."""
        if self._process != os.getpid():
            raise DeviceError(f"this process was forked after the GPU was first used: {_FORKED}")
        status, current = cuda.cuCtxGetCurrent()
        if status:
            raise _error(cuda.cuCtxGetCurrent, status)
        if is_borrowed := int(current) != self._context:
            _checked(cuda.cuCtxPushCurrent, self._context)
            # A thread without a context keeps the first GPU's, as it would with CUDA's runtime.
            is_borrowed = bool(int(current) or self.number)
        try:
            return function(*arguments)
        except RuntimeError as error:  # The bindings find no such function in libcuda.
            raise DeviceError(
                f"the NVIDIA driver is too old ({error}); "
                "update the driver to one for CUDA 12 or later"
            ) from error
        finally:
            if is_borrowed:
                _checked(cuda.cuCtxPopCurrent)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _answer(function, self._attempt(function, *arguments))

    # Memory

    def allocate(self, nbytes: int) -> int:
        return int(self._call(cuda.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        self.synchronize()  # Another library's stream may still read it.
        self._call(cuda.cuMemFree, address)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        # The GPU may read the source only later, so it gets a copy that is kept until then.
        if nbytes <= _QUEUED_UPLOAD_BYTES:
            copy = ctypes.string_at(source, nbytes)
            self._call(cuda.cuMemcpyHtoDAsync, target, copy, nbytes, stream)
            held = self._uploads.setdefault(stream, [])
            held.append(copy)
            if len(held) < _QUEUED_UPLOADS:
                return
        else:
            self._call(cuda.cuMemcpyHtoDAsync, target, source, nbytes, stream)
        self.synchronize(stream)

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(cuda.cuMemcpyDtoHAsync, target, source, nbytes, stream)
        self.synchronize(stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(cuda.cuMemcpyDtoDAsync, target, source, nbytes, stream)

    # Streams and events

    def create_stream(self) -> int:
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(self._call(cuda.cuStreamCreate, flags))

    def destroy_stream(self, stream: int) -> None:
        self.synchronize(stream)
        self._call(cuda.cuStreamDestroy, stream)

    def gpu_of(self, stream: int) -> int:
        status, context = cuda.cuStreamGetCtx(stream)
        if stream == LEGACY_STREAM and status == _Result.CUDA_ERROR_INVALID_CONTEXT:
            return 0  # It means the thread's current GPU, and the thread has chosen none.
        _checked(cuda.cuCtxPushCurrent, _answer(cuda.cuStreamGetCtx, (status, context)))
        try:
            return int(_checked(cuda.cuCtxGetDevice))
        finally:
            _checked(cuda.cuCtxPopCurrent)

    def synchronize(self, stream: int | None = None) -> None:
        streams = list(self._uploads) if stream is None else [stream]
        held = [self._uploads.pop(each, None) for each in streams]
        if stream is None:
            self._call(cuda.cuCtxSynchronize)
        else:
            self._call(cuda.cuStreamSynchronize, stream)
        del held

    def order(self, earlier: int, later: int) -> None:
        event = self.create_event()
        try:
            self.record(event, earlier)
            self.wait_for(event, later)
        finally:
            self.destroy_event(event)

    def create_event(self, is_timed: bool = False) -> Handle:
        return self._call(cuda.cuEventCreate, 0 if is_timed else _UNTIMED)

    def record(self, event: Handle, stream: int) -> None:
        self._call(cuda.cuEventRecord, event, stream)

    def wait_for(self, event: Handle, stream: int) -> None:
        self._call(cuda.cuStreamWaitEvent, stream, event, 0)

    def has_happened(self, event: Handle) -> bool:
        (status,) = self._attempt(cuda.cuEventQuery, event)
        if status and status != _Result.CUDA_ERROR_NOT_READY:
            raise _error(cuda.cuEventQuery, status)
        return not status

    def seconds_between(self, start: Handle, end: Handle) -> float:
        self._call(cuda.cuEventSynchronize, end)
        elapsed, milliseconds = _as_of("cuEventElapsedTime", 2000, *[c_void_p] * 3), c_float()
        self._call(elapsed, byref(milliseconds), int(start), int(end))
        return milliseconds.value / 1e3

    def destroy_event(self, event: Handle) -> None:
        self._call(cuda.cuEventDestroy, event)

    # The graphs that other libraries capture

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call(cuda.cuStreamIsCapturing, stream))

    def capture_number(self, stream: int) -> int:
        return self._capture(stream)[0]

    def watch_capture(self, stream: int) -> Callable[[], bool]:
        # The graph, and each executable that is made from it, holds a reference to a user object.
        flag = _Semaphore()
        flags = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
        held = self._call(cuda.cuUserObjectCreate, flag.address, flag.setter, 1, flags)
        move = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
        self._call(cuda.cuGraphRetainUserObject, self._capture(stream)[1], held, 1, move)
        return flag.is_set

    def _capture(self, stream: int) -> tuple[int, int]:
        """The number of the stream's capture, and its graph."""
        describe = _as_of("cuStreamGetCaptureInfo", 11030, *[c_void_p] * 6)
        status, number, graph = c_int(), c_uint64(), c_uint64()
        self._call(describe, stream, byref(status), byref(number), byref(graph), None, None)
        return number.value, graph.value

    @contextmanager
    def relaxing_captures(self) -> Iterator[None]:
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self._call(cuda.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            yield
        finally:
            self._call(cuda.cuThreadExchangeStreamCaptureMode, before)

    # Kernels

    def load(self, code: DeviceCode) -> Handle:
        log, option = bytearray(_LOG_BYTES), cuda.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, module = self._attempt(
            cuda.cuModuleLoadDataEx, code.ptx.encode() + b"\0", 2, options, [log, len(log)]
        )
        if status:
            text = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise _error(cuda.cuModuleLoadDataEx, status, text)
        return module

    def function(self, module: Handle, symbol: str, shared_bytes: int) -> Handle:
        function = self._call(cuda.cuModuleGetFunction, module, symbol.encode())
        if shared_bytes:
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
        return function

    def unload(self, module: Handle) -> None:
        self.synchronize()
        self._call(cuda.cuModuleUnload, module)

    def launch(self, call: KernelCall, stream: int) -> None:
        parameters = _recent_parameters(call.arguments)
        shape = (*call.grid, *call.block, call.shared_bytes)
        self._call(cuda.cuLaunchKernel, call.function, *shape, stream, parameters.address, 0)

    # Graphs

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        template = self._call(cuda.cuGraphCreate, 0)
        nodes: list[_Node] = []
        try:
            for call in calls:
                parameters = _Parameters(call.arguments)
                description = _describe(call, parameters)
                overlaps = call.overlaps and nodes and self._version >= _HAS_EDGE_DATA
                after = [] if overlaps else [node.handle for node in nodes[-1:]]
                handle = self._call(
                    cuda.cuGraphAddKernelNode, template, after, len(after), description
                )
                if overlaps:
                    self._let_overlap(template, nodes[-1].handle, handle)
                nodes.append(_Node(handle, description, parameters))
            return _Graph(template, self._call(cuda.cuGraphInstantiate, template, 0), nodes)
        except BaseException:
            self._call(cuda.cuGraphDestroy, template)
            raise

    def _let_overlap(self, graph: Handle, earlier: Handle, later: Handle) -> None:
        """Adds an edge by which `later` starts as soon as every block of `earlier` lets it."""
        add = _as_of("cuGraphAddDependencies", _HAS_EDGE_DATA, *[c_void_p] * 4, c_size_t)
        edge = cuda.CUgraphEdgeData()
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        self._call(add, int(graph), earlier.getPtr(), later.getPtr(), edge.getPtr(), 1)

    def update_graph(
        self, graph: Handle, position: int, arguments: tuple[int, ...], grid: Grid | None = None
    ) -> None:
        handle, description, parameters = graph.nodes[position]
        parameters.words[: len(arguments)] = arguments
        if grid is not None:
            description.gridDimX, description.gridDimY, description.gridDimZ = grid
        self._call(cuda.cuGraphExecKernelNodeSetParams, graph.executable, handle, description)

    def replay(self, graph: Handle, stream: int) -> None:
        self._call(cuda.cuGraphLaunch, graph.executable, stream)

    def destroy_graph(self, graph: Handle) -> None:
        self._call(cuda.cuGraphExecDestroy, graph.executable)
        self._call(cuda.cuGraphDestroy, graph.template)


def _properties(device: Handle) -> Properties:
    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cuda.cuDeviceGetAttribute, which, device))

    name = _checked(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0]
    return Properties(
        name.decode(errors="replace").strip(),
        f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        int(_checked(cuda.cuDeviceTotalMem, device)),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MULTIPROCESSOR_COUNT"),
    )


def _describe(call: KernelCall, parameters: _Parameters) -> Any:
    node = cuda.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.sharedMemBytes = call.function, call.shared_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = call.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = call.block
    node.kernelParams = parameters.address
    return node
