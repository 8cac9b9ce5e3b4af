"""Lets the child of a fork go on, whatever the other threads of its parent were doing."""

from __future__ import annotations

import atexit
import gc
import logging  # noqa: F401  Its lock, which imports take, is then seized only after `_prepare`.
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

#: An import that takes more seconds than this is waiting for the thread that forks.
_FORK_PATIENCE = 30


class ForkFreedLock:
    """A reentrant lock. Its slots hold the methods of a plain one, which a child can replace.

    So `with` does not keep this object alive: its user must.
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

_freed: weakref.WeakSet[ForkFreedLock] = weakref.WeakSet()
_awaited: list[threading.RLock] = []
_seized = threading.local()


def lock_freed_by_fork() -> ForkFreedLock:
    """A lock that a child finds free, for work that it can begin again."""
    lock = ForkFreedLock()
    _freed.add(lock)
    return lock


def fork_waits_for(lock: threading.RLock) -> None:
    """Has each fork wait for `lock`, which guards work that must not be copied half done."""
    _awaited.append(lock)


def _prepare() -> None:
    deadline = time.monotonic() + _FORK_PATIENCE
    locks = _seized.locks = []
    while True:
        wanted = [*_awaited, importing.gate]
        for lock in wanted:
            lock.acquire()
            locks.append(lock)
        # An import may need those locks, and may have added one.
        is_quiet = not importing.has_other_thread() and wanted[:-1] == _awaited
        if is_quiet or time.monotonic() >= deadline:
            return
        _release()
        time.sleep(0.005)


def _release() -> None:
    locks = getattr(_seized, "locks", [])
    while locks:
        locks.pop().release()


def _go_on_alone() -> None:
    _release()
    importing.forget_other_threads()
    for lock in _freed:
        if lock.acquire(blocking=False):  # It is free, or this thread will still release it.
            lock.release()
        else:
            lock.renew()


os.register_at_fork(before=_prepare, after_in_parent=_release, after_in_child=_go_on_alone)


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


#: A block that takes more seconds than this is left to its fate.
_EXIT_PATIENCE = 30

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
    _is_exiting, deadline = True, time.monotonic() + _EXIT_PATIENCE
    while _blocks and time.monotonic() < deadline:
        time.sleep(0.001)


atexit.register(_wait_for_blocks)
os.register_at_fork(after_in_child=_blocks.clear)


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
