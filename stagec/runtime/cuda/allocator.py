"""A stream-ordered caching allocator. It reuses freed blocks, as the driver's calls stall the GPU.

A block may be handed out again while queued kernels still use it, but only to work that runs after
them. What a captured CUDA graph uses is kept until that graph is destroyed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from stagec.errors import OutOfMemoryError
from stagec.runtime.cuda.devices import TrackedStream
from stagec.runtime.cuda.interface import Driver

_SMALLEST_BLOCK = 512
#: If more than this share of the GPU's memory is cached, it is freed before more is asked for.
_MOST_CACHED_SHARE = 0.25
#: The key of the arenas among the sizes in a cache. Any arena that is large enough serves a run.
_ARENAS = 0
#: What a block is shared with, if not one stream: with none, or with several or unknown ones.
_NO_STREAM, ANY_STREAM = 0, -1

#: What is left of a `Block`: its address, its bytes, its stream, and the one it was shared with.
_Free: TypeAlias = tuple[int, int, TrackedStream, int]

#: Each driver's free blocks, by size, which is negated for those of `allocate_reusable`. Finalizers
#: add to them, so there is no lock: each step is one atomic operation on a list.
_caches: dict[Driver, defaultdict[int, list[_Free]]] = {}


class Block:
    """Device memory, which goes back to the cache when this object is dropped."""

    __slots__ = ("_free_list", "_shared_with", "address", "nbytes", "stream")

    def __init__(self, address: int, nbytes: int, stream: TrackedStream) -> None:
        self.address, self.nbytes = address, nbytes
        #: Where our last work on it was queued.
        self.stream = stream
        self._free_list = _cache_of(stream.driver)[nbytes]
        self._shared_with = _NO_STREAM

    @property
    def is_shared(self) -> bool:
        """Whether it may have work on another stream than its own."""
        return self._shared_with != _NO_STREAM

    def share_with(self, stream: int) -> None:
        """Notes that others may use it on `stream`, like PyTorch's `record_stream`."""
        self._shared_with = stream if self._shared_with in (_NO_STREAM, stream) else ANY_STREAM

    def keep_as_arena(self) -> None:
        """Once it is dropped, `idle_arena` finds it, with the contents that it has then."""
        self._free_list = _cache_of(self.stream.driver)[_ARENAS]

    def keep_as_reusable(self) -> None:
        """Once it is dropped, only `allocate_reusable` finds it."""
        self._free_list = _cache_of(self.stream.driver)[-self.nbytes]

    def __del__(self) -> None:
        self._free_list.append((self.address, self.nbytes, self.stream, self._shared_with))


def size_class(nbytes: int) -> int:
    """`nbytes`, rounded up by at most an eighth, so that near sizes share blocks."""
    next_power_of_two = 1 << nbytes.bit_length()
    step = max(next_power_of_two // 16, _SMALLEST_BLOCK)
    return -(-nbytes // step) * step


def allocate(stream: TrackedStream, nbytes: int, purpose: str) -> Block:
    """At least `nbytes` of uninitialized memory, for work on `stream`."""
    driver, size = stream.driver, size_class(max(nbytes, 1))
    if free := _take(_cache_of(driver)[size], stream):
        return Block(free[0], size, stream)
    release_destroyed_graphs()
    capacity, may_free = driver.properties.memory_bytes, not stream.is_side_stream
    if nbytes <= capacity:
        if may_free and cached_bytes(driver) > _MOST_CACHED_SHARE * capacity:
            release_cache(driver)
        with suppress(OutOfMemoryError):
            return Block(driver.allocate(size), size, stream)
        if may_free:
            release_cache(driver)
        size = max(nbytes, 1)
        with suppress(OutOfMemoryError):
            return Block(driver.allocate(size), size, stream)
    raise OutOfMemoryError(
        f"the GPU has no memory for {purpose}: it takes {nbytes} bytes, and the "
        f"{driver.properties.name} has {capacity} in all"
    )


def reusable_class(nbytes: int) -> int:
    """`nbytes`, rounded up to a power of two, so that sizes from data have few classes."""
    return 1 << (max(nbytes, _SMALLEST_BLOCK) - 1).bit_length()


def allocate_reusable(stream: TrackedStream, nbytes: int, purpose: str) -> Block:
    """Like `allocate`, but apart from tensors, so that a run finds the blocks of the last one."""
    size = reusable_class(nbytes)
    if free := _take(_cache_of(stream.driver)[-size], stream):
        block = Block(free[0], size, stream)
    else:
        try:
            block = allocate(stream, size, purpose)
        except OutOfMemoryError:
            return allocate(stream, nbytes, purpose)
    block.keep_as_reusable()
    return block


def idle_arena(stream: TrackedStream, nbytes: int) -> Block | None:
    """An arena of at least `nbytes` that an earlier run has left. Smaller ones are freed."""
    arenas = _cache_of(stream.driver)[_ARENAS]
    while free := _take(arenas, stream):
        address, size, _, _ = free
        if size >= nbytes:
            return Block(address, size, stream)
        stream.driver.free(address)
    return None


def cached_bytes(driver: Driver) -> int:
    """The bytes that wait for reuse."""
    cache = _cache_of(driver)
    in_arenas = sum([size for _, size, _, _ in cache[_ARENAS]])
    return in_arenas + sum(abs(size) * len(blocks) for size, blocks in list(cache.items()))


def release_cache(driver: Driver) -> None:
    """Gives every cached block back to the driver."""
    for blocks in list(_cache_of(driver).values()):
        with suppress(IndexError):
            while True:
                driver.free(blocks.pop()[0])


def _cache_of(driver: Driver) -> defaultdict[int, list[_Free]]:
    return _caches.get(driver) or _caches.setdefault(driver, defaultdict(list))


def _take(blocks: list[_Free], stream: TrackedStream) -> _Free | None:
    """Removes a block that `stream` can have, and makes it wait for the block's last work."""
    passed_over = []
    try:
        while not _is_ready(free := blocks.pop(), stream):
            passed_over.append(free)
    except IndexError:
        return _reclaim(passed_over, stream)
    else:
        _, _, last, _ = free
        if last is not stream:
            stream.wait_stream(last)
        return free
    finally:
        if passed_over:
            blocks[:0] = passed_over


def _is_ready(free: _Free, stream: TrackedStream) -> bool:
    """Whether `stream` can have the block without being held up by the work of another stream."""
    _, _, last, shared_with = free
    if shared_with != _NO_STREAM:
        return shared_with == stream.handle
    return last.handle == stream.handle or last.is_idle


def _reclaim(blocks: list[_Free], stream: TrackedStream) -> _Free | None:
    """Removes a block that was shared with another stream, after a wait for the whole GPU."""
    for position, (_, _, last, shared_with) in enumerate(blocks):
        if shared_with not in (_NO_STREAM, last.handle) and not stream.is_side_stream:
            stream.driver.synchronize()
            return blocks.pop(position)
    return None


class GraphPool:
    """What a graph that another library has captured needs for as long as it can be replayed."""

    def __init__(self, is_destroyed: Callable[[], bool]) -> None:
        self.is_destroyed = is_destroyed
        self.kept: list[object] = []
        #: The runs in the graph share it, and no others, since a replay may come at any time.
        self.arena: Block | None = None


_pools: dict[tuple[Driver, int, int], GraphPool] = {}


def graph_pool(driver: Driver, stream: int) -> GraphPool:
    """The pool of the graph that `stream` is capturing."""
    key = driver, stream, driver.capture_number(stream)
    if key not in _pools:
        _pools[key] = GraphPool(driver.watch_capture(stream))
    return _pools[key]


def release_destroyed_graphs() -> None:
    for key, pool in list(_pools.items()):
        if pool.is_destroyed():
            _pools.pop(key, None)
