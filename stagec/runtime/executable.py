"""Machine code, and the runs of it with one set of weights."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stagec.errors import OutOfMemoryError
from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.ir.types import MAX_SIZE
from stagec.runtime.binding import pack_weights, stored_offsets
from stagec.runtime.linker import Library
from stagec.runtime.memory import address_of, allocate
from stagec.runtime.program import Linkage, Program, aligned, largest
from stagec.runtime.workspace import Observer, Plan, Workspace

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


@dataclass(frozen=True)
class Stats:
    """What compiling a program took and made."""

    #: The distinct kernels that a run launches. Those that prepare weights are not counted.
    kernels: int
    cache_hit: bool = False
    #: The seconds that each step took, by name, in order.
    times: Mapping[str, float] = field(default_factory=dict)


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
        """This program with its own packed copy of `weights`."""
        workspace = Workspace(self.linkage, self.pool_code)
        return Instance(self, pack_weights(self.program, weights, self._recipe_plans(), workspace))

    def _recipe_plans(self) -> dict[int, Plan]:
        table, frame_bytes = self.program.lay_out(None)
        words = np.array([*table, 0], np.int64)
        scratch = largest(self.linkage.scratch, None)
        return {
            frame: Plan(entry, {}, words, frame_bytes[frame], aligned(scratch), ())
            for frame, entry in self._entries.items()
        }


class Instance:
    """An executable with a block of packed weights."""

    def __init__(self, executable: Executable, block: Array) -> None:
        self.executable, self.block = executable, block
        offsets = stored_offsets(executable.program)
        table = [offsets[position] for position in executable.program.table]
        self._table = np.array([*table, 0], np.int64) + address_of(block)
        self._idle: list[Workspace] = []

    def run(
        self, plan: Plan, arrays: Sequence[Array], observer: Observer | None = None
    ) -> list[Array]:
        """Runs the program on contiguous, aligned arrays, and gives new ones."""
        results = [allocate(shape, dtype, "a result") for shape, dtype in plan.results]
        try:
            workspace = self._idle.pop()
        except IndexError:
            executable = self.executable
            workspace = Workspace(executable.linkage, executable.pool_code, address_of(self._table))
        try:
            if observer is None:
                workspace.run(plan, [*arrays, *results])
            else:
                with workspace.observed_by(observer):
                    workspace.run(plan, [*arrays, *results])
        finally:
            self._idle.append(workspace)
        return results
