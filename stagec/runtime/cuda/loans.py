"""Keeps other libraries' arrays alive until the kernels that use them are done.

Their owners know nothing of our stream, and may reuse the memory as soon as we let go.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from stagec.runtime.cuda.interface import STREAM, Driver, Handle

#: For each driver, oldest first: an event, and what the work before it uses.
_loans: weakref.WeakKeyDictionary[Driver, deque[tuple[Handle, object]]] = (
    weakref.WeakKeyDictionary()
)


@contextmanager
def borrowing(driver: Driver, number: int, owners: object) -> Iterator[None]:
    """Holds `owners` until the work that is queued inside, on GPU `number`, is found to be done."""
    side_stream = follow_side_stream(driver, number)
    try:
        yield
    finally:
        _loans.setdefault(driver, deque()).append((driver.record_event(), owners))
        if side_stream:
            driver.order(STREAM, side_stream)
        return_finished(driver)


def follow_side_stream(driver: Driver, number: int) -> int:
    """Has our stream wait for PyTorch's current one, and gives that; or 0 if it is ours.

    DLPack orders the handing over of an array, but not what its producer does with it later.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    stream = int(cuda.current_stream(number).cuda_stream) if cuda and cuda.is_initialized() else 0
    if stream:
        driver.order(stream, STREAM)
    return stream


def return_finished(driver: Driver) -> None:
    """Lets go of all that no kernel needs any more. It does not wait."""
    loans = _loans.get(driver)
    while loans:
        try:
            loan = loans.popleft()
        except IndexError:  # Another thread took the last.
            return
        if not driver.has_happened(loan[0]):
            loans.appendleft(loan)
            return
        driver.destroy_event(loan[0])
