"""The driver of each GPU, opened on first use."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import STREAM, DeviceCode, Driver, Handle
from stagec.runtime.cuda.steps import KernelLaunch
from stagec.support.process import importing, lock_freed_by_fork


def open_cuda(number: int) -> Driver:
    """The real driver."""
    try:
        with importing:
            from stagec.runtime.cuda.driver import CudaDriver
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs the package cuda-bindings ({error}); "
            "install it with: pip install cuda-bindings"
        ) from error
    return CudaDriver(number)


_lock = lock_freed_by_fork()
_open: Callable[[int], Driver] = open_cuda
_drivers: dict[int, Driver] = {}


def driver_for(number: int) -> Driver:
    """The driver of `Accelerator(number)`. Raises `DeviceError` if there is no such GPU."""
    if number not in _drivers:
        with _lock:
            if number not in _drivers:
                _drivers[number] = _open(number)
    return _drivers[number]


def gpu_count() -> int:
    """How many GPUs can be used: 0 without a driver. It takes no memory on any."""
    count = 0
    with suppress(DeviceError):
        while driver_for(count):
            count += 1
    return count


@contextmanager
def using_drivers(open_driver: Callable[[int], Driver]) -> Iterator[None]:
    """Has `open_driver(number)` stand in for CUDA. What is made meanwhile keeps its driver."""
    global _open, _drivers
    before = _open, _drivers
    _open, _drivers = open_driver, {}
    try:
        yield
    finally:
        _open, _drivers = before


_dropped: list[tuple[Callable[[Handle], None], Handle]] = []


def release_with(owner: object, release: Callable[[Handle], None], handle: Handle) -> None:
    """Has `release_dropped` call `release(handle)` once `owner` is gone."""
    weakref.finalize(owner, _dropped.append, (release, handle)).atexit = False


def release_dropped() -> None:
    while _dropped:
        # Another thread may take the last. A release fails only once the context is lost: its
        # objects went with it, and calls report that.
        with suppress(IndexError, DeviceError):
            release, handle = _dropped.pop()
            release(handle)


class Queue:
    """A stream, and an event behind our last work on it.

    Others wait for the event, as the stream may be destroyed by then, or be capturing a graph.
    """

    def __init__(self, driver: Driver, stream: int) -> None:
        self.driver, self.stream = driver, stream
        self._tail = driver.create_event()
        release_with(self, driver.destroy_event, self._tail)
        #: Whether it is the caller's own stream, which the caller orders with any others.
        self.is_callers = False
        #: Whether it serves a capture, during which nothing may wait for the whole GPU.
        self.is_beside_capture = False

    @staticmethod
    def create(driver: Driver) -> Queue:
        """A queue on a new stream, which lives as long as it does."""
        queue = Queue(driver, driver.create_stream())
        release_with(queue, driver.destroy_stream, queue.stream)
        return queue

    @property
    def is_idle(self) -> bool:
        return self.driver.has_happened(self._tail)

    def mark(self) -> None:
        """Has whatever follows this queue wait for all that its stream has now."""
        self.driver.record(self._tail, self.stream)

    def follow(self, earlier: Queue) -> None:
        self.driver.wait_for(earlier._tail, self.stream)


#: The queues of the `with stream:` blocks that are open, from the outermost.
entered: ContextVar[tuple[Queue, ...]] = ContextVar("stagec.streams", default=())


def current_queue(driver: Driver, default_stream: int) -> Queue:
    for queue in reversed(entered.get()):
        if queue.driver is driver:
            return queue
    return _queue_on(driver, default_stream)


def pytorch_stream(number: int) -> int:
    """PyTorch's current stream on that GPU. Without PyTorch, the legacy default stream."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return STREAM
    return int(cuda.current_stream(number).cuda_stream) or STREAM


@cache
def _queue_on(driver: Driver, stream: int) -> Queue:
    return Queue(driver, stream)


@cache
def queue_beside_captures(driver: Driver) -> Queue:
    """For what must happen now, while the current stream only records."""
    queue = Queue.create(driver)
    queue.is_beside_capture = True
    return queue


class LoadedModule:
    """Kernels on one GPU, for as long as this object lives."""

    def __init__(self, driver: Driver, code: DeviceCode) -> None:
        self._driver, self._module = driver, driver.load(code)
        self._functions: dict[str, Handle] = {}
        release_with(self, driver.unload, self._module)

    def function(self, launch: KernelLaunch) -> Handle:
        if launch.symbol not in self._functions:
            if launch.shared_bytes > (most := self._driver.properties.shared_bytes):
                raise DeviceError(
                    f"a kernel needs {launch.shared_bytes} bytes of shared memory, and the "
                    f"{self._driver.properties.name} has {most}; compile the program for its "
                    f"own arch, {self._driver.properties.arch}"
                )
            found = self._driver.function(self._module, launch.symbol, launch.shared_bytes)
            self._functions[launch.symbol] = found
        return self._functions[launch.symbol]
