"""Gives a driver's objects back after their owner is dropped.

That waits for our next work, since an owner may go while a graph is being captured, and CUDA then
forbids destroying anything.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import Handle

_dropped: list[tuple[Callable[[Handle], None], Handle]] = []


def release_with(owner: object, release: Callable[[Handle], None], handle: Handle) -> None:
    """Has `release_dropped` call `release(handle)` once `owner` is gone."""
    weakref.finalize(owner, _dropped.append, (release, handle)).atexit = False


def release_dropped() -> None:
    while _dropped:
        # Another thread may take the last. A release fails only once the context is lost: its
        # objects went with it, and calls report that.
        with suppress(IndexError, DeviceError):
            release, handle = _dropped.pop()
            release(handle)
