"""Lets the child of a fork go on, whatever the other threads of its parent were doing."""

from __future__ import annotations

import _imp
import logging  # noqa: F401  Its lock, which imports take, is then seized only after `_prepare`.
import os
import threading
import time
import weakref
from importlib import _bootstrap
from typing import Any

#: The packages that are imported on first use, and so by any thread.
_LAZY_PACKAGES = ("stagec", "importlib", "llvmlite", "mlir", "networkx", "numpy")
#: An import that takes more seconds than this is waiting for the thread that forks.
_PATIENCE = 30

_freed: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[Any] = []
_seized = threading.local()


def lock_freed_by_fork() -> threading.RLock:
    """A lock that a child finds free, for work that it can begin again."""
    lock = threading.RLock()
    _freed.add(lock)
    return lock


def fork_waits_for(lock: threading.RLock) -> None:
    """Has each fork wait for `lock`, which guards work that must not be copied half done."""
    _awaited.append(lock)


def _module_locks() -> dict[str, Any]:
    """Python has no public way to tell what is being imported. Only such modules have a lock."""
    references = _bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    ours = [name for name in references if name.partition(".")[0] in _LAZY_PACKAGES]
    return {name: lock for name in ours if (lock := references[name]()) is not None}


def _is_another_thread_importing() -> bool:
    return any(lock.owner not in (None, threading.get_ident()) for lock in _module_locks().values())


def _prepare() -> None:
    """A child would wait for ever for a module that another thread had half imported."""
    deadline = time.monotonic() + _PATIENCE
    releases = _seized.releases = []
    while True:
        while _is_another_thread_importing() and time.monotonic() < deadline:
            time.sleep(0.005)
        for lock in _awaited:
            lock.acquire()
            releases.append(lock.release)
        _imp.acquire_lock()  # No import begins from here on.
        releases.append(_imp.release_lock)
        if not _is_another_thread_importing() or time.monotonic() >= deadline:
            return
        _release()


def _release() -> None:
    releases = getattr(_seized, "releases", [])
    while releases:
        releases.pop()()


def _go_on_alone() -> None:
    _release()
    for name in _module_locks():  # Another thread may have been about to take it.
        _bootstrap._module_locks.pop(name, None)  # type: ignore[attr-defined]
    for lock in _freed:
        if lock.acquire(blocking=False):  # It is free, or this thread will still release it.
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(before=_prepare, after_in_parent=_release, after_in_child=_go_on_alone)
