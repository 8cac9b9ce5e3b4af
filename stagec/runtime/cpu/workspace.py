"""One native call: its plan, its arena and its context."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from stagec.ir.dtypes import Array, DType
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.thread_pool import ThreadPool, current_pool
from stagec.runtime.memory import DATA_FIELD, address_of, allocate_block
from stagec.runtime.program import Context, Linkage

if TYPE_CHECKING:
    from stagec.runtime.host_calls import HostReferences

#: `observer(launch, arguments)` is called before a kernel with its number, and after it with -1.
Observer = Callable[[int, int], None]
_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)


class Plan(NamedTuple):
    """Everything about a run of one function that follows from the sizes of its arguments."""

    frame: int
    values: Mapping[str, int]
    sizes: Array
    arena_bytes: int
    scratch_bytes: int
    results: tuple[tuple[tuple[int, ...], DType], ...]


def pack_arguments(arrays: Sequence[Array]) -> bytes:
    """What host code takes for these parameters and results, which the caller keeps alive."""
    return struct.pack(f"{len(arrays)}P", *[id(array) + DATA_FIELD for array in arrays])


class Workspace:
    """The arena and the context of one run at a time."""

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
        self._callback = None if host is None else host.callback_for(self._context)
        self._memory: Array | None = None
        self._plan: Plan | None = None
        self._pool: ThreadPool | None = None

    def run(self, plan: Plan, arguments: bytes) -> None:
        pool = None if self._pool_code is None else current_pool(self._pool_code)
        if plan is not self._plan or pool is not self._pool:
            self._arrange(plan, pool)
        self._entry(self._address, arguments)
        if self._checks and (failed := self._context[Context.FAILED_CHECK]):
            if self._callback is not None:
                self._callback.raise_failure()
            self._checks[failed - 1].enforce(plan.values, self._context[Context.BAD_INDEX])

    def _arrange(self, plan: Plan, pool: ThreadPool | None) -> None:
        self._plan = None
        self._entry = self._code.entry(plan.frame)
        needed = plan.arena_bytes + plan.scratch_bytes * (pool.threads if pool else 1)
        if self._memory is None or self._memory.size < needed:
            self._memory = None  # The old arena goes first, so that both never count at once.
            self._memory = allocate_block(needed, "the working memory of a run")
        context, start = self._context, address_of(self._memory)
        context[Context.POOL_ENTRY] = pool.entry if pool else 0
        context[Context.POOL_STATE] = pool.state if pool else 0
        context[Context.ARENA] = start
        context[Context.SCRATCH] = start + plan.arena_bytes
        context[Context.SCRATCH_STRIDE] = plan.scratch_bytes
        context[Context.SIZES] = address_of(plan.sizes)
        if self._callback is not None:
            self._callback.expect(plan.values)
        self._plan, self._pool = plan, pool

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        callback = _OBSERVER(observer)
        self._context[Context.OBSERVER] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        try:
            yield
        finally:
            self._context[Context.OBSERVER] = 0
