"""Reuses the memory of large results that their users have dropped.

The system zeroes each fresh page on its first use, which costs more than most kernels that fill it.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from stagec.ir.dtypes import Array, DType
from stagec.runtime.memory import FEWEST_ALIGNED_BYTES, allocate, allocate_block

#: The C library reuses smaller blocks itself.
_FEWEST_BYTES = 1 << 20
#: No more than this many blocks wait to be reused, and none that is larger than this.
_MOST_BLOCKS = 4
_MOST_BYTES = 1 << 27

_idle: deque[Array] = deque(maxlen=_MOST_BLOCKS)


def result_allocator(shape: Sequence[int], dtype: DType) -> Callable[[], Array]:
    """Makes uninitialized arrays. A large one's memory comes back here once nothing views it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if 0 < nbytes < FEWEST_ALIGNED_BYTES:
        return partial(np.empty, shape, dtype.dtype)
    if _FEWEST_BYTES <= nbytes <= _MOST_BYTES:
        return partial(_lease, shape, dtype, nbytes)
    return partial(allocate, shape, dtype, "a result")


def waiting_bytes() -> int:
    """The bytes that wait to be reused."""
    return sum(block.size for block in _idle.copy())


def _lease(shape: Sequence[int], dtype: DType, nbytes: int) -> Array:
    block = _take(nbytes)
    if block is None:
        block = allocate_block(nbytes, "a result")
    # Views refer to the last array whose base is no array, so this one lives as long as any does.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _idle.append, block).atexit = False
    return lease.view(dtype.dtype).reshape(shape)


def _take(nbytes: int) -> Array | None:
    """Each step on the queue is atomic, so that neither threads nor finalizers need a lock."""
    for _ in range(len(_idle)):
        try:
            block = _idle.pop()
        except IndexError:
            break
        if block.size == nbytes:
            return block
        _idle.appendleft(block)
    return None
