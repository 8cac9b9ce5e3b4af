"""The large arenas that no run is using, which all programs share.

A run takes one and gives it back, so there are only as many as runs that went on at once. Each step
on the queue is atomic, so neither threads nor forks need a lock.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from stagec.ir.dtypes import Array

#: No more bytes than this wait to be reused. A larger arena is freed after its run.
MOST_IDLE_BYTES = 512 << 20


class Arena(NamedTuple):
    """The working memory of one run at a time, and its address."""

    block: Array
    start: int


_idle: deque[Arena] = deque()


def take(nbytes: int) -> Arena | None:
    """The arena that was used last. If it is too small it is freed, to make way for a new one."""
    try:
        arena = _idle.pop()
    except IndexError:
        return None
    return arena if arena.block.size >= nbytes else None


def give_back(arena: Arena) -> None:
    """Keeps `arena` for a later run, in place of older ones if that would pass the bound."""
    if arena.block.size <= MOST_IDLE_BYTES:
        _idle.append(arena)
    while len(_idle) > 1 and idle_bytes() > MOST_IDLE_BYTES:
        with suppress(IndexError):
            _idle.popleft()


def idle_bytes() -> int:
    return sum(arena.block.size for arena in _idle.copy())


def clear() -> None:
    _idle.clear()
