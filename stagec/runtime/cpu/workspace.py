"""What native code needs for a run: its context, its arena, the pool, and callbacks into Python."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from stagec.errors import InternalError, OutOfMemoryError, ShapeError
from stagec.ir.dtypes import Array
from stagec.runtime.arrays import recycling
from stagec.runtime.arrays.memory import DATA_FIELD, PAGE, address_of, allocate_block, check_room
from stagec.runtime.arrays.recycling import Arena
from stagec.runtime.cpu.callbacks import Callback, Work, handle_signals
from stagec.runtime.cpu.interface import SCRATCH_GAP, Context, Failure
from stagec.runtime.cpu.machine_code import Entry, MachineCode
from stagec.runtime.cpu.thread_pool import ThreadPool, current_pool
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.program import Linkage, Plan

if TYPE_CHECKING:
    from stagec.runtime.profile import Recorder

_FAILED_CHECK = int(Context.FAILED_CHECK)
#: A workspace keeps an arena of up to this size, since borrowing one would slow a small run.
_MOST_OWN_BYTES = 128 << 10
_LATE_VALUE = "a value whose size depends on data"


def pack_arguments(arrays: Sequence[Array]) -> bytes:
    """What a recipe takes for these parameters and results, which the caller keeps alive."""
    return struct.pack(f"{len(arrays)}P", *[id(array) + DATA_FIELD for array in arrays])


class Workspace:
    """The context of one run at a time, and its arena if that is small.

    An interrupt may come between any two lines here. So the attribute that says that something is
    done is cleared before that work, and set after it.
    """

    def __init__(
        self,
        linkage: Linkage,
        code: MachineCode,
        weight_table: int = 0,
        host: HostReferences | None = None,
    ) -> None:
        self._code, self._pool_code, self._checks = code, code.pool, linkage.checks
        self._context = (ctypes.c_int64 * len(Context))()
        self._context[Context.WEIGHTS] = weight_table
        self._address = ctypes.addressof(self._context)
        self._host = host
        self._calls_back = linkage.polls or host is not None
        self._planned_values: dict[str, int] = {}
        #: The present values of the dims.
        self._values: Mapping[str, int] = self._planned_values
        self._failures: list[BaseException] = []
        self._callbacks: dict[Context, Callback] = {}
        self._is_on_main: bool | None = None
        #: The bytes of a run's arena, of each thread's scratch memory, and of its results.
        self._needs = 0, 0, 0
        #: Whether the context has been filled for those needs, and for this pool.
        self._is_filled = False
        self._pool: ThreadPool | None = None
        self._own: Arena | None = None
        self._borrowed: Arena | None = None
        #: The bytes that each run borrows from the shared arenas, and the present arena's address.
        self._borrowed_bytes = self._start = 0

    def run(self, plan: Plan, arguments: bytes) -> None:
        """Runs a function that Python has laid out, on what `pack_arguments` gave."""
        self._planned_values.update(plan.values)
        self._context[Context.SIZES] = address_of(plan.sizes)
        self._is_filled, self._needs = False, (plan.arena_bytes, plan.scratch_bytes, 0)
        self._enter(self._code.entries[plan.frame], arguments)

    def _enter(self, entry: Entry, arguments: int | bytes) -> None:
        self.begin()
        entry(self._address, arguments, 1)
        self.end()

    def begin(self) -> bool:
        """Gets ready for a run on this thread. Says whether a run that succeeds needs `end`."""
        pool = None if self._pool_code is None else current_pool(self._pool_code)
        if pool is not self._pool or not self._is_filled:
            self._fill(pool)
        if self._calls_back and (get_ident() == _main_thread) is not self._is_on_main:
            self._install_callbacks()
        if not (nbytes := self._borrowed_bytes):
            return False
        self._borrowed = arena = recycling.take_arena(nbytes) or self._new_arena(nbytes)
        if arena.start != self._start:
            self._use_arena(arena)
        return True

    def end(self) -> None:
        """Gives back what the run has borrowed, and raises its error, if any."""
        arena, self._borrowed = self._borrowed, None
        if arena is not None:
            recycling.return_arena(arena)
        if failed := self._context[_FAILED_CHECK]:
            self._raise(failed, self._context[Context.BAD_INDEX])

    @contextmanager
    def observed_by(self, recorder: Recorder | None) -> Iterator[None]:
        """Has the runs in this block tell `recorder` when each launch begins and ends."""
        if recorder is None:
            yield
            return

        def observe(number: int, words: Any) -> None:
            recorder.values = self._values
            recorder.observe(number, words)

        callback = Callback(observe, self._context, self._failures)
        try:
            self._context[Context.OBSERVER] = callback.address
            yield
        finally:
            self._context[Context.OBSERVER] = 0

    def _raise(self, failed: int, number: int) -> None:
        match failed:
            case Failure.STOPPED:
                # A second signal may have ended a callback's generator, so all are made anew.
                self._callbacks, self._is_on_main = {}, None
                raise self._failures.pop()
            case Failure.BAD_ARGUMENT:
                raise ShapeError(f"argument {number} does not have the type that was staged")
            case Failure.OVERFLOW:
                raise OutOfMemoryError("a size is too large: it overflows 64 bits")
            case Failure.ZERO_DIVISOR:
                raise ShapeError("a size is divided by zero")
            case Failure.NO_MEMORY:
                raise OutOfMemoryError(
                    f"there is no memory for {_LATE_VALUE}: it takes {number:,} bytes"
                )
            case _ if failed > 0:
                self._checks[failed - 1].enforce(self._values, number)
        raise InternalError(f"a run has failed with the code {failed}, for no reason that is known")

    def _install_callbacks(self) -> None:
        """Only the main thread polls. Others have no signals, and may outlive the interpreter."""
        self._is_on_main = None
        is_main = get_ident() == _main_thread
        context = self._context
        context[Context.POLL] = self._callback(Context.POLL, handle_signals) if is_main else 0
        context[Context.ROOM] = self._callback(Context.ROOM, partial(_check_room, context))
        if self._host is not None:
            work = partial(_call_host, self._host, self._values, context)
            context[Context.HOST] = self._callback(Context.HOST, work)
        self._is_on_main = is_main

    def _callback(self, word: Context, work: Work) -> int:
        if word not in self._callbacks:
            self._callbacks[word] = Callback(work, self._context, self._failures)
        return self._callbacks[word].address

    def _fill(self, pool: ThreadPool | None) -> None:
        self._is_filled = False
        arena_bytes, scratch_bytes, _ = self._needs
        threads = pool.threads if pool else 1
        stride = scratch_bytes + (SCRATCH_GAP if scratch_bytes > PAGE else 0)
        needed = arena_bytes + scratch_bytes + stride * (threads - 1)
        self._borrowed_bytes = needed if needed > _MOST_OWN_BYTES else 0
        self._start = 0
        context = self._context
        context[Context.POOL_ENTRY] = pool.entry if pool else 0
        context[Context.POOL_STATE] = pool.state if pool else 0
        context[Context.SCRATCH_STRIDE] = stride
        context[Context.THREADS] = threads
        if not self._borrowed_bytes:
            if self._own is None or self._own.block.size < needed:
                self._own = self._new_arena(needed)
            self._use_arena(self._own)
        self._pool, self._is_filled = pool, True

    def _use_arena(self, arena: Arena) -> None:
        self._start = 0
        self._context[Context.SCRATCH] = arena.start + self._needs[0]
        self._context[Context.ARENA] = arena.start
        self._start = arena.start

    def _new_arena(self, nbytes: int) -> Arena:
        # The system does not count the results yet, since nothing has touched their pages.
        check_room(nbytes + self._needs[2], "the working memory and the results of a run")
        block = allocate_block(nbytes, "the working memory of a run")
        return Arena(block, address_of(block))


def _check_room(context: Any, nbytes: int, addresses: Any) -> None:
    try:
        check_room(nbytes, _LATE_VALUE)
    except OutOfMemoryError:
        context[_FAILED_CHECK], context[Context.BAD_INDEX] = Failure.NO_MEMORY, nbytes


def _call_host(
    host: HostReferences, values: Mapping[str, int], context: Any, number: int, addresses: Any
) -> None:
    host.run(number, values, addresses, ctypes.memmove, ctypes.memmove)
    context[_FAILED_CHECK] = 0


#: The one thread on which Python runs signal handlers.
_main_thread = threading.main_thread().ident


def _note_main_thread() -> None:
    global _main_thread
    _main_thread = get_ident()


os.register_at_fork(after_in_child=_note_main_thread)
