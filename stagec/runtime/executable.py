"""Machine code, and the runs of it with one set of weights."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stagec.errors import OutOfMemoryError
from stagec.ir import dims
from stagec.ir.dtypes import Array, DType
from stagec.ir.types import MAX_SIZE
from stagec.runtime.linker import Library
from stagec.runtime.memory import DATA_FIELD, address_of, allocate, allocate_block
from stagec.runtime.program import Context, Linkage, Program, aligned, largest
from stagec.runtime.thread_pool import ThreadPool, current_pool

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


@dataclass(frozen=True)
class Stats:
    """What compiling a program took and made."""

    #: The distinct kernels that a run launches. Those that prepare weights are not counted.
    kernels: int
    cache_hit: bool = False
    #: The seconds that each step took, by name, in order.
    times: Mapping[str, float] = field(default_factory=dict)


class Plan(NamedTuple):
    """Everything about a run of one function that follows from the sizes of its arguments."""

    entry: Callable[[int, bytes], None]
    values: Mapping[str, int]
    sizes: Array
    arena_bytes: int
    scratch_bytes: int
    results: tuple[tuple[tuple[int, ...], DType], ...]


class Executable:
    """A linked program. It holds no weights, and any number of threads may share it."""

    def __init__(
        self,
        program: Program,
        linkage: Linkage,
        code: bytes,
        pool_code: bytes | None,
        assembly: Callable[[], str],
        stats: Stats,
    ) -> None:
        self.program, self.linkage, self.code, self.pool_code = program, linkage, code, pool_code
        self.assembly, self.stats = assembly, stats
        self._library = Library(code, list(linkage.entries.values()))
        self._entries = {
            frame: _ENTRY(self._library.address(name)) for frame, name in linkage.entries.items()
        }

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        """The plan for these values of the named dims, which must pass the program's checks."""
        program = self.program
        for check in program.checks:
            check.enforce(sizes)
        table, frame_bytes = program.lay_out(sizes)
        if max(frame_bytes) > MAX_SIZE:
            raise OutOfMemoryError(f"a run would need {max(frame_bytes)} bytes of working memory")
        scratch = largest(self.linkage.scratch, sizes)
        results = [
            (tuple([dims.evaluate(size, sizes) for size in result.shape]), result.dtype)
            for result in program.results
        ]
        entry = self._entries[len(program.frames) - 1]
        words = np.array([*table, 0], np.int64)
        return Plan(entry, dict(sizes), words, frame_bytes[-1], aligned(scratch), tuple(results))

    def bind(self, weights: Mapping[str, Array]) -> Instance:
        """Copies or packs each weight into one block, holding only one source at a time."""
        stored = self.program.stored
        ends = np.cumsum([0, *(aligned(item.nbytes) for item in stored)]).tolist()
        block = allocate_block(ends[-1], "the weights")
        workspace, plans = _Workspace(self, 0), self._recipe_plans()
        for item, start in zip(stored, ends, strict=False):
            place = block[start : start + item.nbytes]
            sources = [
                np.frombuffer(source, np.uint8) if isinstance(source, bytes) else weights[source]
                for source in item.sources
            ]
            if item.recipe is None:
                np.copyto(place.view(_native(sources[0])).reshape(sources[0].shape), sources[0])
            else:
                inputs = [np.require(source, _native(source), ["C", "A"]) for source in sources]
                workspace.run(plans[item.recipe], [*inputs, place])
        block.flags.writeable = False
        return Instance(self, block, [ends[position] for position in self.program.table])

    def _recipe_plans(self) -> dict[int, Plan]:
        table, frame_bytes = self.program.lay_out(None)
        words = np.array([*table, 0], np.int64)
        scratch = largest(self.linkage.scratch, None)
        return {
            frame: Plan(entry, {}, words, frame_bytes[frame], aligned(scratch), ())
            for frame, entry in self._entries.items()
        }


def _native(array: Array) -> np.dtype[np.generic]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")


class Instance:
    """An executable with its weights."""

    def __init__(self, executable: Executable, block: Array, offsets: Sequence[int]) -> None:
        self.executable, self.block = executable, block
        self._table = np.array([*offsets, 0], np.int64) + address_of(block)
        self._idle: list[_Workspace] = []

    def run(self, plan: Plan, arrays: Sequence[Array]) -> list[Array]:
        """Runs the program on contiguous, aligned arrays, and gives new ones."""
        results = [allocate(shape, dtype, "a result") for shape, dtype in plan.results]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.executable, address_of(self._table))
        try:
            workspace.run(plan, [*arrays, *results])
        finally:
            self._idle.append(workspace)
        return results


class _Workspace:
    """The arena and the context of one run at a time."""

    def __init__(self, executable: Executable, weight_table: int) -> None:
        self._pool_code, self._checks = executable.pool_code, executable.linkage.checks
        self._context = (ctypes.c_int64 * len(Context))()
        self._context[Context.WEIGHTS] = weight_table
        self._address = ctypes.addressof(self._context)
        self._memory: Array | None = None
        self._plan: Plan | None = None
        self._pool: ThreadPool | None = None

    def run(self, plan: Plan, arrays: Sequence[Array]) -> None:
        pool = None if self._pool_code is None else current_pool(self._pool_code)
        if plan is not self._plan or pool is not self._pool:
            self._arrange(plan, pool)
        fields = [id(array) + DATA_FIELD for array in arrays]
        plan.entry(self._address, struct.pack(f"{len(fields)}P", *fields))
        if self._checks and (failed := self._context[Context.FAILED_CHECK]):
            self._checks[failed - 1].enforce(plan.values, self._context[Context.BAD_INDEX])

    def _arrange(self, plan: Plan, pool: ThreadPool | None) -> None:
        self._plan = None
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
        self._plan, self._pool = plan, pool
