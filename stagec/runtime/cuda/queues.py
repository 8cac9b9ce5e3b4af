"""The streams that work is queued on, and which of them is current."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from functools import cache

from stagec.runtime.cuda.interface import STREAM, Driver
from stagec.runtime.cuda.lifetime import release_with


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
