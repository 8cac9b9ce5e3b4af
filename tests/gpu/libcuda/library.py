"""The driver API's functions, with the C signatures of NVIDIA's cuda.h."""

import ctypes
import inspect
import itertools
import threading
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import LEGACY_STREAM, KernelCall
from tests.gpu.simulator import Simulator

OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX, NOT_READY, UNKNOWN = 2, 201, 218, 600, 999
PRIMARY_CONTEXT = 0xC0
#: The oldest CUDA that we support. The driver knows no later form of a function.
VERSION = 12000
#: The compute capability's two digits, the most shared memory of a block, the multiprocessors.
_ATTRIBUTES = {75: 9, 76: 0, 97: 227 << 10, 16: 114}
_ERROR_LOG_BUFFER, _ERROR_LOG_BUFFER_SIZE = 5, 6
_MAX_DYNAMIC_SHARED_SIZE = 8
_NON_BLOCKING, _RELAXED, _MOVE = 1, 2, 1
_NEED_NO_CONTEXT = (
    "cuInit",
    "cuDriver",
    "cuDevice",
    "cuCtxGet",
    "cuCtxPush",
    "cuCtxPop",
    "cuStreamGetCtx",
)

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
        self.version = VERSION
        #: The code objects whose PTX can be loaded, as the simulator runs their LLVM IR.
        self.known_code = []
        #: A status for a function to return in place of running.
        self.failures = {}
        #: Whether the last node of a graph still lacks its edge.
        self._unordered = False
        self.calls, self.faults, self.objects = Counter(), [], {}
        self._handles, self._callbacks = itertools.count(0x7F00_0000_1000, 16), {}
        self._resolver = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._resolve)
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        c_void_p.in_dll(self._library, "resolve").value = _address(self._resolver)

    def _resolve(self, symbol, version):
        name = symbol.decode()
        if version > self.version:
            return None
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

    def cuDriverGetVersion(self, version: POINTER(c_int)):
        version[0] = self.version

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

    def cuCtxGetDevice(self, device: POINTER(c_int)):
        assert self.contexts.stack[-1] == PRIMARY_CONTEXT
        device[0] = 0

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
        self.gpu.read_late(target, source, nbytes, stream)

    def cuMemcpyDtoHAsync(self, target: Word, source: Word, nbytes: c_size_t, stream: Word):
        self.gpu.download(target, source, nbytes, stream)

    def cuMemcpyDtoDAsync(self, target: Word, source: Word, nbytes: c_size_t, stream: Word):
        self.gpu.copy(target, source, nbytes, stream)

    # Captures

    def cuStreamIsCapturing(self, stream: Word, status: POINTER(c_int)):
        status[0] = self.gpu.is_capturing(stream)

    def cuStreamGetCaptureInfo(
        self,
        stream: Word,
        status: POINTER(c_int),
        number: Words,
        graph: Words,
        dependencies: Word,
        count: Word,
    ):
        assert (dependencies, count) == (0, 0)
        status[0], number[0] = 1, self.gpu.capture_number(stream)
        self._new(graph, "captured graph", self.gpu.captured_graph(stream))

    def cuThreadExchangeStreamCaptureMode(self, mode: POINTER(c_int)):
        mode[0] = _RELAXED * self.gpu.exchange_relaxation(mode[0] == _RELAXED)

    def cuUserObjectCreate(
        self, made: Words, data: Word, destroy: Word, references: c_uint, flags: c_uint
    ):
        assert (references, flags) == (1, 1)
        self._new(made, "user object", partial(ctypes.CFUNCTYPE(None, Word)(destroy), data))

    def cuGraphRetainUserObject(self, graph: Word, held: Word, count: c_uint, flags: c_uint):
        assert (count, flags) == (1, _MOVE)
        self._get(graph, "captured graph").watchers.append(self._pop(held, "user object"))

    # Streams and events

    def cuStreamCreate(self, stream: Words, flags: c_uint):
        assert flags == _NON_BLOCKING
        stream[0] = self.gpu.create_stream()

    def cuStreamDestroy(self, stream: Word):
        self.gpu.destroy_stream(stream)

    def cuStreamGetCtx(self, stream: Word, context: Words):
        if stream == LEGACY_STREAM and not self.contexts.stack:
            return INVALID_CONTEXT
        context[0] = PRIMARY_CONTEXT
        return None

    def cuStreamSynchronize(self, stream: Word):
        self.gpu.synchronize(stream)

    def cuStreamWaitEvent(self, stream: Word, event: Word, flags: c_uint):
        self.gpu.wait_for(self._get(event, "event")[0], stream)

    def cuEventCreate(self, event: Words, flags: c_uint):
        self._new(event, "event", (self.gpu.create_event(), flags == 0))

    def cuEventRecord(self, event: Word, stream: Word):
        self.gpu.record(self._get(event, "event")[0], stream)

    def cuEventQuery(self, event: Word):
        return 0 if self.gpu.has_happened(self._get(event, "event")[0]) else NOT_READY

    def cuEventSynchronize(self, event: Word):
        self.gpu.synchronize()

    def cuEventElapsedTime(self, milliseconds: POINTER(c_float), start: Word, end: Word):
        events, are_timed = zip(self._get(start, "event"), self._get(end, "event"), strict=True)
        assert all(are_timed)
        milliseconds[0] = 1e3 * self.gpu.seconds_between(*events)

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
        assert extra == 0
        grid, block = (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
        self.gpu.launch(self._call(function, grid, block, shared_bytes, parameters), stream)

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
        assert not self._unordered and after[:count] in ([], list(nodes)[-1:])
        self._unordered = bool(nodes) and not count
        node[0] = next(self._handles)
        nodes[node[0]] = self._node_call(call)

    def cuGraphAddDependencies(
        self, graph: Word, earlier: Words, later: Words, edges: c_void_p, count: c_size_t
    ):
        """The form of CUDA 12.3. An edge is its two ports, its type, and five zeros."""
        nodes = self._get(graph, "graph")
        assert [*earlier[:count], *later[:count]] == list(nodes)[-2:]
        assert ctypes.string_at(edges, 8) == bytes([1, 0, 1, 0, 0, 0, 0, 0])
        nodes[later[0]], self._unordered = nodes[later[0]]._replace(overlaps=True), False

    def cuGraphInstantiateWithFlags(self, executable: Words, graph: Word, flags: Word):
        assert not self._unordered
        calls = list(self._get(graph, "graph").values())
        self._new(executable, "executable", (graph, self.gpu.create_graph(calls)))

    def cuGraphExecKernelNodeSetParams(
        self, executable: Word, node: Word, call: POINTER(KernelNode)
    ):
        template, graph = self._get(executable, "executable")
        position = list(self._get(template, "graph")).index(node)
        new, first = self._node_call(call), self._get(template, "graph")[node]
        assert (new.function, new.block) == (first.function, first.block)
        self.gpu.update_graph(graph, position, new.arguments, new.grid)

    def cuGraphLaunch(self, executable: Word, stream: Word):
        self.gpu.replay(self._get(executable, "executable")[1], stream)

    def cuGraphExecDestroy(self, executable: Word):
        self.gpu.destroy_graph(self._pop(executable, "executable")[1])

    def cuGraphDestroy(self, graph: Word):
        self._pop(graph, "graph")


def _address(callback):
    return ctypes.cast(callback, c_void_p).value
