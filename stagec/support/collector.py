"""Keeps Python's cycle collector from running in the middle of a compile."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compile makes many small objects, which would set off walks over all of the process's."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A child that is forked during another thread's compile never gets to the end of that compile.
os.register_at_fork(after_in_child=_resume)
