"""One line on a terminal that says what a long compile or binding is doing."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stagec.support.process import lock_freed_by_fork

#: The seconds for which work stays silent, and those between two updates of the line.
DELAY = 1.0
_INTERVAL = 0.1

#: Held by the display that has the line. Others wait for their turn.
_line = lock_freed_by_fork()


@contextmanager
def showing_progress(describe: Callable[[], str]) -> Iterator[None]:
    """Shows `describe()` on stderr while the block runs, if that is a terminal and it takes long.

    A thread draws the line, so that it appears during a native call too. It ends with the block.
    """
    terminal = _terminal()
    if terminal is None:
        yield
        return
    finished = threading.Event()
    display = threading.Thread(
        target=_display, args=(terminal, describe, finished), name="stagec-progress", daemon=True
    )
    try:
        with suppress(RuntimeError):  # Work goes on unseen in a process that can start no thread.
            display.start()
        yield
    finally:
        finished.set()
        if display.is_alive():
            display.join()


def _terminal() -> int | None:
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):
        return None


def _display(terminal: int, describe: Callable[[], str], finished: threading.Event) -> None:
    started = time.monotonic()
    if finished.wait(DELAY):
        return
    while not _line.acquire(blocking=False):
        if finished.wait(_INTERVAL):
            return
    width = 0
    try:
        # Writing past `sys.stderr` leaves none of its locks taken in a child that is forked now.
        with suppress(OSError):
            while not finished.is_set():
                seconds = time.monotonic() - started
                text = _fitted(f"stagec: {describe()} ({seconds:.0f} s)", terminal)
                os.write(terminal, b"\r" + text.ljust(width))
                width = len(text)
                finished.wait(_INTERVAL)
            os.write(terminal, b"\r" + b" " * width + b"\r")
    finally:
        _line.release()


def _fitted(text: str, terminal: int) -> bytes:
    """`text` without control characters, and short enough not to wrap."""
    columns = os.get_terminal_size(terminal).columns or 80
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    return printable.encode("ascii", "replace")[: columns - 1]
