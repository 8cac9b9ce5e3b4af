"""Other libraries' arrays, which are kept alive until the kernels that use them are done.

Their owners may know nothing of our stream, and reuse the memory as soon as we let go.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import NoReturn, Self, TypeAlias

from stagec.errors import UnsupportedError
from stagec.ir.dtypes import Array
from stagec.runtime.cuda import allocator, devices
from stagec.runtime.cuda.allocator import ANY_STREAM, Block, capture_on, release_destroyed
from stagec.runtime.cuda.devices import Queue, driver_for, release_dropped
from stagec.runtime.cuda.interface import STREAM, Driver, Handle
from stagec.runtime.cuda.steps import StatusWords
from stagec.support.process import lock_freed_by_fork

#: For each driver, oldest first: an event, and what the work before it uses.
_held: dict[Driver, deque[tuple[Handle, object]]] = {}


class Loan:
    """Holds the array that calls the producer's deleter, where no debugger will print it."""

    __slots__ = ("__outline", "is_pytorchs", "queue")

    def __init__(self, outline: Array, queue: Queue, is_pytorchs: bool) -> None:
        self.__outline, self.is_pytorchs = outline, is_pytorchs
        #: Where it was handed over, or where our last work on it was queued.
        self.queue = queue


def hold(queue: Queue, owners: object) -> None:
    """Keeps `owners` until the work that `queue` has now is found to be done."""
    event = queue.driver.create_event()
    queue.driver.record(event, queue.stream)
    _held.setdefault(queue.driver, deque()).append((event, owners))


def return_finished(driver: Driver) -> None:
    """Lets go of all that no kernel needs any more. It does not wait."""
    loans = _held.get(driver)
    while loans:
        try:
            loan = loans.popleft()
        except IndexError:  # Another thread took the last.
            return
        if not driver.has_happened(loan[0]):
            loans.appendleft(loan)
            return
        driver.destroy_event(loan[0])


Owner: TypeAlias = Block | Loan

_changing_queue = lock_freed_by_fork()


class Work:
    """Goes around the queueing, on `stream`, of work on the memory of `owners`."""

    is_recorded = False

    def __init__(self, queue: Queue, owners: Sequence[Owner], pytorch_stream: int) -> None:
        self.queue, self.driver, self.stream = queue, queue.driver, queue.stream
        self.pytorch_stream = pytorch_stream
        #: Whether the host waits for the work at the end, unless the stream is the caller's.
        self.is_synchronous = False
        self._owners = owners
        self._kept: list[object] = []
        self._has_loans = self._has_pytorchs = False

    def __enter__(self) -> Self:
        self._follow_last_queues()
        for owner in self._owners:
            if isinstance(owner, Loan):
                self._has_loans = True
                self._has_pytorchs |= owner.is_pytorchs
                self.is_synchronous |= not owner.is_pytorchs
            elif owner.is_shared:
                self.is_synchronous = True
        if self.is_synchronous and not self.queue.is_callers:
            self.driver.synchronize()
        if self._has_pytorchs and self.stream != self.pytorch_stream:
            self.driver.order(self.pytorch_stream, self.stream)
        return self

    def __exit__(self, *error: object) -> None:
        queue, driver = self.queue, self.driver
        queue.mark()
        must_wait = self.is_synchronous and not queue.is_callers
        for owner in self._owners:
            # Another thread may have taken it to its own queue before this work was marked.
            must_wait |= owner.queue is not queue
        if must_wait:
            driver.synchronize(self.stream)
        elif self._has_loans:
            hold(queue, self._owners)
            if self._has_pytorchs and self.stream != self.pytorch_stream:
                driver.order(self.stream, self.pytorch_stream)
        self._kept.clear()
        return_finished(driver)
        release_dropped()

    def _follow_last_queues(self) -> None:
        queue = self.queue
        for owner in self._owners:
            if owner.queue is not queue:
                with _changing_queue:
                    last, owner.queue = owner.queue, queue
                    queue.follow(last)
                    queue.mark()

    def keep(self, *needed: object) -> None:
        """Keeps objects alive for as long as the work can be queued."""
        self._kept += needed

    def allocate(self, nbytes: int, purpose: str) -> Block:
        block = allocator.allocate(self.queue, nbytes, purpose)
        self._kept.append(block)
        return block

    def arena(self, nbytes: int) -> Block:
        """Working memory that all programs share. It begins with status words that are zero."""
        if arena := allocator.idle_arena(self.queue, nbytes):
            self._kept.append(arena)
            return arena
        return self._new_arena(nbytes)

    def return_arena(self, arena: Block) -> None:
        """Offers an arena, whose status words are still zero, to the runs after this work."""
        arena.keep_as_arena()

    def _new_arena(self, nbytes: int) -> Block:
        arena, words = self.allocate(nbytes, "the working memory of a run"), StatusWords()
        self.upload(arena.address, ctypes.addressof(words), ctypes.sizeof(words))
        return arena

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self.driver.upload(target, source, nbytes, self.queue.stream)

    def download(self, target: int, source: int, nbytes: int) -> None:
        self.driver.download(target, source, nbytes, self.stream)


class Recording(Work):
    """Work on a stream that is capturing a graph. Its kernels and copies run at each replay.

    Uploads happen once and now, so their targets must serve nothing else.
    """

    is_recorded = True

    def __init__(
        self, driver: Driver, stream: int, owners: Sequence[Owner], pytorch_stream: int
    ) -> None:
        super().__init__(devices.queue_beside_captures(driver), owners, pytorch_stream)
        self.stream, self._capture = stream, capture_on(driver, stream)
        self._kept = self._capture.kept
        self._relaxed = driver.relaxing_captures()

    def __enter__(self) -> Self:
        self._follow_last_queues()
        self.keep(*self._owners)
        for owner in self._owners:
            if isinstance(owner, Block):
                owner.share_with(ANY_STREAM)
        self._relaxed.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.queue.mark()
            self.driver.synchronize(self.queue.stream)  # A replay is ordered behind none of it.
        finally:
            self._relaxed.__exit__(None, None, None)

    def allocate(self, nbytes: int, purpose: str) -> Block:
        block = super().allocate(nbytes, purpose)
        block.share_with(ANY_STREAM)
        return block

    def arena(self, nbytes: int) -> Block:
        capture = self._capture
        if capture.arena is None or capture.arena.nbytes < nbytes:
            capture.arena = self._new_arena(nbytes)
        return capture.arena

    def return_arena(self, arena: Block) -> None:
        """It stays the capture's."""

    def download(self, target: int, source: int, nbytes: int) -> None:
        refuse_recording("reading a tensor's values", "read them after a replay")


def refuse_recording(what: str, way_out: str) -> NoReturn:
    raise UnsupportedError(
        f"the stream is capturing a CUDA graph, which cannot record {what}; {way_out}"
    )


def begin_work(driver: Driver, number: int, owners: Sequence[Owner] = ()) -> Work:
    """Work on the current stream of GPU `number`, which a `with` statement must enter."""
    theirs = devices.pytorch_stream(number)
    queue = devices.current_queue(driver, theirs)
    if stream := _capturing(driver, queue.stream, theirs):
        with driver.relaxing_captures():
            return Recording(driver, stream, owners, theirs)
    return Work(queue, owners, theirs)


def is_recording(number: int) -> bool:
    """Whether work for that GPU would now go into a graph."""
    theirs = devices.pytorch_stream(number)
    if theirs == STREAM and not devices.entered.get():
        return False
    driver = driver_for(number)
    return bool(_capturing(driver, devices.current_queue(driver, theirs).stream, theirs))


def _capturing(driver: Driver, ours: int, theirs: int) -> int:
    """The stream that is capturing, or 0. PyTorch's capture takes the work of any other."""
    if ours != STREAM and driver.is_capturing(ours):
        return ours
    return theirs if theirs not in (STREAM, ours) and driver.is_capturing(theirs) else 0


def synchronize(driver: Driver, number: int, stream: int | None = None) -> None:
    """Waits for a stream or for all, and lets go of what their work has needed."""
    if is_recording(number) or (stream is not None and driver.is_capturing(stream)):
        refuse_recording("a wait for the GPU", "synchronize after a replay")
    driver.synchronize(stream)
    release_destroyed()
    return_finished(driver)
    release_dropped()
