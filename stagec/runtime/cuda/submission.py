"""Submits a call or a copy to a stream, in the right order with all other work on its memory.

Work on our own memory waits for the stream that last used it. PyTorch's memory is used in the
order of PyTorch's current stream. Any other shared memory may have work on streams that we do not
know, so the host waits for the whole GPU before our work, and for our work after it.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import NoReturn, Self, TypeAlias

from stagec.errors import UnsupportedError
from stagec.ir.dtypes import Array
from stagec.runtime.cuda import allocator
from stagec.runtime.cuda.allocator import ANY_STREAM, Block
from stagec.runtime.cuda.devices import (
    TrackedStream,
    current_stream,
    driver_for,
    entered_streams,
    pytorch_stream,
    release_dropped,
    side_stream,
)
from stagec.runtime.cuda.interface import LEGACY_STREAM, Driver, Handle, StatusWords
from stagec.support.process import lock_freed_by_fork


class ExternalMemory:
    """Keeps another library's array alive."""

    __slots__ = ("__array", "is_pytorchs", "stream")

    def __init__(self, array: Array, stream: TrackedStream, is_pytorchs: bool) -> None:
        # Dropping it calls the producer's deleter. Printing it would read the GPU's addresses.
        self.__array = array
        self.is_pytorchs = is_pytorchs
        #: Where it was handed over, or where our last work on it was queued.
        self.stream = stream


Owner: TypeAlias = Block | ExternalMemory

#: For each driver, oldest first: an event, and the memory that the work before it uses. Another
#: library may know nothing of our stream, and reuse its memory as soon as we let go.
_in_flight: dict[Driver, deque[tuple[Handle, Sequence[Owner]]]] = {}
_changing_stream = lock_freed_by_fork()


class Submission:
    """A `with` block that queues work on the memory of `owners`. `submit` makes one."""

    is_captured = False

    def __init__(self, stream: TrackedStream, owners: Sequence[Owner], pytorchs: int) -> None:
        self.driver, self.pytorch_stream = stream.driver, pytorchs
        #: The stream for kernels and for copies within the GPU.
        self.stream = stream.handle
        #: The stream for allocations and uploads. It differs from `stream` only during a capture.
        self.eager_stream = stream
        #: Whether the host waits for the work at the end, unless the stream is external.
        self.is_synchronous = False
        self._owners = owners
        self._kept: list[object] = []
        self._has_external = self._has_pytorchs = False

    def __enter__(self) -> Self:
        self._wait_for_last_streams()
        for owner in self._owners:
            if isinstance(owner, ExternalMemory):
                self._has_external = True
                self._has_pytorchs |= owner.is_pytorchs
                self.is_synchronous |= not owner.is_pytorchs
            elif owner.is_shared:
                self.is_synchronous = True
        if self.is_synchronous and not self.eager_stream.is_external:
            self.driver.synchronize()
        if self._has_pytorchs and self.stream != self.pytorch_stream:
            self.driver.order(self.pytorch_stream, self.stream)
        return self

    def __exit__(self, *error: object) -> None:
        stream, driver = self.eager_stream, self.driver
        stream.record_event()
        must_wait = self.is_synchronous and not stream.is_external
        for owner in self._owners:
            # Another thread may have taken it to its own stream before the event was recorded.
            must_wait |= owner.stream is not stream
        if must_wait:
            driver.synchronize(self.stream)
        elif self._has_external:
            done = driver.create_event()
            driver.record(done, self.stream)
            _in_flight.setdefault(driver, deque()).append((done, self._owners))
            if self._has_pytorchs and self.stream != self.pytorch_stream:
                driver.order(self.stream, self.pytorch_stream)
        self._kept.clear()
        _release_finished(driver)

    def _wait_for_last_streams(self) -> None:
        stream = self.eager_stream
        for owner in self._owners:
            if owner.stream is not stream:
                with _changing_stream:
                    last, owner.stream = owner.stream, stream
                    stream.wait_stream(last)
                    stream.record_event()

    def keep(self, *needed: object) -> None:
        """Keeps objects alive until the block ends, or until a captured graph is destroyed."""
        self._kept += needed

    def allocate(self, nbytes: int, purpose: str) -> Block:
        block = allocator.allocate(self.eager_stream, nbytes, purpose)
        self._kept.append(block)
        return block

    def borrow(self, nbytes: int, purpose: str, is_reusable: bool) -> Block:
        """A block that may be dropped before the end, after `eager_stream.record_event()`."""
        take = allocator.allocate_reusable if is_reusable else allocator.allocate
        return take(self.eager_stream, nbytes, purpose)

    def arena(self, nbytes: int) -> Block:
        """Working memory that all programs share. It begins with status words that are zero."""
        if arena := allocator.idle_arena(self.eager_stream, nbytes):
            self._kept.append(arena)
            return arena
        return self._new_arena(nbytes)

    def _new_arena(self, nbytes: int) -> Block:
        arena, words = self.allocate(nbytes, "the working memory of a run"), StatusWords()
        self.upload(arena.address, ctypes.addressof(words), ctypes.sizeof(words))
        return arena

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self.driver.upload(target, source, nbytes, self.eager_stream.handle)

    def download(self, target: int, source: int, nbytes: int) -> None:
        self.driver.download(target, source, nbytes, self.stream)

    def read(self, address: int, nbytes: int) -> bytes:
        """Waits for the work so far, and gives the bytes at `address`."""
        data = ctypes.create_string_buffer(nbytes)
        self.download(ctypes.addressof(data), address, nbytes)
        return data.raw


class CapturedSubmission(Submission):
    """Work on a stream that is capturing a graph. Its kernels and copies run at each replay.

    Uploads happen once and now, on a side stream, so their targets must serve nothing else.
    """

    is_captured = True

    def __init__(self, driver: Driver, stream: int, owners: Sequence[Owner], pytorchs: int) -> None:
        super().__init__(side_stream(driver), owners, pytorchs)
        self.stream, self._pool = stream, allocator.graph_pool(driver, stream)
        self._kept = self._pool.kept
        self._relaxed = driver.relaxing_captures()

    def __enter__(self) -> Self:
        self._wait_for_last_streams()
        self.keep(*self._owners)
        for owner in self._owners:
            if isinstance(owner, Block):
                owner.share_with(ANY_STREAM)
        self._relaxed.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.eager_stream.record_event()
            self.driver.synchronize(self.eager_stream.handle)  # A replay would not wait for it.
        finally:
            self._relaxed.__exit__(None, None, None)

    def allocate(self, nbytes: int, purpose: str) -> Block:
        block = super().allocate(nbytes, purpose)
        block.share_with(ANY_STREAM)
        return block

    def borrow(self, nbytes: int, purpose: str, is_reusable: bool) -> Block:
        return self.allocate(nbytes, purpose)

    def arena(self, nbytes: int) -> Block:
        if self._pool.arena is None or self._pool.arena.nbytes < nbytes:
            self._pool.arena = self._new_arena(nbytes)
        return self._pool.arena

    def download(self, target: int, source: int, nbytes: int) -> None:
        refuse_in_capture("reading a tensor's values", "read them after a replay")


def refuse_in_capture(what: str, way_out: str) -> NoReturn:
    raise UnsupportedError(
        f"the stream is capturing a CUDA graph, which cannot record {what}; {way_out}"
    )


def submit(driver: Driver, owners: Sequence[Owner] = ()) -> Submission:
    """A submission to the GPU's current stream, which a `with` statement must enter."""
    pytorchs = pytorch_stream(driver.number)
    stream = current_stream(driver, pytorchs)
    if capturing := _capturing_stream(driver, stream.handle, pytorchs):
        with driver.relaxing_captures():
            return CapturedSubmission(driver, capturing, owners, pytorchs)
    return Submission(stream, owners, pytorchs)


def is_capturing(number: int) -> bool:
    """Whether work for that GPU would now go into a graph."""
    pytorchs = pytorch_stream(number)
    if pytorchs == LEGACY_STREAM and not entered_streams.get():
        return False
    driver = driver_for(number)
    return bool(_capturing_stream(driver, current_stream(driver, pytorchs).handle, pytorchs))


def _capturing_stream(driver: Driver, ours: int, pytorchs: int) -> int:
    """The stream that is capturing, or 0. PyTorch's capture takes the work of any other."""
    if ours != LEGACY_STREAM and driver.is_capturing(ours):
        return ours
    if pytorchs not in (LEGACY_STREAM, ours) and driver.is_capturing(pytorchs):
        return pytorchs
    return 0


def synchronize(driver: Driver, stream: int | None = None) -> None:
    """Waits for a stream or for all, and lets go of what their work has needed."""
    if is_capturing(driver.number) or (stream is not None and driver.is_capturing(stream)):
        refuse_in_capture("a wait for the GPU", "synchronize after a replay")
    driver.synchronize(stream)
    allocator.release_destroyed_graphs()
    _release_finished(driver)


def _release_finished(driver: Driver) -> None:
    """Lets go of all that no kernel needs any more. It does not wait."""
    in_flight = _in_flight.get(driver)
    while in_flight:
        try:
            done, owners = in_flight.popleft()
        except IndexError:  # Another thread took the last.
            break
        if not driver.has_happened(done):
            in_flight.appendleft((done, owners))
            break
        driver.destroy_event(done)
    release_dropped()
