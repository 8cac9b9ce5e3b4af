"""Machine code, and the runs of it with one set of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stagec.errors import OutOfMemoryError
from stagec.ir import dims
from stagec.ir.dtypes import Array
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import HOST, DeviceRef
from stagec.runtime.arrays.host import on_cache_line
from stagec.runtime.arrays.memory import address_of, aligned, allocate_block, check_room
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.workspace import Observer, Workspace, pack_arguments
from stagec.runtime.program import Linkage, Plan, Program, Stored, largest
from stagec.runtime.target import Target
from stagec.runtime.weights.binding import fill_item, pack_weights, stored_offsets
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.cuda.executable import GpuInstance
    from stagec.runtime.host_calls import HostReferences


@dataclass(frozen=True)
class Stats:
    """What compiling a program took and made."""

    #: The distinct kernels that a run launches. Those that prepare weights are not counted.
    kernels: int
    cache_hit: bool = False
    #: The seconds that each step took, by name, in order.
    times: Mapping[str, float] = field(default_factory=dict, hash=False)


class Packed(NamedTuple):
    """Weights in the kernels' layout: one block, and where each stored item begins in it."""

    block: Array
    offsets: Sequence[int]


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A compiled program. It holds no weights, and any number of threads may share it."""

    program: Program
    linkage: Linkage
    code: MachineCode
    stats: Stats
    #: The names of the graphs that the code knows by number, since programs share it.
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
            for result in program.results
        ]
        entry = len(program.frames) - 1
        return Plan(entry, dict(sizes), words, frame_bytes[-1], scratch, tuple(results))

    def bind(self, weights: Mapping[str, Array]) -> Instance | GpuInstance:
        """This program with its own packed copy of `weights`."""
        return Instance(self, self.pack(weights))

    def pack(self, weights: Mapping[str, Array]) -> Packed:
        """`weights` in the kernels' layout, in the host's memory."""
        workspace = Workspace(self.linkage, self.code)
        block = pack_weights(self.program, weights, self._recipe_plans(), workspace)
        return Packed(block, stored_offsets(self.program)[:-1])

    def prepare(self, item: Stored, weights: Mapping[str, Array]) -> Array:
        """The bytes of one stored item."""
        place = allocate_block(item.nbytes, "a packed weight")[: item.nbytes]
        workspace = Workspace(self.linkage, self.code)
        fill_item(place, item, weights, self._recipe_plans(), workspace)
        return place

    def adopt(self, packed: Packed) -> Instance | GpuInstance:
        """This program with weights that it has packed before. It shares them if it can."""
        block = on_cache_line(packed.block)
        block.flags.writeable = False
        return Instance(self, Packed(block, packed.offsets))

    def host_references(self) -> HostReferences | None:
        """The ops that the code calls back, if any, with a new cache. Their families must exist."""
        if not self.linkage.host_calls:
            return None
        with importing:
            from stagec.runtime.host_calls import HostReferences

        return HostReferences(self.linkage)

    def _recipe_plans(self) -> dict[int, Plan]:
        words, frame_bytes, scratch = self._lay_out(None)
        return {
            frame: Plan(frame, {}, words, frame_bytes[frame], scratch, ())
            for frame in self.linkage.entries
        }

    def _lay_out(self, sizes: Mapping[str, int] | None) -> tuple[Array, list[int], int]:
        """The table of sizes, the bytes of each frame, and those of a thread's scratch memory."""
        table, frame_bytes = self.program.lay_out(sizes)
        if max(frame_bytes) > MAX_SIZE:  # Their offsets must fit the table.
            raise OutOfMemoryError(f"a run would need {max(frame_bytes)} bytes of working memory")
        scratch = aligned(largest(self.linkage.scratch, sizes))
        return np.array([*table, 0], np.int64), frame_bytes, scratch


class Instance:
    """An executable with a block of packed weights."""

    def __init__(self, executable: Executable, packed: Packed) -> None:
        self.executable = executable
        self.host = executable.host_references()
        self.block, self.offsets = packed
        table = [self.offsets[position] for position in executable.program.table]
        self._table = np.array([*table, 0], np.int64) + address_of(self.block)
        self._idle: list[Workspace] = []

    @property
    def packed(self) -> Packed:
        return Packed(self.block, self.offsets)

    def run(
        self, plan: Plan, arrays: Sequence[Array], observer: Observer | None = None
    ) -> list[Array]:
        """Runs the program on contiguous, aligned arrays, and gives new ones."""
        results = [result_allocator(shape, dtype)() for shape, dtype in plan.results]
        if len(results) > 1:
            check_room(sum([result.nbytes for result in results]), "the results of a run")
        self.run_packed(plan, pack_arguments([*arrays, *results]), observer)
        return results

    def run_packed(self, plan: Plan, arguments: bytes, observer: Observer | None = None) -> None:
        """Runs the program on the arrays and the results that `pack_arguments` names."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            executable = self.executable
            workspace = Workspace(
                executable.linkage, executable.code, address_of(self._table), self.host
            )
        try:
            if observer is None:
                workspace.run(plan, arguments)
            else:
                workspace.run_observed(plan, arguments, observer)
        finally:
            self._idle.append(workspace)
