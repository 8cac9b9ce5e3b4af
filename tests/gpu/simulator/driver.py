"""A GPU behind the runtime's `Driver` protocol."""

import ctypes
import itertools
import math
import threading
import time
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import LEGACY_STREAM, Properties
from tests.gpu.simulator.faults import SimulatorError
from tests.gpu.simulator.kernels import Kernel, Module
from tests.gpu.simulator.memory import address_space
from tests.gpu.simulator.streams import CapturedGraph, Mark, Stream

#: From the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_90": 227}
SHARED_WITHOUT_ASKING = 48 << 10
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_PARAMETER_BYTES = 4096
#: The handles of one GPU's streams are this far from the next GPU's.
_STREAMS_PER_GPU = 1 << 32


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
    """Queued work runs only when something waits for it, and a kernel's fault is raised then.

    No stream waits for another unless it is told to. One that `create_stream` did not make, other
    than `LEGACY_STREAM`, stands for the host: it waits at once.
    """

    def __init__(self, number=0, arch="sm_90", memory_bytes=16 << 30, multiprocessors=132):
        self.number, shared = number, SHARED_KIB[arch] << 10
        self.properties = Properties("Simulated GPU", arch, memory_bytes, shared, multiprocessors)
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
        self._streams = defaultdict(partial(Stream, threading.RLock()))
        self._created = {LEGACY_STREAM}
        self._handles = itertools.count(number * _STREAMS_PER_GPU + 0x10000, 16)
        self._capture_numbers = {}
        self._is_relaxed = False

    def allocate(self, nbytes):
        self.counts["allocate"] += 1
        self._require_no_capture("an allocation", unless_relaxed=True)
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
        self._run_all()
        self._unmap(address)

    def free_after(self, event, address):
        """Like `free`, but it waits only for the event. No driver has this."""
        if mark := self._open(event)[0]:
            mark.stream.run(mark)
        self._unmap(address)

    def _unmap(self, address):
        self.allocated_bytes -= self._sizes.pop(address)
        address_space().free(address)

    def upload(self, target, source, nbytes, stream=LEGACY_STREAM):
        self.read_late(target, ctypes.string_at(source, nbytes), nbytes, stream)

    def read_late(self, target, source, nbytes, stream):
        """An upload that reads its source only when it runs, as CUDA's own may."""
        self.counts["upload"] += 1
        self._require_range(target, nbytes)
        _require(not self.is_capturing(stream), "a graph would read the host's memory")
        self.enqueue(partial(ctypes.memmove, target, source, nbytes), stream)

    def download(self, target, source, nbytes, stream=LEGACY_STREAM):
        self.counts["download"] += 1
        self._require_range(source, nbytes)
        self._run(stream)
        ctypes.memmove(target, source, nbytes)

    def copy(self, target, source, nbytes, stream=LEGACY_STREAM):
        self.counts["copy"] += 1
        self._require_range(target, nbytes)
        self._require_range(source, nbytes)
        _require(abs(target - source) >= nbytes, "a copy's source and target overlap")
        self.enqueue(partial(ctypes.memmove, target, source, nbytes), stream)

    def _require_range(self, address, nbytes):
        start, end, _ = address_space().find(address)
        if nbytes and not (start in self._sizes and address + nbytes <= end):
            place = address_space().describe(address)
            raise SimulatorError(f"GPU {self.number} cannot copy {nbytes} bytes at {place}")

    # Streams and events

    def create_stream(self):
        self._created.add(stream := next(self._handles))
        return stream

    def destroy_stream(self, stream):
        self._run(stream)
        self._created.remove(stream)

    def gpu_of(self, stream):
        return stream // _STREAMS_PER_GPU

    def enqueue(self, step, stream):
        """Has the stream call `step` in its turn."""
        self._streams[stream].put(step)

    def synchronize(self, stream=None):
        self.counts["synchronize"] += 1
        self._run_all() if stream is None else self._run(stream)

    def _run(self, stream):
        _require(not self.is_capturing(stream), "a wait for a stream that is capturing")
        self._require_no_capture("a wait", unless_relaxed=True)
        self._streams[stream].run()

    def _run_all(self):
        self._require_no_capture("a wait for the whole GPU")
        for stream in reversed(list(self._streams.values())):
            stream.run()

    def order(self, earlier, later):
        self.orderings.append((earlier, later))
        self.record(event := self.create_event(), earlier)
        self.wait_for(event, later)

    def create_event(self, is_timed=False):
        return _Handle([None], self)

    def record(self, event, stream=LEGACY_STREAM):
        mark = Mark(self._streams[stream])
        self.enqueue(lambda: setattr(mark, "time", time.perf_counter()), stream)
        self._open(event)[0] = mark

    def wait_for(self, event, stream):
        if (mark := self._open(event)[0]) is not None:
            self._streams[stream].follow(mark)
            if stream not in self._created:
                self._streams[stream].run()

    def has_happened(self, event):
        self._require_no_capture("the query of an event", unless_relaxed=True)
        (mark,) = self._open(event)
        return mark is None or mark.time is not None

    def seconds_between(self, start, end):
        (first,), (last,) = self._open(start), self._open(end)
        last.stream.run(last)
        return last.time - first.time

    # The graphs that other libraries capture

    @contextmanager
    def capturing(self, stream):
        """Has the stream record its work into the graph that this gives."""
        self._streams[stream].graph = graph = CapturedGraph()
        self._capture_numbers[stream] = next(self._handles)
        try:
            yield graph
        finally:
            self._streams[stream].graph = None
            del self._capture_numbers[stream]

    def replay_captured(self, graph, stream):
        _require(not graph.is_destroyed, "a graph is replayed after it was destroyed")
        for step in graph.steps:
            self.enqueue(step, stream)

    def is_capturing(self, stream):
        return stream in self._capture_numbers

    def capture_number(self, stream):
        return self._capture_numbers[stream]

    def captured_graph(self, stream):
        return self._streams[stream].graph

    def watch_capture(self, stream):
        graph = self.captured_graph(stream)
        return lambda: graph.is_destroyed

    def exchange_relaxation(self, is_relaxed):
        before, self._is_relaxed = self._is_relaxed, is_relaxed
        return before

    @contextmanager
    def relaxing_captures(self):
        before = self.exchange_relaxation(True)
        try:
            yield
        finally:
            self.exchange_relaxation(before)

    def _require_no_capture(self, what, unless_relaxed=False):
        is_allowed = not self._capture_numbers or (unless_relaxed and self._is_relaxed)
        _require(is_allowed, f"{what} during a capture")

    # Kernels

    def load(self, code):
        self.counts["load"] += 1
        self._require_no_capture("the loading of a module", unless_relaxed=True)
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

    def launch(self, call, stream=LEGACY_STREAM):
        self.counts["launch"] += 1
        self._enqueue_kernel(self._prepare(call), stream)

    def _prepare(self, call):
        function, grid, block, shared_bytes, arguments, overlaps = call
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
        _require(kernel.overlaps or not overlaps, f"{name} does not wait for its predecessor")
        expected = len(kernel.parameter_types)
        _require(len(arguments) == expected, f"{name} takes {expected} arguments: {arguments}")
        return call, kernel.pack(arguments)

    def _enqueue_kernel(self, prepared, stream):
        (function, grid, block, shared_bytes, *_), parameters = prepared
        self.counts["kernels"] += 1
        launch = (function.name, self.number, grid, block, shared_bytes, parameters, self.backwards)
        self.enqueue(partial(function.kernel.run, *launch), stream)

    def create_graph(self, calls):
        self.counts["create_graph"] += 1
        return _Handle([self._prepare(call) for call in calls], self)

    def update_graph(self, graph, position, arguments, grid=None):
        self.counts["update_graph"] += 1
        nodes = self._open(graph)
        call, _ = nodes[position]
        nodes[position] = self._prepare(call._replace(arguments=arguments, grid=grid or call.grid))

    def replay(self, graph, stream=LEGACY_STREAM):
        _require(not self.is_capturing(stream), "a graph is launched on a stream that is capturing")
        self.counts["replay"] += 1
        for node in self._open(graph):
            self._open(node[0].function.module)
            self._enqueue_kernel(node, stream)

    def _open(self, handle):
        _require(handle.owner is self, "a handle has been destroyed, or is another GPU's")
        return handle.content

    def _destroy(self, handle):
        self._open(handle)
        handle.owner = handle.content = None

    def _destroy_outside_captures(self, handle):
        self._require_no_capture("the destruction of a module or a graph")
        self._destroy(handle)

    destroy_event = _destroy
    unload = destroy_graph = _destroy_outside_captures
