"""Gets fresh memory its pages on several threads, ahead of the code that fills it.

The system clears a page at its first touch, which takes longer than filling it. Threads that fill
one weight together would mostly wait for the same huge page.
"""

from __future__ import annotations

import mmap
import threading

import numpy as np

from stagec import config
from stagec.ir.dtypes import Array

#: The fewest bytes that are worth a thread.
_SHARE = 16 * 2**20
_MOST_THREADS = 8


class PageToucher:
    """Touches the pages of an uninitialized block from its start, only a little before need."""

    def __init__(self, block: Array) -> None:
        self._block, self._touched = block, 0
        self._threads = min(config.get_num_threads(), _MOST_THREADS)

    def reach(self, end: int) -> None:
        """Prepares the bytes before `end`. None past the `end` of the last call may hold data."""
        if end <= self._touched:
            return
        fresh = self._block[self._touched : max(end, self._touched + self._threads * _SHARE)]
        self._touched += fresh.size
        count = min(self._threads, fresh.size // _SHARE)
        if count > 1:
            _touch_together(np.array_split(fresh, count))


def _touch_together(shares: list[Array]) -> None:
    helpers = []
    for share in shares[1:]:
        helper = threading.Thread(target=_touch, args=(share,), name="stagec-pages")
        try:
            helper.start()
        except RuntimeError:  # Then the pages come as they are filled.
            break
        helpers.append(helper)
    try:
        _touch(shares[0])
    finally:
        for helper in helpers:
            helper.join()


def _touch(share: Array) -> None:
    share[:: mmap.PAGESIZE] = 0  # NumPy releases the GIL for this.
