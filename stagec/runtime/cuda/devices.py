"""The driver of each GPU, and the streams and modules that we hold on it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import LEGACY_STREAM, DeviceCode, Driver, Handle
from stagec.support.process import importing, lock_freed_by_fork

# Drivers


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


# The lifetime of the driver's objects

_dropped: list[tuple[Callable[[Handle], None], Handle]] = []


def release_with(owner: object, release: Callable[[Handle], None], handle: Handle) -> None:
    """Has `release_dropped` call `release(handle)` once `owner` is gone.

    A finalizer cannot do that itself. It may run while a graph is being captured, and CUDA then
    forbids destroying anything.
    """
    weakref.finalize(owner, _dropped.append, (release, handle)).atexit = False


def release_dropped() -> None:
    while _dropped:
        # Another thread may take the last. A release fails only once the context is lost: its
        # objects went with it, and calls report that.
        with suppress(IndexError, DeviceError):
            release, handle = _dropped.pop()
            release(handle)


class LoadedModule:
    """Kernels on one GPU, for as long as this object lives."""

    def __init__(self, driver: Driver, code: DeviceCode) -> None:
        self._driver, self._module = driver, driver.load(code)
        self._functions: dict[str, Handle] = {}
        release_with(self, driver.unload, self._module)

    def function(self, symbol: str, shared_bytes: int) -> Handle:
        if symbol not in self._functions:
            gpu = self._driver.properties
            if shared_bytes > gpu.shared_bytes:
                raise DeviceError(
                    f"a kernel needs {shared_bytes} bytes of shared memory, and the {gpu.name} has "
                    f"{gpu.shared_bytes}; compile the program for its own arch, {gpu.arch}"
                )
            self._functions[symbol] = self._driver.function(self._module, symbol, shared_bytes)
        return self._functions[symbol]


# Streams


class TrackedStream:
    """A stream, with an event that is recorded after our last work on it.

    Other streams wait for the event, as this one may be destroyed by then, or be capturing a graph.
    """

    def __init__(self, driver: Driver, handle: int, *, is_external: bool = False) -> None:
        self.driver, self.handle = driver, handle
        #: Whether the user has passed it in from another library, and so orders it with others.
        self.is_external = is_external
        #: Whether it runs beside a capture, during which nothing may wait for the whole GPU.
        self.is_side_stream = False
        self._event = driver.create_event()
        release_with(self, driver.destroy_event, self._event)

    @staticmethod
    def create(driver: Driver) -> TrackedStream:
        """A new stream, which lives as long as the result does."""
        stream = TrackedStream(driver, driver.create_stream())
        release_with(stream, driver.destroy_stream, stream.handle)
        return stream

    @property
    def is_idle(self) -> bool:
        return self.driver.has_happened(self._event)

    def record_event(self) -> None:
        """Marks the end of the work that a `wait_stream` for this stream waits for."""
        self.driver.record(self._event, self.handle)

    def wait_stream(self, other: TrackedStream) -> None:
        self.driver.wait_for(other._event, self.handle)


#: The streams of the `with stream:` blocks that are open, from the outermost.
entered_streams: ContextVar[tuple[TrackedStream, ...]] = ContextVar("stagec.streams", default=())
_tracked = cache(TrackedStream)


def current_stream(driver: Driver, default: int) -> TrackedStream:
    for stream in reversed(entered_streams.get()):
        if stream.driver is driver:
            return stream
    return _tracked(driver, default)


def pytorch_stream(number: int) -> int:
    """PyTorch's current stream on that GPU. Without PyTorch, the legacy default stream."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return LEGACY_STREAM
    return int(cuda.current_stream(number).cuda_stream) or LEGACY_STREAM


@cache
def side_stream(driver: Driver) -> TrackedStream:
    """The stream for what must happen at once, while the current one is capturing."""
    stream = TrackedStream.create(driver)
    stream.is_side_stream = True
    return stream
