"""The CUDA driver, through `cuda-bindings`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from stagec.errors import DeviceError, OutOfMemoryError, StagecError
from stagec.runtime.cuda.interface import STREAM, DeviceCode, Handle, KernelCall, Properties

_Result = cuda.CUresult
_STREAM = cuda.CUstream(STREAM)

#: The driver takes a copy of up to this many bytes of pageable memory without waiting for the GPU.
_QUEUED_UPLOAD_BYTES = 64 << 10
_LOG_BYTES = 16 << 10

_FORKED = "CUDA does not survive a fork; start the process with the method 'spawn'"
_LOST = "the GPU cannot be used again in this process"
_ADVICE = {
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


class _Parameters:
    """A kernel's arguments as the driver reads them: at `address`, a pointer to each."""

    def __init__(self, arguments: Sequence[int]) -> None:
        count = len(arguments)
        self.words = (ctypes.c_uint64 * (2 * count))()
        start = ctypes.addressof(self.words)
        self.address = start + 8 * count
        self.words[:] = [*arguments, *range(start, self.address, 8)]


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
        device = _checked(cuda.cuDeviceGet, number)
        self.properties = _properties(device)
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain, device)
        self._context_number, self._process = int(self._context), os.getpid()

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function in our context, and leaves the thread with the one that it had."""
        if self._process != os.getpid():
            raise DeviceError(f"this process was forked after the GPU was first used: {_FORKED}")
        is_current = int(_checked(cuda.cuCtxGetCurrent)) == self._context_number
        if not is_current:
            _checked(cuda.cuCtxPushCurrent, self._context)
        try:
            return function(*arguments)
        except RuntimeError as error:  # The bindings find no such function in libcuda.
            raise DeviceError(
                f"the NVIDIA driver is older than the package cuda-bindings ({error}); "
                "update the driver, or install the version of the package that nvidia-smi names"
            ) from error
        finally:
            if not is_current:
                _checked(cuda.cuCtxPopCurrent)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _answer(function, self._attempt(function, *arguments))

    # Memory

    def allocate(self, nbytes: int) -> int:
        return int(self._call(cuda.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        self._call(cuda.cuCtxSynchronize)  # Another library's stream may still read it.
        self._call(cuda.cuMemFree, address)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        # The GPU would read pinned memory only later, and any array of the caller's may be pinned.
        if nbytes <= _QUEUED_UPLOAD_BYTES:
            pageable = ctypes.string_at(source, nbytes)
            self._call(cuda.cuMemcpyHtoDAsync, target, pageable, nbytes, _STREAM)
        else:
            self._call(cuda.cuMemcpyHtoDAsync, target, source, nbytes, _STREAM)
            self.synchronize()

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._call(cuda.cuMemcpyDtoHAsync, target, source, nbytes, _STREAM)
        self.synchronize()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._call(cuda.cuMemcpyDtoDAsync, target, source, nbytes, _STREAM)

    # Streams and events

    def synchronize(self) -> None:
        self._call(cuda.cuStreamSynchronize, _STREAM)

    def order(self, earlier: int, later: int) -> None:
        if earlier != later:
            event = self._call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
            try:
                self._call(cuda.cuEventRecord, event, cuda.CUstream(earlier))
                self._call(cuda.cuStreamWaitEvent, cuda.CUstream(later), event, 0)
            finally:
                self.destroy_event(event)

    def record_event(self) -> Handle:
        event = self._call(cuda.cuEventCreate, 0)
        self._call(cuda.cuEventRecord, event, _STREAM)
        return event

    def has_happened(self, event: Handle) -> bool:
        (status,) = self._attempt(cuda.cuEventQuery, event)
        if status and status != _Result.CUDA_ERROR_NOT_READY:
            raise _error(cuda.cuEventQuery, status)
        return not status

    def seconds_between(self, start: Handle, end: Handle) -> float:
        self._call(cuda.cuEventSynchronize, end)
        return float(self._call(cuda.cuEventElapsedTime, start, end)) / 1e3

    def destroy_event(self, event: Handle) -> None:
        self._call(cuda.cuEventDestroy, event)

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

    def launch(self, call: KernelCall) -> None:
        parameters = _Parameters(call.arguments)
        shape = (*call.grid, *call.block, call.shared_bytes)
        self._call(cuda.cuLaunchKernel, call.function, *shape, _STREAM, parameters.address, 0)

    # Graphs

    def create_graph(self, calls: Sequence[KernelCall]) -> Handle:
        template = self._call(cuda.cuGraphCreate, 0)
        nodes: list[_Node] = []
        try:
            for call in calls:
                parameters = _Parameters(call.arguments)
                description = _describe(call, parameters)
                after = [node.handle for node in nodes[-1:]]
                handle = self._call(
                    cuda.cuGraphAddKernelNode, template, after, len(after), description
                )
                nodes.append(_Node(handle, description, parameters))
            return _Graph(template, self._call(cuda.cuGraphInstantiate, template, 0), nodes)
        except BaseException:
            self._call(cuda.cuGraphDestroy, template)
            raise

    def update_graph(self, graph: Handle, position: int, arguments: tuple[int, ...]) -> None:
        handle, description, parameters = graph.nodes[position]
        parameters.words[: len(arguments)] = arguments
        self._call(cuda.cuGraphExecKernelNodeSetParams, graph.executable, handle, description)

    def replay(self, graph: Handle) -> None:
        self._call(cuda.cuGraphLaunch, graph.executable, _STREAM)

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
    )


def _describe(call: KernelCall, parameters: _Parameters) -> Any:
    node = cuda.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.sharedMemBytes = call.function, call.shared_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = call.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = call.block
    node.kernelParams = parameters.address
    return node
