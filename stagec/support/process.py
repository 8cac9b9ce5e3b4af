"""Copes with forks, Ctrl-C and the process's exit, and pauses the cycle collector.

The child of a fork has only the forking thread, so whatever the others were doing stays half done.
A fork therefore waits for work that cannot be repeated, and the child frees the locks of the rest.
"""

from __future__ import annotations

import atexit
import gc
import logging  # noqa: F401  Imports take its lock, so its fork hook must run after ours.
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

#: How long a fork or the exit waits for another thread, which may in turn be waiting for it.
_TIMEOUT_SECONDS = 30

# Forks


class ForkFreedLock:
    """A reentrant lock whose slots hold the methods of a plain one, so a child can replace that.

    `with` holds only those methods, so the user must keep this object alive.
    """

    __slots__ = ("__enter__", "__exit__", "__weakref__", "acquire", "release")

    __enter__: Any
    __exit__: Any

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        lock = threading.RLock()
        self.acquire, self.release = lock.acquire, lock.release
        self.__enter__, self.__exit__ = lock.__enter__, lock.__exit__


class _Imports:
    """The threads that are in an import. They never wait for each other here, only for a fork."""

    def __init__(self) -> None:
        self.gate = threading.RLock()
        self._threads: list[int] = []

    def __enter__(self) -> None:
        with self.gate:
            self._threads.append(threading.get_ident())

    def __exit__(self, *error: object) -> None:
        self._threads.remove(threading.get_ident())

    def has_other_thread(self) -> bool:
        return bool(set(self._threads) - {threading.get_ident()})

    def forget_other_threads(self) -> None:
        self._threads = [thread for thread in self._threads if thread == threading.get_ident()]


#: Goes around each import in a function. A fork waits for it, since a child would wait for ever for
#: a module that another thread had half imported.
importing = _Imports()
#: Goes around other work that a fork must wait for, and that several threads may do at once.
delaying_fork = importing

_freed: weakref.WeakSet[ForkFreedLock] = weakref.WeakSet()
_awaited: list[threading.RLock] = []
_held = threading.local()


def lock_freed_by_fork() -> ForkFreedLock:
    """A lock that is free in a forked child, for work that the child can simply start again."""
    lock = ForkFreedLock()
    _freed.add(lock)
    return lock


def fork_waits_for(lock: threading.RLock) -> None:
    """Has each fork wait for `lock`, which guards work that must not be copied half done."""
    _awaited.append(lock)


def _before_fork() -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    locks = _held.locks = []
    while True:
        wanted = [*_awaited, importing.gate]
        for lock in wanted:
            lock.acquire()
            locks.append(lock)
        # An import may need those locks, and may have added one.
        is_quiet = not importing.has_other_thread() and wanted[:-1] == _awaited
        if is_quiet or time.monotonic() >= deadline:
            return
        _release_held()
        time.sleep(0.005)


def _release_held() -> None:
    locks = getattr(_held, "locks", [])
    while locks:
        locks.pop().release()


def _after_fork_in_child() -> None:
    _release_held()
    importing.forget_other_threads()
    for lock in _freed:
        if lock.acquire(blocking=False):  # It is free, or this thread will still release it.
            lock.release()
        else:
            lock.renew()


os.register_at_fork(
    before=_before_fork, after_in_parent=_release_held, after_in_child=_after_fork_in_child
)


# Ctrl-C


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end of the block, for work that must not be left half done."""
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


# The exit

_is_exiting = False
_delays: set[object] = set()


@contextmanager
def delaying_exit() -> Iterator[None]:
    """Has the exit wait for a daemon thread in the block. One that comes too late ends silently.

    Python kills a daemon thread wherever it is, and inside MLIR's bindings that aborts the process.
    """
    thread = threading.current_thread()
    if not thread.daemon or thread is threading.main_thread():
        yield
        return
    _delays.add(delay := object())
    try:
        if _is_exiting:
            raise SystemExit
        yield
    finally:
        _delays.discard(delay)


def _wait_for_daemons() -> None:
    global _is_exiting
    _is_exiting, deadline = True, time.monotonic() + _TIMEOUT_SECONDS
    while _delays and time.monotonic() < deadline:
        time.sleep(0.001)


# This is registered by `import stagec`, so it runs after the exit handlers of the user's program.
atexit.register(_wait_for_daemons)
os.register_at_fork(after_in_child=_delays.clear)


# The cycle collector

_is_collector_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector. Making many small objects would have it walk the whole heap often."""
    global _is_collector_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_collector_paused = True
        gc.disable()
        yield
    finally:
        _resume_collector()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """For a large import. Its objects join the oldest generation, and no collection visits them."""
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # The program's own frozen objects must stay so.
            gc.freeze()
            gc.unfreeze()


def _resume_collector() -> None:
    global _is_collector_paused
    if _is_collector_paused:
        _is_collector_paused = False
        gc.enable()


# A child that is forked during another thread's compile never gets to the end of that compile.
os.register_at_fork(after_in_child=_resume_collector)
