"""The driver of each GPU, opened on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import Driver
from stagec.support.forks import importing, lock_freed_by_fork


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
