"""The driver API's functions, with the C signatures of NVIDIA's cuda.h."""

import ctypes
import inspect
import itertools
import threading
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import KernelCall
from tests.gpu.simulator import Simulator

OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX, NOT_READY, UNKNOWN = 2, 201, 218, 600, 999
PRIMARY_CONTEXT, LEGACY_STREAM = 0xC0, 1
#: The compute capability's two digits, and the most shared memory of a block.
_ATTRIBUTES = {75: 9, 76: 0, 97: 227 << 10}
_ERROR_LOG_BUFFER, _ERROR_LOG_BUFFER_SIZE = 5, 6
_MAX_DYNAMIC_SHARED_SIZE = 8
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxGetCurrent", "cuCtxPush", "cuCtxPop")

Word, Words = c_uint64, POINTER(c_uint64)


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", Word),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", POINTER(Words)),
        ("extra", Word),
        ("kernel", Word),
        ("context", Word),
    )


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class Library:
    """Each method is a C function, whose annotations are its types. None stands for success."""

    def __init__(self, path):
        self.gpu, self.contexts = Simulator(memory_bytes=1 << 28), _Contexts()
        #: The code objects whose PTX can be loaded, as the simulator runs their LLVM IR.
        self.known_code = []
        #: A status for a function to return in place of running.
        self.failures = {}
        self.calls, self.faults, self.objects = Counter(), [], {}
        self._handles, self._callbacks = itertools.count(0x7F00_0000_1000, 16), {}
        self._resolver = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._resolve)
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        c_void_p.in_dll(self._library, "resolve").value = _address(self._resolver)

    def _resolve(self, symbol, version):
        name = symbol.decode()
        if name not in self._callbacks and hasattr(self, name):
            method = getattr(self, name)
            types = [p.annotation for p in inspect.signature(method).parameters.values()]
            self._callbacks[name] = ctypes.CFUNCTYPE(c_int, *types)(self._guarded(name, method))
        return _address(self._callbacks[name]) if name in self._callbacks else None

    def _guarded(self, name, method):
        def function(*arguments):
            self.calls[name] += 1
            if self.contexts.stack[-1:] != [PRIMARY_CONTEXT] and not name.startswith(
                _NEED_NO_CONTEXT
            ):
                return INVALID_CONTEXT
            try:
                return self.failures.get(name) or method(*arguments) or 0
            except OutOfMemoryError:
                return OUT_OF_MEMORY
            except Exception:
                self.faults.append(traceback.format_exc())
                return UNKNOWN

        return function

    def _new(self, out, kind, value):
        out[0] = handle = next(self._handles)
        self.objects[handle] = kind, value

    def _get(self, handle, kind):
        assert self.objects[handle][0] == kind
        return self.objects[handle][1]

    def _pop(self, handle, kind):
        self._get(handle, kind)
        return self.objects.pop(handle)[1]

    def live(self, kind):
        return sum(entry[0] == kind for entry in self.objects.values())

    # Devices and contexts

    def cuInit(self, flags: c_uint):
        assert flags == 0

    def cuDeviceGetCount(self, count: POINTER(c_int)):
        count[0] = 1

    def cuDeviceGet(self, device: POINTER(c_int), ordinal: c_int):
        device[0] = ordinal

    def cuDeviceGetName(self, name: c_void_p, length: c_int, device: c_int):
        ctypes.memmove(name, b"Stand-in H100\0", 14)

    def cuDeviceGetAttribute(self, value: POINTER(c_int), attribute: c_int, device: c_int):
        value[0] = _ATTRIBUTES[attribute]

    def cuDeviceTotalMem(self, nbytes: Words, device: c_int):
        nbytes[0] = 80 << 30

    def cuDevicePrimaryCtxRetain(self, context: Words, device: c_int):
        context[0] = PRIMARY_CONTEXT

    def cuCtxGetCurrent(self, context: Words):
        context[0] = self.contexts.stack[-1] if self.contexts.stack else 0

    def cuCtxPushCurrent(self, context: Word):
        self.contexts.stack.append(context)

    def cuCtxPopCurrent(self, context: Words):
        context[0] = self.contexts.stack.pop()

    def cuCtxSynchronize(self):
        self.gpu.synchronize()

    # Memory

    def cuMemAlloc(self, address: Words, nbytes: c_size_t):
        address[0] = self.gpu.allocate(nbytes)

    def cuMemFree(self, address: Word):
        self.gpu.free(address)

    def cuMemcpyHtoDAsync(self, target: Word, source: Word, nbytes: c_size_t, stream: Word):
        assert stream == LEGACY_STREAM
        self.gpu.upload(target, source, nbytes)

    def cuMemcpyDtoHAsync(self, target: Word, source: Word, nbytes: c_size_t, stream: Word):
        assert stream == LEGACY_STREAM
        self.gpu.download(target, source, nbytes)

    def cuMemcpyDtoDAsync(self, target: Word, source: Word, nbytes: c_size_t, stream: Word):
        assert stream == LEGACY_STREAM
        self.gpu.copy(target, source, nbytes)

    # Streams and events

    def cuStreamSynchronize(self, stream: Word):
        assert stream == LEGACY_STREAM
        self.gpu.synchronize()

    def cuStreamWaitEvent(self, stream: Word, event: Word, flags: c_uint):
        self.gpu.order(self._get(event, "event")["stream"], stream)

    def cuEventCreate(self, event: Words, flags: c_uint):
        self._new(event, "event", {"is_timed": flags == 0})

    def cuEventRecord(self, event: Word, stream: Word):
        self._get(event, "event").update(stream=stream, mark=self.gpu.record_event())

    def cuEventQuery(self, event: Word):
        return 0 if self.gpu.has_happened(self._get(event, "event")["mark"]) else NOT_READY

    def cuEventSynchronize(self, event: Word):
        self.gpu.synchronize()

    def cuEventElapsedTime(self, milliseconds: POINTER(c_float), start: Word, end: Word):
        events = self._get(start, "event"), self._get(end, "event")
        assert all(event["is_timed"] for event in events)
        milliseconds[0] = 1e3 * self.gpu.seconds_between(*(event["mark"] for event in events))

    def cuEventDestroy(self, event: Word):
        self._pop(event, "event")

    # Kernels

    def cuModuleLoadDataEx(
        self, module: Words, image: c_char_p, count: c_uint, keys: POINTER(c_int), values: Words
    ):
        for code in self.known_code:
            if code.ptx.encode() == image:
                return self._new(module, "module", self.gpu.load(code))
        options = dict(zip(keys[:count], values[:count], strict=True))
        log = b"ptxas application ptx input, line 1; fatal: Missing .version directive\0"
        assert options[_ERROR_LOG_BUFFER_SIZE] & 0xFFFF_FFFF >= len(log)
        ctypes.memmove(options[_ERROR_LOG_BUFFER], log, len(log))
        return INVALID_PTX

    def cuModuleUnload(self, module: Word):
        self.gpu.unload(self._pop(module, "module"))

    def cuModuleGetFunction(self, function: Words, module: Word, name: c_char_p):
        self._new(function, "function", [self._get(module, "module"), name.decode(), 0])

    def cuFuncSetAttribute(self, function: Word, attribute: c_int, value: c_int):
        assert attribute == _MAX_DYNAMIC_SHARED_SIZE
        self._get(function, "function")[2] = value

    def _call(self, handle, grid, block, shared_bytes, parameters):
        function = self.gpu.function(*self._get(handle, "function"))
        words = tuple(parameters[i][0] for i in range(len(function.kernel.parameter_types)))
        return KernelCall(function, tuple(grid), tuple(block), shared_bytes, words)

    def cuLaunchKernel(
        self,
        function: Word,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream: Word,
        parameters: POINTER(Words),
        extra: Word,
    ):
        assert (stream, extra) == (LEGACY_STREAM, 0)
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        self.gpu.launch(self._call(function, grid, block, shared_bytes, parameters))

    # Graphs

    def _node_call(self, pointer):
        node = pointer[0]
        assert (node.extra, node.kernel, node.context) == (0, 0, 0)
        return self._call(node.function, node.grid, node.block, node.shared_bytes, node.parameters)

    def cuGraphCreate(self, graph: Words, flags: c_uint):
        self._new(graph, "graph", {})

    def cuGraphAddKernelNode(
        self, node: Words, graph: Word, after: Words, count: c_size_t, call: POINTER(KernelNode)
    ):
        nodes = self._get(graph, "graph")
        assert [after[i] for i in range(count)] == list(nodes)[-1:]
        node[0] = next(self._handles)
        nodes[node[0]] = self._node_call(call)

    def cuGraphInstantiateWithFlags(self, executable: Words, graph: Word, flags: Word):
        calls = list(self._get(graph, "graph").values())
        self._new(executable, "executable", (graph, self.gpu.create_graph(calls)))

    def cuGraphExecKernelNodeSetParams(
        self, executable: Word, node: Word, call: POINTER(KernelNode)
    ):
        template, graph = self._get(executable, "executable")
        position = list(self._get(template, "graph")).index(node)
        self.gpu.update_graph(graph, position, self._node_call(call).arguments)

    def cuGraphLaunch(self, executable: Word, stream: Word):
        assert stream == LEGACY_STREAM
        self.gpu.replay(self._get(executable, "executable")[1])

    def cuGraphExecDestroy(self, executable: Word):
        self.gpu.destroy_graph(self._pop(executable, "executable")[1])

    def cuGraphDestroy(self, graph: Word):
        self._pop(graph, "graph")


def _address(callback):
    return ctypes.cast(callback, c_void_p).value
