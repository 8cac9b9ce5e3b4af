"""A GPU's memory. Freed blocks wait for reuse, since the driver's own calls stall the device.

All work is on one stream, so a block may be handed out again while queued kernels still use it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.interface import Driver

_SMALLEST_BLOCK = 512
#: No new block is asked for while more than this share of the GPU's memory waits.
_WAITING_SHARE = 0.25
#: In place of a size: the blocks that wait to go back to the driver.
_RETIRED = 0

#: The addresses of each driver's free blocks, by size. Finalizers add to them, so there is no lock:
#: each step is one atomic operation on a list.
_caches: weakref.WeakKeyDictionary[Driver, defaultdict[int, list[int]]] = (
    weakref.WeakKeyDictionary()
)


class Block:
    """Device memory, which is free again when this object is dropped."""

    __slots__ = ("_home", "address", "driver", "is_on_other_streams")

    def __init__(self, driver: Driver, address: int, home: list[int]) -> None:
        self.driver, self.address, self._home = driver, address, home
        self.is_on_other_streams = False

    def share_with_other_streams(self) -> None:
        """The block is then never reused, but given to the driver's `free`, which waits for all."""
        self.is_on_other_streams = True
        self._home = _cache_of(self.driver)[_RETIRED]

    def __del__(self) -> None:
        self._home.append(self.address)


def size_class(nbytes: int) -> int:
    """`nbytes`, rounded up by at most an eighth, so that near sizes share blocks."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_BLOCK)
    return -(-nbytes // step) * step


def allocate(driver: Driver, nbytes: int, purpose: str) -> Block:
    """At least `nbytes` of uninitialized memory."""
    cache, size = _cache_of(driver), size_class(max(nbytes, 1))
    if cache[_RETIRED]:
        _free_all(driver, cache[_RETIRED])
    home = cache[size]
    try:
        return Block(driver, home.pop(), home)
    except IndexError:
        pass
    capacity = driver.properties.memory_bytes
    if nbytes <= capacity:
        if cached_bytes(driver) > _WAITING_SHARE * capacity:
            release_cache(driver)
        with suppress(OutOfMemoryError):
            return Block(driver, driver.allocate(size), home)
        release_cache(driver)
        with suppress(OutOfMemoryError):  # A block of the exact size fits no class.
            return Block(driver, driver.allocate(max(nbytes, 1)), cache[_RETIRED])
    raise OutOfMemoryError(
        f"the GPU has no memory for {purpose}: it takes {nbytes} bytes, and the "
        f"{driver.properties.name} has {capacity} in all"
    )


def cached_bytes(driver: Driver) -> int:
    """The bytes that wait for reuse."""
    return sum(size * len(addresses) for size, addresses in list(_cache_of(driver).items()))


def release_cache(driver: Driver) -> None:
    """Gives every waiting block back to the driver."""
    for addresses in list(_cache_of(driver).values()):
        _free_all(driver, addresses)


def _cache_of(driver: Driver) -> defaultdict[int, list[int]]:
    return _caches.get(driver) or _caches.setdefault(driver, defaultdict(list))


def _free_all(driver: Driver, addresses: list[int]) -> None:
    with suppress(IndexError):
        while True:
            driver.free(addresses.pop())
