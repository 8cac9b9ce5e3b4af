"""A CPU's program with one set of weights, and its calls on arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stagec.ir.dtypes import Array
from stagec.runtime.arrays.host import dense, on_cache_line, same_bytes
from stagec.runtime.arrays.memory import address_of, check_room
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.shortcut import calls_before_a_shortcut, make_shortcut
from stagec.runtime.cpu.workspace import Work, Workspace, pack_arguments
from stagec.runtime.host_calls import host_references
from stagec.runtime.program import Linkage, Plan, Program
from stagec.runtime.weights.binding import Packed

if TYPE_CHECKING:
    from stagec.runtime.function import Shortcut, Wrapper
    from stagec.runtime.profile import Recorder


class CpuInstance:
    """Several threads may call it at once, as each call takes a workspace of its own."""

    calls_before_a_shortcut = staticmethod(calls_before_a_shortcut)

    def __init__(self, program: Program, linkage: Linkage, code: MachineCode, packed: Packed):
        self._program, self._linkage, self._code = program, linkage, code
        self.host = host_references(linkage)
        self._use(packed._replace(block=on_cache_line(packed.block)))

    def _use(self, packed: Packed) -> None:
        packed.block.flags.writeable = False
        self.packed = packed
        offsets = [packed.offsets[position] for position in self._program.table]
        self._table = np.array([*offsets, 0], np.int64) + address_of(packed.block)
        self._idle: list[Workspace] = []

    def share_weights_with(self, others: Iterable[CpuInstance]) -> None:
        """Swaps its block for an equal one of `others`, if any. No call may be running."""
        blocks = {id(other.packed.block): other.packed.block for other in others}
        for block in blocks.values():
            if same_bytes(self.packed.block, block):
                self._use(self.packed._replace(block=block))
                return

    def call(
        self, plan: Plan, parameters: Parameters, arrays: Sequence[Array], recorder: Recorder | None
    ) -> list[Array]:
        """Runs the program on arrays with any strides. A buffer that was copied is copied back."""
        if parameters.buffer_positions:
            parameters.check_buffers(arrays)
        inputs = [dense(array) for array in arrays]
        try:
            return self.run(plan, inputs, recorder.observe if recorder else None)
        finally:
            for position in parameters.buffer_positions:
                if inputs[position] is not arrays[position]:
                    arrays[position][...] = inputs[position]

    def shortcut(
        self, plan: Plan, arrays: Sequence[Array], wrapper: Wrapper | None
    ) -> Shortcut | None:
        """The fast path for calls with the types of `arrays`, if they can have one."""
        return make_shortcut(plan, arrays, wrapper, self._new_workspace(), self.run_packed)

    def run(self, plan: Plan, arrays: Sequence[Array], observer: Work | None = None) -> list[Array]:
        """Runs the program on contiguous, aligned arrays, and gives new ones."""
        results = [result_allocator(shape, dtype)() for shape, dtype in plan.results]
        if len(results) > 1:
            check_room(sum([result.nbytes for result in results]), "the results of a run")
        self.run_packed(plan, pack_arguments([*arrays, *results]), observer)
        return results

    def run_packed(self, plan: Plan, arguments: bytes, observer: Work | None = None) -> None:
        """Runs the program on the arrays and the results that `pack_arguments` names."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            if observer is None:
                workspace.run(plan, arguments)
            else:
                workspace.run_observed(plan, arguments, observer)
        finally:
            self._idle.append(workspace)

    def _new_workspace(self) -> Workspace:
        return Workspace(self._linkage, self._code, address_of(self._table), self.host)
