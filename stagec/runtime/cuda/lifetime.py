"""Gives a driver's objects back when their owner is dropped."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import Handle


def release_with(owner: object, release: Callable[[Handle], None], handle: Handle) -> None:
    """Calls `release(handle)` when `owner` goes, unless the whole process is ending."""
    weakref.finalize(owner, _release, release, handle).atexit = False


def _release(release: Callable[[Handle], None], handle: Handle) -> None:
    # This fails only once the context is lost. Its objects went with it, and calls report that.
    with suppress(DeviceError):
        release(handle)
