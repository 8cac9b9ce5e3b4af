"""One native call of a program: its context, its arena, and its callbacks into Python."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from threading import get_ident
from typing import Any

from stagec.ir.dtypes import Array
from stagec.runtime.arrays import recycling
from stagec.runtime.arrays.memory import DATA_FIELD, PAGE, address_of, allocate_block, check_room
from stagec.runtime.arrays.recycling import Arena
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.thread_pool import ThreadPool, current_pool
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.program import STOPPED, Context, Linkage, Plan

#: What native code calls back: `work(number, addresses)`. The addresses are 64-bit words.
Work = Callable[[int, Any], object]

_FAILED_CHECK = int(Context.FAILED_CHECK)
#: A workspace keeps an arena of up to this size, since borrowing one would slow a small run.
_MOST_OWN_BYTES = 128 << 10
#: A core that strides to the end of its scratch memory prefetches far beyond it, and would take the
#: next thread's lines. So parts of more than a page lie this far apart, in memory that is not used.
_SCRATCH_GAP = 128 << 10


def pack_arguments(arrays: Sequence[Array]) -> bytes:
    """What host code takes for these parameters and results, which the caller keeps alive."""
    return struct.pack(f"{len(arrays)}P", *[id(array) + DATA_FIELD for array in arrays])


class Workspace:
    """The context of one run at a time, and its arena if that is small."""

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
        self._may_fail = self._calls_back or bool(linkage.checks)
        #: The values of the running plan's dims.
        self._values: dict[str, int] = {}
        self._failures: list[BaseException] = []
        self._callbacks: dict[Context, Callback] = {}
        self._is_on_main: bool | None = None
        self._own: Arena | None = None
        #: The bytes that each run borrows from the shared arenas, and the present arena's address.
        self._borrowed_bytes = self._start = 0
        self._plan: Plan | None = None
        self._pool: ThreadPool | None = None

    def run(self, plan: Plan, arguments: bytes) -> None:
        pool = None if self._pool_code is None else current_pool(self._pool_code)
        if plan is not self._plan or pool is not self._pool:
            self._switch_to(plan, pool)
        if self._calls_back and (get_ident() == _main_thread) is not self._is_on_main:
            self._install_callbacks()
        if nbytes := self._borrowed_bytes:
            arena = recycling.take_arena(nbytes) or _new_arena(nbytes, plan)
            try:
                if arena.start != self._start:
                    self._use_arena(plan, arena)
                self._entry(self._address, arguments)
            finally:
                recycling.return_arena(arena)
        else:
            self._entry(self._address, arguments)
        if self._may_fail and (failed := self._context[_FAILED_CHECK]):
            if failed == STOPPED:
                # A second signal may have ended a callback's generator, so all are made anew.
                self._callbacks, self._is_on_main = {}, None
                raise self._failures.pop()
            self._checks[failed - 1].enforce(plan.values, self._context[Context.BAD_INDEX])

    def stand_ready(self, plan: Plan) -> tuple[int, int] | None:
        """The addresses of the entry and of a context with which native code may run `plan` alone.

        There are none if each run needs Python: to find the pool or an arena, or to be called back.
        """
        is_small = plan.arena_bytes + plan.scratch_bytes <= _MOST_OWN_BYTES
        if self._pool_code is not None or self._calls_back or not is_small:
            return None
        self._switch_to(plan, None)
        return self._code.library.address(self._code.symbols[plan.frame]), self._address

    def run_observed(self, plan: Plan, arguments: bytes, observer: Work) -> None:
        """Calls `observer` before each kernel with its number, and after it with -1."""
        callback = Callback(observer, self._context, self._failures)
        try:
            self._context[Context.OBSERVER], self._may_fail = callback.address, True
            self.run(plan, arguments)
        finally:
            self._context[Context.OBSERVER] = 0

    def _install_callbacks(self) -> None:
        """Only the main thread polls. Others have no signals, and may outlive the interpreter."""
        self._is_on_main = None
        is_main = get_ident() == _main_thread
        context = self._context
        context[Context.POLL] = self._callback(Context.POLL, handle_signals) if is_main else 0
        if self._host is not None:
            work = partial(_call_host, self._host, self._values, context)
            context[Context.HOST] = self._callback(Context.HOST, work)
        self._is_on_main = is_main

    def _callback(self, word: Context, work: Work) -> int:
        if word not in self._callbacks:
            self._callbacks[word] = Callback(work, self._context, self._failures)
        return self._callbacks[word].address

    def _switch_to(self, plan: Plan, pool: ThreadPool | None) -> None:
        """Fills the context for another plan or pool. An interrupt leaves it to be done again."""
        self._plan = None
        self._entry = self._code.entries[plan.frame]
        threads = pool.threads if pool else 1
        stride = plan.scratch_bytes + (_SCRATCH_GAP if plan.scratch_bytes > PAGE else 0)
        needed = plan.arena_bytes + plan.scratch_bytes + stride * (threads - 1)
        self._borrowed_bytes = needed if needed > _MOST_OWN_BYTES else 0
        self._start = 0
        if not self._borrowed_bytes:
            if self._own is None or self._own.block.size < needed:
                self._own = _new_arena(needed, plan)
            self._use_arena(plan, self._own)
        context = self._context
        context[Context.POOL_ENTRY] = pool.entry if pool else 0
        context[Context.POOL_STATE] = pool.state if pool else 0
        context[Context.SCRATCH_STRIDE] = stride
        context[Context.THREADS] = threads
        context[Context.SIZES] = address_of(plan.sizes)
        self._values.update(plan.values)
        self._plan, self._pool = plan, pool

    def _use_arena(self, plan: Plan, arena: Arena) -> None:
        self._start = 0  # So it is placed again if an interrupt comes in between.
        self._context[Context.ARENA] = arena.start
        self._context[Context.SCRATCH] = arena.start + plan.arena_bytes
        self._start = arena.start


def _new_arena(nbytes: int, plan: Plan) -> Arena:
    # The system does not count the results yet, since nothing has touched their pages.
    check_room(nbytes + plan.result_bytes, "the working memory and the results of a run")
    block = allocate_block(nbytes, "the working memory of a run")
    return Arena(block, address_of(block))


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


class _Arguments(ctypes.Structure):
    """Two arguments as the one that `send` takes. Both are passed in the same two registers."""

    _fields_ = (("number", ctypes.c_int64), ("addresses", ctypes.POINTER(ctypes.c_int64)))


_FUNCTION = ctypes.CFUNCTYPE(None, _Arguments)


class Callback:
    """`work` as a native function. Its `address` is valid for as long as this object lives.

    A signal that came during a kernel is handled as soon as Python code runs again. In a plain
    function that is before its `try`, and ctypes would print the `KeyboardInterrupt` and drop it.
    A generator resumes inside its `try`.
    """

    def __init__(self, work: Work, context: Any, failures: list[BaseException]) -> None:
        failures.clear()  # A second signal may have kept an earlier run from raising its own.
        server = _serve(work, context, failures)
        next(server)
        if failures:  # The signal came just now.
            raise failures.pop()
        self._function = _FUNCTION(server.send)
        self.address = ctypes.c_size_t.from_address(ctypes.addressof(self._function)).value


def _serve(work: Work, context: Any, failures: list[BaseException]) -> Generator[None, Any, None]:
    while True:
        try:
            while True:
                arguments = yield
                work(arguments.number, arguments.addresses)
        except GeneratorExit:
            return
        except BaseException as error:
            context[Context.FAILED_CHECK], failures[:] = STOPPED, [error]


def handle_signals(number: int, addresses: Any) -> None:
    """Runs the handlers of the signals that have come, and raises what they raise."""
    ctypes.pythonapi.PyErr_CheckSignals()
