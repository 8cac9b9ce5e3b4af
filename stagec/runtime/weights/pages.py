"""Pre-faults the pages of the weights' block on several threads, ahead of the code that fills it.

The system clears a page at its first touch, which takes longer than filling it. Threads that fill
one weight together would mostly wait for the same huge page.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import partial

import numpy as np

from stagec.errors import OutOfMemoryError
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.memory import aligned, allocate_block
from stagec.support import config
from stagec.support.threads import Jobs

#: The fewest bytes that are worth a thread.
_BYTES_PER_THREAD = 16 * 2**20
_MOST_THREADS = 8


class PageToucher:
    """Touches the pages of an uninitialized block from its start, only a little before need."""

    def __init__(self, block: Array, touched: int = 0) -> None:
        self.block, self._touched = block, touched
        self._threads = min(config.get_num_threads(), _MOST_THREADS)

    def reach(self, end: int) -> None:
        """Touches the pages before `end`. It may overwrite any byte past the previous `end`."""
        if end <= self._touched:
            return
        enough_for_all_threads = self._touched + self._threads * _BYTES_PER_THREAD
        fresh = self.block[self._touched : max(end, enough_for_all_threads)]
        self._touched += fresh.size
        count = min(self._threads, fresh.size // _BYTES_PER_THREAD)
        if count > 1:
            with closing(Jobs(count)) as jobs:
                for part in np.array_split(fresh, count):
                    jobs.add(partial(_touch, part))
                jobs.finish()


class _Reserve:
    """A block whose first `limit` bytes a thread touches, until it is taken."""

    def __init__(self, nbytes: int, limit: int) -> None:
        self._block: Array | None = allocate_block(nbytes, "the weights")
        self._touched = 0
        self._thread = threading.Thread(target=self._touch, args=(limit,), name="stagec-pages")
        self._thread.start()

    def _touch(self, limit: int) -> None:
        for end in range(_BYTES_PER_THREAD, limit + 1, _BYTES_PER_THREAD):
            if (block := self._block) is None:
                return
            _touch(block[self._touched : end])
            self._touched = end

    def take(self, nbytes: int) -> PageToucher | None:
        """The block, if `nbytes` fit into it and use all that was touched. Else it is freed."""
        block, self._block = self._block, None
        self._thread.join()
        if block is None or not self._touched <= nbytes <= block.size:
            return None
        return PageToucher(block[: max(nbytes, 1)], self._touched)


_reserve: ContextVar[_Reserve | None] = ContextVar("stagec.reserve", default=None)


@contextmanager
def expecting_weights(sizes: Sequence[int]) -> Iterator[None]:
    """Lets an idle core get the pages for weights of these sizes while a program compiles.

    It touches less by the size of the largest weight, whose source is in memory during packing.
    """
    total, reserve = sum(map(aligned, sizes)), None
    limit = total - max(sizes, default=0)
    if limit >= _BYTES_PER_THREAD and config.get_num_threads() > 1:
        with suppress(OutOfMemoryError, RuntimeError):  # Binding can do without.
            reserve = _Reserve(total + total // 16, limit)  # Packing pads a little.
    token = _reserve.set(reserve)
    try:
        yield
    finally:
        _reserve.reset(token)
        if reserve is not None:
            reserve.take(0)


def block_for_weights(nbytes: int) -> PageToucher:
    """An uninitialized block: the one that was expected, if it fits."""
    reserve = _reserve.get()
    return (reserve and reserve.take(nbytes)) or PageToucher(allocate_block(nbytes, "the weights"))


def _touch(part: Array) -> None:
    part[:: mmap.PAGESIZE] = 0  # NumPy releases the GIL for this.
