"""A CPU's program with one set of weights, and its calls on arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from stagec.errors import StagecError
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.host import dense, on_cache_line, same_bytes
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cpu.caller import Caller
from stagec.runtime.cpu.machine_code import MachineCode
from stagec.runtime.cpu.shortcut import calls_before_a_shortcut, make_shortcut
from stagec.runtime.host_calls import host_references
from stagec.runtime.program import Linkage, Program
from stagec.runtime.weights.binding import Packed

if TYPE_CHECKING:
    from stagec.runtime.function import Shortcut, UnboundFunction, Wrapper
    from stagec.runtime.profile import Recorder

#: A call of more arrays than this counts as several toward a shortcut, which saves it that much.
_ARRAYS_OF_A_CALL = 4


class CpuInstance:
    """Several threads may call it at once, as each call takes a workspace of its own."""

    def __init__(self, program: Program, linkage: Linkage, code: MachineCode, packed: Packed):
        self._program, self._linkage, self._code = program, linkage, code
        self.host = host_references(linkage)
        self._calls = 0
        self._use(packed._replace(block=on_cache_line(packed.block)))

    def _use(self, packed: Packed) -> None:
        packed.block.flags.writeable = False
        self.packed = packed
        offsets = [packed.offsets[position] for position in self._program.table]
        self._table = np.array([*offsets, 0], np.int64) + address_of(packed.block)
        self._idle: list[Caller] = []
        self._shortcut: Shortcut | None = None

    def share_weights_with(self, others: Iterable[CpuInstance]) -> None:
        """Swaps its block for an equal one of `others`, if any. No call may be running."""
        blocks = {id(other.packed.block): other.packed.block for other in others}
        for block in blocks.values():
            if same_bytes(self.packed.block, block):
                self._use(self.packed._replace(block=block))
                return

    def call(
        self, function: UnboundFunction, arrays: Sequence[Array], recorder: Recorder | None
    ) -> Sequence[Array]:
        """Runs the program on arrays with any strides, or raises the error for their types."""
        try:
            return self._call(function, arrays, recorder)
        except StagecError:
            try:  # The entry says only which argument does not fit, and this says why.
                function.plan_for(arrays)
            except StagecError as error:
                raise error from None
            raise

    def _call(
        self, function: UnboundFunction, arrays: Sequence[Array], recorder: Recorder | None
    ) -> Sequence[Array]:
        """A buffer that was copied is copied back."""
        parameters = function.parameters
        self._calls += max(len(arrays) // _ARRAYS_OF_A_CALL, 1)
        self._shortcut = shortcut = self._shortcut or self.shortcut(function, None)
        if shortcut and recorder is None and (results := shortcut(tuple(arrays))) is not None:
            return results
        if parameters.buffer_positions:
            parameters.check_buffers(arrays)
        inputs = [dense(array) for array in arrays]
        try:
            return self._run_for(function, inputs, recorder)
        finally:
            for position in parameters.buffer_positions:
                if inputs[position] is not arrays[position]:
                    arrays[position][...] = inputs[position]

    def shortcut(self, function: UnboundFunction, wrapper: Wrapper | None) -> Shortcut | None:
        """The fast path, if the program can have one, and has been called often enough."""
        if self._calls < calls_before_a_shortcut():
            return None
        types, result_count = function.parameters.types, len(self._program.results)
        return make_shortcut(types, result_count, wrapper, self._new_caller)

    def _run_for(
        self, function: UnboundFunction, arrays: Sequence[Array], recorder: Recorder | None
    ) -> list[Array]:
        """The programs of older formats override this, since they need `function` for a layout."""
        return self.run(arrays, recorder)

    def run(self, arrays: Sequence[Array], recorder: Recorder | None = None) -> list[Array]:
        """Runs the program on a contiguous, aligned array for each parameter."""
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller(len(arrays))
        try:
            if recorder is None:
                return caller.call(arrays)
            with caller.observed_by(recorder):
                return caller.call(arrays)
        finally:
            self._idle.append(caller)

    def _new_caller(self, input_count: int) -> Caller:
        table = address_of(self._table)
        return Caller(self._program, self._linkage, self._code, table, self.host, input_count)
