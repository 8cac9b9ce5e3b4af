"""Holds Ctrl-C back during work that could not be taken up again."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A SIGINT that comes in the block is handled at its end."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    held: list[FrameType | None] = []
    try:
        _handle_with(lambda _, frame: held.append(frame))
        yield
    finally:
        _handle_with(handler)
        if held:
            handler(signal.SIGINT, held.pop())


def _handle_with(handler: Callable[[int, FrameType | None], object]) -> None:
    """Only the main thread has signals. In an embedded Python, `threading` may not know which."""
    with suppress(ValueError):
        signal.signal(signal.SIGINT, handler)
