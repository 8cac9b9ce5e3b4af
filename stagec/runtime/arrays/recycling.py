"""Reuses large blocks of memory: results that their users have dropped, and the arenas of runs.

The system zeroes each fresh page on its first use, which costs more than most kernels that fill it.
Each step on a queue is atomic, so threads, finalizers and forks need no lock.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays.memory import FEWEST_ALIGNED_BYTES, allocate, allocate_block

#: The C library reuses smaller blocks itself.
_FEWEST_BYTES = 1 << 20
#: No more than this many blocks wait to be reused, and none that is larger than this.
_MOST_BLOCKS = 4
_MOST_BYTES = 1 << 27

_idle_results: deque[Array] = deque(maxlen=_MOST_BLOCKS)
#: Keeps the references alive, for their callbacks. `weakref.finalize` would take twice as long.
_leases: set[_Lease] = set()


def result_allocator(shape: Sequence[int], dtype: DType) -> Callable[[], Array]:
    """Makes uninitialized arrays. A large one's memory comes back here once nothing views it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if 0 < nbytes < FEWEST_ALIGNED_BYTES:
        return partial(np.empty, shape, dtype.dtype)
    if _FEWEST_BYTES <= nbytes <= _MOST_BYTES:
        return partial(_lease, shape, dtype, nbytes)
    return partial(allocate, shape, dtype, "a result")


def waiting_bytes() -> int:
    """The bytes of results that wait to be reused."""
    return sum(block.size for block in _idle_results.copy())


class _Lease(weakref.ref[Array]):
    """A reference to the array through which a result uses `block`."""

    __slots__ = ("block",)
    __hash__ = object.__hash__

    block: Array

    def end(self, leases: set[_Lease] = _leases, idle: deque[Array] = _idle_results) -> None:
        """Takes the block back. The defaults outlive this module's globals at the exit."""
        leases.discard(self)
        idle.append(self.block)


def _lease(shape: Sequence[int], dtype: DType, nbytes: int) -> Array:
    block = _result_block(nbytes)
    # Its base is no array, so it becomes the base of every view, and dies with the last of them.
    elements = np.frombuffer(block.data, dtype.dtype)
    lease = _Lease(elements, _Lease.end)
    lease.block = block
    _leases.add(lease)
    return elements.reshape(shape)


def _result_block(nbytes: int) -> Array:
    for _ in range(len(_idle_results)):
        try:
            block = _idle_results.pop()
        except IndexError:
            break
        if block.size == nbytes:
            return block
        _idle_results.appendleft(block)
    return allocate_block(nbytes, "a result")


#: All programs share the idle arenas, up to this many bytes. A larger arena is freed after its run.
MOST_IDLE_BYTES = 512 << 20


class Arena(NamedTuple):
    """The working memory of one run at a time, and its address."""

    block: Array
    start: int


_idle_arenas: deque[Arena] = deque()


def take_arena(nbytes: int) -> Arena | None:
    """The arena that was used last. If it is too small it is freed, to make way for a new one."""
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        return None
    return arena if arena.block.size >= nbytes else None


def return_arena(arena: Arena) -> None:
    """Keeps `arena` for a later run, in place of older ones if that would pass the bound."""
    if arena.block.size <= MOST_IDLE_BYTES:
        _idle_arenas.append(arena)
    while len(_idle_arenas) > 1 and idle_arena_bytes() > MOST_IDLE_BYTES:
        with suppress(IndexError):
            _idle_arenas.popleft()


def idle_arena_bytes() -> int:
    return sum(arena.block.size for arena in _idle_arenas.copy())


def free_arenas() -> None:
    _idle_arenas.clear()
