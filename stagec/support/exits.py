"""Gets daemon threads out of MLIR and LLVM before the interpreter ends.

Python kills such a thread wherever it is, and under MLIR's bindings that aborts the process.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: A block that takes more seconds than this is left to its fate.
_PATIENCE = 30

_is_exiting = False
_blocks: set[object] = set()


@contextmanager
def delaying_exit() -> Iterator[None]:
    """Has the exit wait for a daemon thread in the block. One that comes too late ends silently."""
    thread = threading.current_thread()
    if not thread.daemon or thread is threading.main_thread():
        yield
        return
    _blocks.add(block := object())
    try:
        if _is_exiting:
            raise SystemExit
        yield
    finally:
        _blocks.discard(block)


def _wait_for_blocks() -> None:
    global _is_exiting
    _is_exiting, deadline = True, time.monotonic() + _PATIENCE
    while _blocks and time.monotonic() < deadline:
        time.sleep(0.001)


atexit.register(_wait_for_blocks)
os.register_at_fork(after_in_child=_blocks.clear)
