"""The process's pool of worker threads. Its code is `lowering/cpu/thread_pool.mlir`."""

from __future__ import annotations

import ctypes
import os
import signal
import weakref
from ctypes import CFUNCTYPE, c_int32, c_int64, c_size_t, c_void_p
from functools import cache

from stagec.errors import OutOfMemoryError
from stagec.runtime.cpu.machine_code import Library
from stagec.support import config

#: The state of a pool begins at a multiple of this.
POOL_ALIGNMENT = 128

# A pool's memory is not Python's: that is freed at exit, while workers may still be spinning.
_libc = ctypes.CDLL(None)
_calloc = CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("calloc", _libc))
_free = CFUNCTYPE(None, c_void_p)(("free", _libc))


class _Routines:
    """The pool's native functions."""

    def __init__(self, code: bytes) -> None:
        names = ["stagec_parallel", "stagec_pool_size", "stagec_pool_open", "stagec_pool_close"]
        self._library = Library(code, names)
        self.parallel, size, open_pool, close_pool = map(self._library.address, names)
        self.size = CFUNCTYPE(c_int64, c_int64)(size)
        self.open = CFUNCTYPE(None, c_void_p, c_int64, c_int32)(open_pool)
        self.close = CFUNCTYPE(None, c_void_p)(close_pool)


_link = cache(_Routines)


class ThreadPool:
    """`threads - 1` workers, which start at the first launch and end when this object is dropped.

    `entry` is the address of

        void stagec_parallel(ptr state, ptr kernel, ptr arguments, i64 tasks,
                             ptr scratch, i64 scratch_stride)

    It calls `kernel(arguments, task, scratch + worker * scratch_stride)` for each task. The caller
    is worker 0, and works alone if another launch holds the pool. Keep a reference to the pool for
    as long as native code uses its `state`.
    """

    def __init__(self, code: bytes, threads: int) -> None:
        routines = _link(code)
        memory: int | None = _calloc(routines.size(threads) + POOL_ALIGNMENT, 1)
        if memory is None:
            raise OutOfMemoryError(f"a pool of {threads} threads cannot be allocated")
        self.threads = threads
        self.entry = routines.parallel
        self.state = memory + -memory % POOL_ALIGNMENT
        routines.open(self.state, threads, signal.SIG_SETMASK)
        weakref.finalize(self, _retire, routines, self.state, memory, os.getpid()).atexit = False


def _retire(routines: _Routines, state: int, memory: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of the workers, and maybe a locked mutex.
        routines.close(state)
    _free(memory)


#: The latest pools, by their threads. Callers with counts of their own may take turns.
_pools: dict[int, ThreadPool] = {}
_POOLS_KEPT = 4


def current_pool(code: bytes) -> ThreadPool:
    """The pool for a run that starts now. `code` is from `lowering.cpu.compile_thread_pool`.

    A pool that is dropped here lives until the last run on it has returned, as does a spare one
    that is made when two threads race.
    """
    threads = config.threads_for_a_run()
    pool = _pools.get(threads)
    if pool is None:
        if len(_pools) >= _POOLS_KEPT:
            _pools.clear()
        pool = _pools[threads] = ThreadPool(code, threads)
    return pool


os.register_at_fork(after_in_child=_pools.clear)
