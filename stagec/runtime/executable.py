"""A compiled program with its machine code, and how it is laid out and bound for a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from stagec.errors import OutOfMemoryError
from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import HOST, DeviceRef
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.arrays.placement import Memory
from stagec.runtime.cpu.instance import CpuInstance
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.workspace import Workspace
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.program import Linkage, Plan, Program, largest
from stagec.runtime.target import Target
from stagec.runtime.weights.binding import Packed, Packer

if TYPE_CHECKING:
    from stagec.runtime.function import UnboundFunction
    from stagec.runtime.profile import Recorder


@dataclass(frozen=True)
class Stats:
    """What compiling a program took and made, as `run.stats` gives it."""

    #: The distinct kernels that a run launches. Those that prepare weights are not counted.
    kernels: int
    #: Whether the code was found in the cache, rather than compiled.
    cache_hit: bool = False
    #: The seconds of each step that ran, by name and in order. "cache" is the time for the key, the
    #: search and the write. A callable that was loaded or unpickled has only "load".
    times: Mapping[str, float] = field(default_factory=dict, hash=False)


class Instance(Protocol):
    """An executable with one set of packed weights: a `CpuInstance` or a `GpuInstance`."""

    host: HostReferences | None

    @property
    def packed(self) -> Packed: ...

    def share_weights_with(self, others: Iterable[Any]) -> None: ...

    def call(
        self, function: UnboundFunction, arrays: Sequence[Any], recorder: Recorder | None
    ) -> Sequence[Memory]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A compiled program. It holds no weights, and any number of threads may share it."""

    program: Program
    linkage: Linkage
    code: MachineCode
    stats: Stats
    #: The names of the graphs. Symbols only number them, so that equal programs can share code.
    graph_names: tuple[str, ...] = ()
    device: DeviceRef = HOST

    @property
    def target(self) -> Target:
        return self.code.target

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        """The plan for these values of the named dims, which must pass the program's checks."""
        program = self.program
        for check in program.checks:
            check.enforce(sizes)
        words, frame_bytes, scratch = self._lay_out(sizes)
        results = [
            (tuple([dims.evaluate(size, sizes) for size in result.shape]), result.dtype)
            for position, result in enumerate(program.results)
            if position not in program.late_results
        ]
        entry = len(program.frames) - 1
        return Plan(entry, dict(sizes), words, frame_bytes[-1], scratch, tuple(results))

    def bind(self, weights: Mapping[str, Array]) -> Instance:
        """This program with its own packed copy of `weights`."""
        return self.adopt(self.packer().pack(weights))

    def adopt(self, packed: Packed) -> Instance:
        """This program with weights that it has packed before. It shares them if it can."""
        return CpuInstance(self.program, self.linkage, self.code, packed)

    def packer(self) -> Packer:
        """What brings weights into the kernels' layout, in the host's memory."""
        words, frame_bytes, scratch = self._lay_out(None)
        recipes = {
            frame: Plan(frame, {}, words, frame_bytes[frame], scratch, ())
            for frame in self.linkage.entries
        }
        return Packer(self.program.stored, recipes, Workspace(self.linkage, self.code))

    def _lay_out(self, sizes: Mapping[str, int] | None) -> tuple[Array, list[int], int]:
        """The table of sizes, the bytes of each frame, and those of a thread's scratch memory.

        Recipes have fixed sizes, and run before any dim has a value: for them `sizes` is None.
        """
        offsets, totals = self.program.lay_out(partial(largest, values=sizes))
        frame_bytes = [int(total) for total in totals]
        if max(frame_bytes) > MAX_SIZE:  # Their offsets must fit the table.
            raise OutOfMemoryError(f"a run would need {max(frame_bytes)} bytes of working memory")
        values = [0 if sizes is None else sizes[name] for name in self.program.dims]
        scratch = aligned(largest(self.linkage.scratch, sizes))
        return np.array([*values, *chain(*offsets), 0], np.int64), frame_bytes, scratch
