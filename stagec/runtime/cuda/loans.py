"""Other libraries' arrays, which are kept alive until the kernels that use them are done.

Their owners may know nothing of our stream, and reuse the memory as soon as we let go.
"""

from __future__ import annotations

from collections import deque

from stagec.ir.dtypes import Array
from stagec.runtime.cuda.interface import Driver, Handle
from stagec.runtime.cuda.queues import Queue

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
