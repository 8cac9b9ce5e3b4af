"""A GPU's memory. Freed blocks wait for reuse, since the driver's own calls stall the device.

A block may be handed out again while queued kernels still use it, but only behind them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.devices import Queue
from stagec.runtime.cuda.interface import Driver

_SMALLEST_BLOCK = 512
#: No new block is asked for while more than this share of the GPU's memory waits.
_WAITING_SHARE = 0.25
#: In place of a size: the arenas, of which any that is large enough serves a run.
_ARENAS = 0
#: In place of a stream: no stream, and several or unknown ones.
_NO_STREAM, ANY_STREAM = 0, -1

#: What is left of a `Block`: its address, its bytes, its queue, and the stream it was shared with.
_Free: TypeAlias = tuple[int, int, Queue, int]

#: Each driver's free blocks, by size. Finalizers add to them, so there is no lock: each step is
#: one atomic operation on a list.
_caches: dict[Driver, defaultdict[int, list[_Free]]] = {}


class Block:
    """Device memory, which is free again when this object is dropped."""

    __slots__ = ("_home", "_shared_with", "address", "nbytes", "queue")

    def __init__(self, address: int, nbytes: int, queue: Queue, home: list[_Free]) -> None:
        self.address, self.nbytes, self._home = address, nbytes, home
        #: Where the last work on it was queued.
        self.queue = queue
        self._shared_with = _NO_STREAM

    @property
    def is_shared(self) -> bool:
        """Whether it may have work that its queue knows nothing of."""
        return self._shared_with != _NO_STREAM

    def share_with(self, stream: int) -> None:
        self._shared_with = stream if self._shared_with in (_NO_STREAM, stream) else ANY_STREAM

    def keep_as_arena(self) -> None:
        """Once it is dropped, `idle_arena` finds it, with the contents that it has then."""
        self._home = _cache_of(self.queue.driver)[_ARENAS]

    def __del__(self) -> None:
        self._home.append((self.address, self.nbytes, self.queue, self._shared_with))


def size_class(nbytes: int) -> int:
    """`nbytes`, rounded up by at most an eighth, so that near sizes share blocks."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_BLOCK)
    return -(-nbytes // step) * step


def allocate(queue: Queue, nbytes: int, purpose: str) -> Block:
    """At least `nbytes` of uninitialized memory, for work on `queue`."""
    driver = queue.driver
    cache, size = _cache_of(driver), size_class(max(nbytes, 1))
    if free := _take(cache[size], queue):
        return Block(free[0], size, queue, cache[size])
    release_destroyed()
    capacity = driver.properties.memory_bytes
    if nbytes <= capacity:
        if not queue.is_beside_capture and cached_bytes(driver) > _WAITING_SHARE * capacity:
            release_cache(driver)
        with suppress(OutOfMemoryError):
            return Block(driver.allocate(size), size, queue, cache[size])
        if not queue.is_beside_capture:
            release_cache(driver)
        size = max(nbytes, 1)
        with suppress(OutOfMemoryError):
            return Block(driver.allocate(size), size, queue, cache[size])
    raise OutOfMemoryError(
        f"the GPU has no memory for {purpose}: it takes {nbytes} bytes, and the "
        f"{driver.properties.name} has {capacity} in all"
    )


def idle_arena(queue: Queue, nbytes: int) -> Block | None:
    """An arena of at least `nbytes` that an earlier run has left. Smaller ones are freed."""
    cache = _cache_of(queue.driver)
    while free := _take(cache[_ARENAS], queue):
        address, size, _, _ = free
        if size >= nbytes:
            return Block(address, size, queue, cache[size])
        queue.driver.free(address)
    return None


def cached_bytes(driver: Driver) -> int:
    """The bytes that wait for reuse."""
    cache = _cache_of(driver)
    in_arenas = sum([size for _, size, _, _ in cache[_ARENAS]])
    return in_arenas + sum(size * len(blocks) for size, blocks in list(cache.items()))


def release_cache(driver: Driver) -> None:
    """Gives every waiting block back to the driver."""
    for blocks in list(_cache_of(driver).values()):
        with suppress(IndexError):
            while True:
                driver.free(blocks.pop()[0])


def _cache_of(driver: Driver) -> defaultdict[int, list[_Free]]:
    return _caches.get(driver) or _caches.setdefault(driver, defaultdict(list))


def _take(blocks: list[_Free], queue: Queue) -> _Free | None:
    """Removes a block that `queue` can have, and orders it behind the block's last work."""
    passed_over = []
    try:
        while not _is_ready(free := blocks.pop(), queue):
            passed_over.append(free)
    except IndexError:
        return _reclaim(passed_over, queue)
    else:
        if free[2] is not queue:
            queue.follow(free[2])
        return free
    finally:
        if passed_over:
            blocks[:0] = passed_over


def _is_ready(free: _Free, queue: Queue) -> bool:
    """Whether `queue` can have the block without being held up by the work of another stream."""
    _, _, last, shared_with = free
    if shared_with != _NO_STREAM:
        return shared_with == queue.stream
    return last.stream == queue.stream or last.is_idle


def _reclaim(blocks: list[_Free], queue: Queue) -> _Free | None:
    """Removes a block that has left its own stream. Only a wait for the whole GPU frees that."""
    for position, (_, _, last, shared_with) in enumerate(blocks):
        if shared_with not in (_NO_STREAM, last.stream) and not queue.is_beside_capture:
            queue.driver.synchronize()
            return blocks.pop(position)
    return None


@dataclass
class Capture:
    """What one stream has recorded into one graph."""

    is_destroyed: Callable[[], bool]
    kept: list[object] = field(default_factory=list)
    #: Its runs share it, and no others, since a replay may come at any time.
    arena: Block | None = None


_captures: dict[tuple[Driver, int, int], Capture] = {}


def capture_on(driver: Driver, stream: int) -> Capture:
    key = driver, stream, driver.capture_number(stream)
    if key not in _captures:
        _captures[key] = Capture(driver.watch_capture(stream))
    return _captures[key]


def release_destroyed() -> None:
    """Lets go of all that only destroyed graphs have used."""
    for key, capture in list(_captures.items()):
        if capture.is_destroyed():
            _captures.pop(key, None)
