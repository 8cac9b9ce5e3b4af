"""A GPU behind the runtime's `Driver` protocol."""

import ctypes
import math
import threading
import time
import zlib
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import STREAM, Properties
from tests.gpu.simulator.faults import SimulatorError
from tests.gpu.simulator.kernels import Kernel, Module
from tests.gpu.simulator.memory import address_space

#: From the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227}
SHARED_WITHOUT_ASKING = 48 << 10
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_PARAMETER_BYTES = 4096
#: A launch waits for the device once this much work is queued.
QUEUE_LENGTH = 1024


@dataclass
class _Handle:
    """A module, an event or a graph."""

    content: object
    owner: object


@dataclass
class _Function:
    name: str
    kernel: Kernel
    module: _Handle
    shared_bytes: int


def _require(condition, complaint):
    if not condition:
        raise SimulatorError(complaint)


class Simulator:
    """Queued work runs only when something waits for it, and a kernel's fault is raised then."""

    def __init__(self, number=0, arch="sm_90", memory_bytes=16 << 30):
        self.number = number
        self.properties = Properties("Simulated GPU", arch, memory_bytes, SHARED_KIB[arch] << 10)
        #: Whether launches from now on run their blocks, warps and lanes from last to first.
        self.backwards = False
        self.allocated_bytes = 0
        #: How often each method was called, and how many `kernels` were queued in all.
        self.counts = Counter()
        #: The arguments of each call to `order`.
        self.orderings = []
        #: The argument of each call to `load`.
        self.loaded = []
        self._sizes = {}
        self._queue = deque()
        self._draining = threading.RLock()

    def allocate(self, nbytes):
        self.counts["allocate"] += 1
        _require(nbytes > 0, f"an allocation of {nbytes} bytes")
        if self.allocated_bytes + nbytes > self.properties.memory_bytes:
            raise OutOfMemoryError(f"GPU {self.number} cannot allocate {nbytes} bytes")
        address = address_space().allocate(nbytes, self.number)
        self._sizes[address] = nbytes
        self.allocated_bytes += nbytes
        return address

    def free(self, address):
        self.counts["free"] += 1
        _require(address in self._sizes, f"{address:#x} is freed, but is not allocated")
        self.allocated_bytes -= self._sizes.pop(address)
        self._queue.append(partial(address_space().free, address))

    def upload(self, target, source, nbytes):
        self.counts["upload"] += 1
        self._require_range(target, nbytes)
        self._queue.append(
            partial(ctypes.memmove, target, ctypes.string_at(source, nbytes), nbytes)
        )

    def download(self, target, source, nbytes):
        self.counts["download"] += 1
        self._require_range(source, nbytes)
        self._drain()
        ctypes.memmove(target, source, nbytes)

    def copy(self, target, source, nbytes):
        self.counts["copy"] += 1
        self._require_range(target, nbytes)
        self._require_range(source, nbytes)
        _require(abs(target - source) >= nbytes, "a copy's source and target overlap")
        self._queue.append(partial(ctypes.memmove, target, source, nbytes))

    def _require_range(self, address, nbytes):
        start, end, _ = address_space().find(address)
        if nbytes and not (start in self._sizes and address + nbytes <= end):
            place = address_space().describe(address)
            raise SimulatorError(f"GPU {self.number} cannot copy {nbytes} bytes at {place}")

    def synchronize(self):
        self.counts["synchronize"] += 1
        self._drain()

    def _drain(self):
        """Runs all that is queued, so that a fault leaves nothing behind for the next test."""
        faults = []
        with self._draining:
            while self._queue:
                try:
                    self._queue.popleft()()
                except SimulatorError as fault:
                    faults.append(fault)
        if faults:
            raise faults[0]

    def order(self, earlier, later):
        """Other streams are the host's here, so their waiting is ours."""
        self.orderings.append((earlier, later))
        if earlier == STREAM:
            self._drain()

    def load(self, code):
        self.counts["load"] += 1
        self.loaded.append(code)
        return _Handle(Module(zlib.decompress(code.compressed_ir).decode()), self)

    def function(self, module, symbol, shared_bytes):
        kernel = self._open(module).kernel(symbol)
        _require(kernel, f"the module has no kernel {symbol}")
        static, limit = kernel.static_shared_bytes, self.properties.shared_bytes
        _require(
            static <= SHARED_WITHOUT_ASKING, f"{symbol} has over 48 KiB of static shared memory"
        )
        _require(
            static + shared_bytes <= limit,
            f"{symbol} asks for {static + shared_bytes} bytes of shared memory, of {limit}",
        )
        size = kernel.parameter_offsets[-1]
        _require(size <= MAX_PARAMETER_BYTES, f"{symbol} has {size} bytes of parameters")
        return _Function(symbol, kernel, module, max(shared_bytes, SHARED_WITHOUT_ASKING - static))

    def launch(self, call):
        self.counts["launch"] += 1
        self._enqueue(self._prepare(call))

    def _prepare(self, call):
        function, grid, block, shared_bytes, arguments = call
        name, kernel = function.name, function.kernel
        self._open(function.module)
        for what, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            fits = all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True))
            _require(fits, f"{name} cannot have the {what} {sizes}")
        fits = math.prod(block) <= kernel.max_threads and kernel.required_block in (None, block)
        _require(fits, f"{name} cannot have the block {block}")
        _require(
            0 <= shared_bytes <= function.shared_bytes,
            f"{name} has not asked for {shared_bytes} bytes of shared memory",
        )
        expected = len(kernel.parameter_types)
        _require(len(arguments) == expected, f"{name} takes {expected} arguments: {arguments}")
        return call, kernel.pack(arguments)

    def _enqueue(self, prepared):
        (function, grid, block, shared_bytes, _), parameters = prepared
        self.counts["kernels"] += 1
        launch = (function.name, self.number, grid, block, shared_bytes, parameters, self.backwards)
        self._queue.append(partial(function.kernel.run, *launch))
        if len(self._queue) > QUEUE_LENGTH:
            self._drain()

    def create_graph(self, calls):
        self.counts["create_graph"] += 1
        return _Handle([self._prepare(call) for call in calls], self)

    def update_graph(self, graph, position, arguments):
        self.counts["update_graph"] += 1
        nodes = self._open(graph)
        nodes[position] = self._prepare(nodes[position][0]._replace(arguments=arguments))

    def replay(self, graph):
        self.counts["replay"] += 1
        for node in self._open(graph):
            self._open(node[0].function.module)
            self._enqueue(node)

    def record_event(self):
        times = []
        self._queue.append(lambda: times.append(time.perf_counter()))
        return _Handle(times, self)

    def has_happened(self, event):
        return bool(self._open(event))

    def seconds_between(self, start, end):
        self._drain()
        return self._open(end)[0] - self._open(start)[0]

    def _open(self, handle):
        _require(handle.owner is self, "a handle has been destroyed, or is another GPU's")
        return handle.content

    def _destroy(self, handle):
        self._open(handle)
        handle.owner = handle.content = None

    unload = destroy_graph = destroy_event = _destroy
